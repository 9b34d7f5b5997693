"""References: the fixed measures that maps start from."""

from .fitted import barycenter, kmeans
from .fixed import directions, gaussian, grid
from .templates import template

__all__ = ["barycenter", "directions", "gaussian", "grid", "kmeans", "template"]
