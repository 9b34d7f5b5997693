"""Seeded experiments and benchmarks. Run each from the repository's root with ``python -m``."""
