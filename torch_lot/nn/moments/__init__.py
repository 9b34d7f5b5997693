"""Sums over features that need not fit in memory, nor lie in one process."""
