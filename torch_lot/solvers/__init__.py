"""The torch solvers, their block loop, and the Numba kernels."""
