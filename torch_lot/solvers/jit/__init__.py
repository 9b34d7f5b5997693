"""SIMD, threads and the compile cache: all that leans on the internals of Numba and torch."""
