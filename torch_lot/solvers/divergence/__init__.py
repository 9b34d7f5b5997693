"""The Sinkhorn divergence, on the entropic solvers for points and for grids."""
