"""Linear Optimal Transport as a PyTorch layer."""

from . import _compat, functional, references
from .embedding.transport import Transport, UnbalancedTransport
from .errors import ConvergenceWarning, EmptyMeasureError
from .functional import (
    pairwise_wasserstein,
    project_to_optimal,
    sinkhorn_divergence,
    wasserstein_distance,
)
from .measures import Measures, as_measures
from .nn import (
    LDA,
    PGA,
    Align,
    Edges,
    LOTEmbedding,
    LOTPool,
    NearestSubspace,
    Ridge,
    SlicedEmbedding,
    Standardize,
    TangentPCA,
    UnbalancedEmbedding,
    WassersteinNeighbors,
)

_compat.install()

__version__ = "0.2.0"

__all__ = [
    "LDA",
    "PGA",
    "Align",
    "ConvergenceWarning",
    "Edges",
    "EmptyMeasureError",
    "LOTEmbedding",
    "LOTPool",
    "Measures",
    "NearestSubspace",
    "Ridge",
    "SlicedEmbedding",
    "Standardize",
    "TangentPCA",
    "Transport",
    "UnbalancedEmbedding",
    "UnbalancedTransport",
    "WassersteinNeighbors",
    "as_measures",
    "functional",
    "pairwise_wasserstein",
    "project_to_optimal",
    "references",
    "sinkhorn_divergence",
    "wasserstein_distance",
]
