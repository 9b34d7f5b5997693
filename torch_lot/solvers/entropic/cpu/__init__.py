"""The ``"fused"`` back end on the CPU, in Numba. Its kernels see arrays, and trust them."""
