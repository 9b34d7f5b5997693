"""Sliced transport: the quantiles of a measure's projections."""
