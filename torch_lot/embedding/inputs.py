"""Convert a layer's input to measures, and those to the arguments of a solve."""

from dataclasses import replace

import torch
from torch import Tensor

from ..kernels.interface import Batch
from ..measures import Measures, MeasuresLike, Storage, signs
from ..measures.conversion import Extras, convert_to_measures, signals, tensors
from ..ops import dispatch
from ..ops.arguments import SolveArguments
from ..solvers import validation
from ..solvers.settings import Settings

HALF_DTYPES = torch.float16, torch.bfloat16
HAS_MPS = torch.backends.mps.is_built()


def split_signed_parts(measures: Measures, channels: int, signed: bool) -> Measures:
    """Get the measures that a layer transports: if ``signed``, the positive and negative parts."""
    if not signed:
        return measures
    return Measures._of(signs.split(measures.storage, channels), measures.dtype)


def convert_input(
    x: MeasuresLike,
    extras: Extras,
    layer_points: Tensor,
    settings: Settings,
    signed: bool = False,
    synchronize: bool = True,
) -> tuple[Measures, Settings]:
    """Convert a layer's input to measures, and get the settings to solve them with.

    The points of images are cached, so the measures must not be modified or returned to a user.

    Args:
        x: The input.
        extras: Its weights, mask, index and batch size.
        layer_points: The layer's references ``(R, m, d)``, or its directions ``(m, d)``.
        settings: The layer's settings.
        signed: Whether to split each measure into its positive and negative parts.
        synchronize: Whether the host may read the index.
    """
    x, channels = tensors(x), settings.channels
    if layer_points.shape[-1] == 1 and all(extra is None for extra in extras):
        x = signals(x, channels, cache_grid=True)
    measures = convert_to_measures(x, extras, cache_grid=True, synchronize=synchronize)
    validation.check_shapes(x, measures, layer_points, channels)
    if signed:
        settings = replace(settings, channels=2 * channels, on_empty="zeros")
    return split_signed_parts(measures, channels, signed), settings


def is_mixed_precision(measures: Measures) -> bool:
    """Test for half-precision input or autocast, where an overflow must give NaN, not an error.

    ``GradScaler`` relies on that NaN to skip the step.
    """
    points, weights, _ = measures.storage
    if points.dtype in HALF_DTYPES or weights.dtype in HALF_DTYPES:
        return True
    if HAS_MPS and torch.is_autocast_enabled("mps"):  # its tensors are on the CPU by now
        return True
    return torch.is_autocast_enabled("cuda" if points.is_cuda else "cpu")


def make_map_arguments(
    measures: Measures,
    references: Storage,
    settings: Settings,
    blur: Tensor | None = None,
    reach: float | None = None,
    *,
    blur_change: Tensor | None = None,
    propagate_nan: bool = False,
    check_status: bool = True,
) -> SolveArguments:
    """Make the arguments for maps from dense ``references``; with a ``reach``, unbalanced ones.

    See :func:`torch_lot.ops.dispatch.make_arguments` for the other parameters.
    """
    return dispatch.make_arguments(
        Batch(measures.storage, references),
        measures.dtype,
        settings,
        blur,
        "" if reach is None else "unbalanced",
        0.0 if reach is None else float(reach),
        blur_change=blur_change,
        propagate_nan=propagate_nan,
        check_status=check_status,
    )
