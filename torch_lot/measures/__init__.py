"""Batches of weighted points: how they are made, stored, cut up, drawn and validated."""

from .conversion import MeasuresLike, as_measures, as_reference
from .measures import Measures
from .storage import Storage

__all__ = ["Measures", "MeasuresLike", "Storage", "as_measures", "as_reference"]
