"""The operators between the layers and the solvers. :mod:`.dispatch` is the entry point."""
