"""Triton kernels for entropic transport. :mod:`.entropic` lists the launches of each pass."""
