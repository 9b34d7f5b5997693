"""The package's warning and exception."""

import inspect
import os
import warnings

import torch

_LIBRARIES = tuple(os.path.dirname(file) + os.sep for file in (__file__, torch.__file__))


class ConvergenceWarning(UserWarning):
    """A solve, or the derivative of one, fell short of its tolerance."""


class EmptyMeasureError(ValueError):
    """A measure has no mass, such as a blank image."""


def warn(message: str, kind: type[Warning] = ConvergenceWarning) -> None:
    """Give a warning at the first line outside this package and torch."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, kind, stacklevel=level)
