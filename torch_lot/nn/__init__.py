"""Modules."""

from .align import Align
from .edges import Edges
from .embedding import LOTEmbedding
from .heads import LDA, Ridge, Standardize
from .neighbors import WassersteinNeighbors
from .pga import PGA
from .pool import LOTPool
from .sliced import SlicedEmbedding
from .subspace import NearestSubspace
from .tangent_pca import TangentPCA
from .unbalanced import UnbalancedEmbedding

__all__ = [
    "LDA",
    "PGA",
    "Align",
    "Edges",
    "LOTEmbedding",
    "LOTPool",
    "NearestSubspace",
    "Ridge",
    "SlicedEmbedding",
    "Standardize",
    "TangentPCA",
    "UnbalancedEmbedding",
    "WassersteinNeighbors",
]
