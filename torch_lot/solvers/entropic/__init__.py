"""Entropic transport: the ascent, its back ends, and its derivatives."""
