"""The arguments that the host passes to the kernels.

Triton compiles a kernel again for each integer in a tuple that becomes 1 or a multiple of 16. So
sizes and strides are separate arguments, which a kernel can exempt from that, and which it then
gathers in a :class:`Shape`.
"""

from dataclasses import asdict, dataclass
from functools import cache
from typing import Any, NamedTuple

import triton.language as tl


class BatchArguments(NamedTuple):
    """The inputs of ``B`` targets with ``total`` stored points, and of ``R`` references."""

    points: Any  # with the strides in Shape
    weights: Any  # (total,)
    offsets: Any  # (B + 1,) for a ragged batch, else None
    reference_points: Any  # (R, m, d)
    reference_weights: Any  # (R, m)
    reference_count: Any
    blur_base: Any
    blur_change: Any  # None for a fixed blur


class Shape(NamedTuple):
    """The sizes of a batch, and the strides of its points."""

    point_count: Any  # of each row of a dense batch
    reference_size: Any
    dim: Any
    row_stride: Any  # 0 if the rows share their points
    point_stride: Any
    column_stride: Any


class PassSettings(NamedTuple):
    """The settings of one pass."""

    tol: Any
    max_iterations: Any  # of the ascent
    max_newton_steps: Any
    empty_is_zero: Any
    scale_features: Any


class Workspace(NamedTuple):
    """Float32 buffers that one launch writes and later launches read. References come first."""

    headers: Any  # (R + B, HEADER_LENGTH + 2 * d): see preparation.py
    radii: Any  # (R * m + total,): distances from the centers, in the data's units
    tiles: Any  # packed points (total, d + 1), or scores and products (total, R, 1 or 2, block m)
    estimates: Any  # (B, R, splits, ESTIMATE_LENGTH): whether float32 sufficed


class ForwardOutputs(NamedTuple):
    """The results of the forward pass, and the potentials that the backward pass starts from."""

    maps: Any  # (B, R, m, d), or features
    error: Any  # (B, R)
    iterations: Any  # (B, R)
    potentials: Any  # (B, R, m)
    saves_potentials: Any


class Gradients(NamedTuple):
    """The results of the backward pass. A buffer is written only if its flag is set."""

    points: Any  # (total, R, d), or any layout if R is 1
    weights: Any  # (total, R)
    reference_points: Any  # (B, R, m, d)
    blur: Any  # (B, R)
    needs_points: Any
    needs_weights: Any
    needs_reference_points: Any
    needs_blur: Any


@dataclass(frozen=True, eq=False)  # hashed by identity, on every launch
class Tiling:
    """The compile-time sizes of one kernel. All but the last two are powers of two."""

    size: int  # the reference size, rounded up
    rows: int = 0  # target points in a tile of a matrix product
    columns: int = 0  # coordinates in a chunk
    scan_rows: int = 0  # target points in a tile of a pass that has no reference axis
    solve_rows: int = 0  # target points in a tile of the ascent
    chunk_count: int = 1  # chunks in a vector that is held in registers, rounded up
    tail_size: int = 0  # if not 0, the packed ascent covers size / 2 + tail_size reference points
    packed_dim: int = 0  # the dimension if scores are computed from packed points, else 0


@cache
def get_tiling(**sizes: int) -> Tiling:
    """Return the one instance with these sizes, whose fields are constexprs."""
    fields = asdict(Tiling(**sizes))
    return Tiling(**{name: tl.constexpr(value) for name, value in fields.items()})
