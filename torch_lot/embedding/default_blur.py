"""The default blur, which follows the reference: no wider than the gaps between its points."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ..kernels.constants import BLUR_RANGE
from ..measures.lattice import find
from ..measures.modes import is_capturing_graph
from ..measures.numerics import root, scattered
from ..ops import autograd
from ..ops.operators import HOST_SYNC_TAGS, library
from ..ops.vmap import run_sequentially
from ..solvers.contents import Contents
from ..solvers.settings import Settings
from ..solvers.standardising import standardised_again, tensors

GAP_FRACTION = 0.6  # of the median distance from a point to its nearest distinct neighbor
# Points that are closer than this fraction of their norm differ by rounding alone.
DUPLICATE_TOLERANCE = {torch.float32: 1e-6, torch.float64: 1e-12}
MAX_DIFFERENCES = 2**27  # of coordinates; a larger reference is probed at scattered points


def _find_median_gap(points: Tensor) -> tuple[float, int, int]:
    """Find the median nearest-neighbor distance in ``(m, d)``, or infinity, and its two points."""
    order = scattered(len(points), points.device).argsort()
    tolerance, points = DUPLICATE_TOLERANCE.get(points.dtype, 0), points.double()
    budget = (
        0 if len(points) > 4096 and find(points) else MAX_DIFFERENCES
    )  # a grid's gaps are all alike
    probes, nearest = order[: max(budget // points.numel(), 64)], []
    for chunk in probes.split(max(2**22 // len(points), 1)):
        gaps = torch.cdist(points[chunk], points, compute_mode="donot_use_mm_for_euclid_dist")
        distinct = gaps > tolerance * points[chunk].norm(dim=1, keepdim=True)
        nearest.append(gaps.masked_fill_(~distinct, torch.inf).min(1))
    gaps, neighbors = (torch.cat(field) for field in zip(*nearest, strict=True))
    gap, middle = gaps.median(0)
    return gap.item(), int(probes[middle]), int(neighbors[middle])


def _measure_spacing(points: Tensor, weights: Tensor) -> tuple[float, list[int], Tensor]:
    """Compute the finest reference's blur, its row and two points, and all outliers."""
    standard = tensors.standardise(points, weights, torch.float64)  # so that nothing is compiled
    candidates = [(torch.inf, 0, 0, 0)]
    for row in standard.usable.nonzero()[:, 0].tolist():
        indices = standard.weights[row].nonzero()[:, 0]
        gap, first, second = _find_median_gap(points[row, indices])
        candidates.append(
            (gap / standard.scale[row].item(), row, int(indices[first]), int(indices[second]))
        )
    gap, *chosen = min(candidates)
    outlier_mask = standard.outliers
    outlier_mask = (
        torch.zeros_like(weights, dtype=torch.bool) if outlier_mask is None else outlier_mask
    )
    return min(max(GAP_FRACTION * gap, BLUR_RANGE[0]), Settings.blur), chosen, outlier_mask


@lru_cache(maxsize=4)
def _measure_spacing_cached(contents: Contents) -> tuple[float, list[int], Tensor]:
    return _measure_spacing(*contents.tensors())


def _compute_spacing(points: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if not points.is_cpu and is_capturing_graph():
        raise RuntimeError(
            "The default blur cannot be computed during CUDA graph capture, because that "
            "synchronizes with the host. Pass blur, or use a layer."
        )
    contents = Contents.of(points, weights)
    blur, indices, outlier_mask = (
        _measure_spacing(points, weights) if contents is None else _measure_spacing_cached(contents)
    )
    allocate = points.new_tensor
    return (
        allocate(blur, dtype=torch.float64),
        allocate(indices, dtype=torch.int64),
        outlier_mask.clone(),
    )


def _compute_spacing_fake(points: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    allocate = points.new_empty
    outlier_mask = allocate(weights.shape, dtype=torch.bool)
    return allocate((), dtype=torch.float64), allocate(3, dtype=torch.int64), outlier_mask


def _compute_spacing_vmap(info: Any, dims: tuple[Any, ...], *inputs: Tensor) -> tuple[Any, Any]:
    return run_sequentially(torch.ops.torch_lot.spacing, info.batch_size, dims, inputs), (0, 0, 0)


library.define(
    "spacing(Tensor points, Tensor weights) -> (Tensor, Tensor, Tensor)", tags=HOST_SYNC_TAGS
)
library.impl("spacing", _compute_spacing, "CompositeExplicitAutograd")
torch.library.register_fake("torch_lot::spacing", _compute_spacing_fake, lib=library)
torch.library.register_vmap("torch_lot::spacing", _compute_spacing_vmap, lib=library)


def find_outliers(points: Tensor, weights: Tensor) -> Tensor:
    """Find the reference points ``(R, m)`` that standardization excludes."""
    return torch.ops.torch_lot.spacing(points.detach(), weights.detach())[2]


def compute_default_blur(points: Tensor, weights: Tensor) -> Tensor:
    """Compute a differentiable float64 scalar for references ``(R, m, d)`` and ``(R, m)``."""
    blur, indices, outlier_mask = torch.ops.torch_lot.spacing(points.detach(), weights.detach())
    if not (torch.compiler.is_compiling() or autograd.requires_derivative(points, weights)):
        return blur
    standard, _ = standardised_again(points.double().mT, weights, outlier_mask)
    ends = standard.index_select(0, indices[:1]).index_select(2, indices[1:])
    gap = root(ends.diff().square().sum())
    return blur + (gap - gap.detach()) * (
        GAP_FRACTION * ((blur > BLUR_RANGE[0]) & (blur < Settings.blur)).double()
    )
