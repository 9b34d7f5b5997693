"""Choose each launch's grid and tile sizes from the shape of a batch."""

from functools import lru_cache
from typing import Any, NamedTuple

from . import float32, float64, preparation
from .arguments import Tiling, get_tiling

MAX_PACKED_DIM = 3  # in more dimensions, loading a score costs less than computing it
MULTIPROCESSOR_COUNT = 132  # of an H100; it only decides how finely a small batch is split


class BatchSizes(NamedTuple):
    """The sizes that the launches depend on."""

    row_count: int
    point_count: int  # the mean of a ragged batch
    dim: int
    reference_count: int
    reference_size: int
    is_splittable: bool  # whether several programs may share the columns of one row


class Launch(NamedTuple):
    """A kernel with its grid and its compile-time options."""

    kernel: Any
    grid: tuple[int, int, int]
    tiling: Tiling
    warp_count: int
    stage_count: int = 1  # of Triton's software pipeline
    fuses_products: bool = True  # whether the compiler may form fused multiply-adds


def round_up(value: int, minimum: int = 1, maximum: int = 2**30) -> int:
    """Return the next power of two, clamped to a range."""
    return min(max(1 << max(value - 1, 0).bit_length(), minimum), maximum)


def ceil_div(numerator: int, denominator: int) -> int:
    """Divide, and round up."""
    return -(-numerator // denominator)


def get_padded_size(reference_size: int) -> int:
    """Return the length of a vector over the reference. A matrix product needs at least 16."""
    return round_up(reference_size, 16)


def _split_columns(sizes: BatchSizes, columns: int) -> tuple[tuple[int, int, int], int]:
    """Return the grid of a float32 solve, and the chunks that it must hold in registers."""
    chunk_count = ceil_div(sizes.dim, columns)
    if not sizes.is_splittable:
        return (sizes.row_count, 1, sizes.reference_count), round_up(chunk_count)
    max_split_count = max(MULTIPROCESSOR_COUNT // (sizes.row_count * sizes.reference_count), 1)
    split_count = ceil_div(chunk_count, ceil_div(chunk_count, max_split_count))
    return (sizes.row_count, split_count, sizes.reference_count), 1


def _plan_packed_launches(sizes: BatchSizes, is_backward: bool) -> list[Launch]:
    """Pack the points, and compute scores from their coordinates."""
    size, dim = get_padded_size(sizes.reference_size), sizes.dim
    tail_size = round_up(sizes.reference_size - size // 2, 4)
    tail_size = tail_size if size > 16 and tail_size < size // 2 else 0
    tiling = get_tiling(size=size, columns=round_up(dim), scan_rows=512)
    pack = Launch(
        preparation.pack_points, (sizes.reference_count + sizes.row_count, 1, 1), tiling, 4
    )

    # One warp has no barriers, so it is the most efficient if the batch alone fills the GPU.
    fills_device = sizes.row_count * sizes.reference_count >= 8 * MULTIPROCESSOR_COUNT
    warp_count = 1 if fills_device and not is_backward else 8 if size > 32 else 4
    grid, chunk_count = _split_columns(sizes, 1 if is_backward else dim)
    tiling = get_tiling(
        size=size,
        rows=256 * warp_count // size,
        columns=1,
        scan_rows=128 * warp_count,
        solve_rows=8 * warp_count,
        chunk_count=chunk_count,
        tail_size=tail_size,
        packed_dim=dim,
    )
    kernel = float32.compute_vjp_in_float32 if is_backward else float32.solve_in_float32
    return [pack, Launch(kernel, grid, tiling, warp_count)]


def _plan_stored_launches(sizes: BatchSizes, is_backward: bool) -> list[Launch]:
    """Store the centers, then the scores."""
    size, dim = get_padded_size(sizes.reference_size), sizes.dim
    measure_count, is_long = sizes.reference_count + sizes.row_count, sizes.point_count > 512

    columns = round_up(dim, 16, 32 if is_long else 64)
    tiling = get_tiling(size=size, columns=columns, scan_rows=512 if is_long else 64)
    grid = (measure_count, ceil_div(dim, columns), 1)
    center = Launch(preparation.center_measures, grid, tiling, 8 if is_long else 4)

    tiling = get_tiling(size=size, rows=64, columns=round_up(dim, 16, 32 if size <= 64 else 16))
    grid = (
        measure_count,
        min(max(ceil_div(sizes.point_count, 64), 1), 1024),
        sizes.reference_count,
    )
    scores = Launch(preparation.compute_scores, grid, tiling, 4, 3 if size <= 64 else 2)

    warp_count = 8 if is_long or size > 32 else 4
    columns = round_up(dim, 16, 64 if size <= 32 and not is_long else 32)
    grid, chunk_count = _split_columns(sizes, columns)
    tiling = get_tiling(
        size=size,
        rows=min(512 * warp_count // size, 128 if is_long else 64),
        columns=columns,
        scan_rows=128 * warp_count,
        solve_rows=(1024 if is_long else 512) * warp_count // size,
        chunk_count=chunk_count,
    )
    kernel = float32.compute_vjp_in_float32 if is_backward else float32.solve_in_float32
    return [center, scores, Launch(kernel, grid, tiling, warp_count, 2 if size <= 32 else 1)]


def _plan_float64_launch(sizes: BatchSizes, is_backward: bool) -> Launch:
    """Few variants exist, since each takes long to compile.

    The adjoint's second solve cancels the rounding of the first, so every pass must round alike.
    """
    size = get_padded_size(sizes.reference_size)
    columns = 16 if sizes.dim <= 16 or size > 64 else 32
    chunk_count = 1 if sizes.dim <= 16 else round_up(sizes.dim, 1024) // columns
    tiling = get_tiling(
        size=size,
        rows=16 if size > 64 else 32,
        columns=columns,
        scan_rows=32,
        solve_rows=32,
        chunk_count=chunk_count,
    )
    kernel = float64.compute_vjp_in_float64 if is_backward else float64.solve_in_float64
    grid = (min(sizes.row_count * sizes.reference_count, MULTIPROCESSOR_COUNT), 1, 1)
    return Launch(kernel, grid, tiling, 8, fuses_products=False)


@lru_cache(maxsize=256)
def plan_launches(sizes: BatchSizes, is_backward: bool) -> tuple[Launch, ...]:
    """Return the launches of one pass. The last two are the float32 and the float64 solve."""
    plan = _plan_packed_launches if sizes.dim <= MAX_PACKED_DIM else _plan_stored_launches
    return *plan(sizes, is_backward), _plan_float64_launch(sizes, is_backward)
