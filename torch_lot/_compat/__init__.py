"""What is needed to open the files that earlier versions stored, and nothing else."""

from .class_paths import register_class_paths
from .operators import register_operators


def install() -> None:
    """Register the class paths of stored pickles and the operators of stored programs."""
    register_class_paths()
    register_operators()
