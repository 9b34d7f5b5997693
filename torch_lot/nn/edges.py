"""Outlines as measures, to go before any embedding."""

from torch import Tensor, nn

from ..functional import edges
from ..measures import Measures


class Edges(nn.Module):
    """Turn images ``(B, C, *grid)`` into measures of their edges, with twice the coordinates.

    A pixel's point is its place and then the direction in which the image brightens there, and its
    weight is the slope. Transport then matches strokes that run the same way, and not just any ink
    that is near. It has nothing to train, and pixels may be negative.

    Args:
        length: Of those directions, relative to the edges' mean distance from their centre.

    Example:
        >>> import torch
        >>> Edges()(torch.rand(8, 1, 28, 28))
        Measures(8 rows of 784 points in 4-D, torch.float32)
    """

    def __init__(self, length: float = 1.0) -> None:
        super().__init__()
        self.length = length

    def forward(self, images: Tensor) -> Measures:
        """A row for each image and channel."""
        return edges(images, self.length)

    def extra_repr(self) -> str:
        """Its setting."""
        return f"length={self.length}"
