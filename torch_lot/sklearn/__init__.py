"""The LOT embedding as a scikit-learn transformer."""

from .transformer import LOTTransformer

__all__ = ["LOTTransformer"]
