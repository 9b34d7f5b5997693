"""Lightning modules that train linear heads on LOT embeddings, and the data for them."""

from ..datasets.clouds import collate_clouds
from .classifier import LOTClassifier, PixelClassifier
from .clouds import CloudDataModule
from .images import ImageDataModule
from .predictions import PredictionWriter, read_predictions
from .regressor import LOTRegressor
from .tables import TableDataModule

__all__ = [
    "CloudDataModule",
    "ImageDataModule",
    "LOTClassifier",
    "LOTRegressor",
    "PixelClassifier",
    "PredictionWriter",
    "TableDataModule",
    "collate_clouds",
    "read_predictions",
]
