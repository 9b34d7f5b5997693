"""Stand-ins for a GPU, for the tests and for the offline checks of the CUDA kernels."""
