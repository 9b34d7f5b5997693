"""Exact transport: by sorting on a line, and by the network simplex otherwise."""
