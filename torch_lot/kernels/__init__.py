"""Fused kernels, the interface that they implement, and the constants that they share."""
