"""Pictures of maps, geodesics, linear heads and the columns of tables."""

from .columns import modes, separation
from .heads import discriminant, linear_head
from .pictures import geodesic, transport_map

__all__ = ["discriminant", "geodesic", "linear_head", "modes", "separation", "transport_map"]
