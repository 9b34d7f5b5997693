"""Its compiled form for the CPU, on the entropic kernels."""
