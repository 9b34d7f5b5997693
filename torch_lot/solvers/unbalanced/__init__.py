"""Unbalanced transport: mass may be made or lost, at a price that the reach sets."""
