"""The mathematics of Principal Geodesic Analysis, after Seguy and Cuturi (2015)."""
