"""GPU benchmarks: ``LOTPool`` against attention, and image embedding against other solvers."""
