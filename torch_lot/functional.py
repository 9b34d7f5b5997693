"""The embeddings and the distances as stateless functions."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from . import alignment
from .embedding import features, inputs, matrices
from .embedding.default_blur import compute_default_blur
from .kernels.interface import Batch
from .measures import Measures, MeasuresLike, Storage, as_measures, as_reference
from .measures.conversion import Extras, channels_of, known_channels, tensors
from .measures.hosting import on_host
from .measures.numerics import root
from .measures.outlines import outlines
from .measures.validation import check_counts, check_measures, check_tensor
from .ops import dispatch
from .solvers.settings import Settings, check_reach

__all__ = [
    "align",
    "edges",
    "lot_embedding",
    "pairwise_wasserstein",
    "project_to_optimal",
    "sinkhorn_divergence",
    "sliced_embedding",
    "unbalanced_embedding",
    "wasserstein_distance",
]


def _dense(reference: Measures) -> Storage:
    return Storage(reference.points, reference.weights, None)


def _embedded(
    x: MeasuresLike,
    reference: Measures | Tensor,
    extras: Extras,
    blur: float | Tensor | None,
    reach: float | None,
    signed: bool,
    settings: dict[str, Any],
) -> tuple[Measures, Tensor, int]:
    """The measures, their features, and how many of them make a sample."""
    reference = as_reference(reference)
    if blur is None:
        blur = compute_default_blur(reference.points, reference.weights)
    if isinstance(blur, Tensor):
        options, given = Settings(**settings), blur
    else:
        options, given = Settings(blur, **settings), None
    measures, options = inputs.convert_input(x, extras, reference.points, options, signed)
    references = _dense(reference.to(measures.device))
    arguments = inputs.make_map_arguments(
        measures,
        references,
        options,
        given,
        reach,
        propagate_nan=inputs.is_mixed_precision(measures),
    )
    return measures, dispatch.solve_flat(arguments, scale_features=True), options.channels


@on_host
def lot_embedding(
    x: MeasuresLike,
    reference: Measures | Tensor,
    weights: Tensor | Sequence[Tensor] | None = None,
    *,
    mask: Tensor | None = None,
    index: Tensor | None = None,
    batch_size: int | None = None,
    blur: float | Tensor | None = None,
    log_mass: bool = False,
    signed: bool = False,
    **settings: Any,
) -> Tensor:
    """Embed a batch as ``(B, features)``: the stateless twin of :class:`~torch_lot.LOTEmbedding`.

    It takes the arguments of that layer and of its call. ``settings`` are ``backend``,
    ``channels``, ``tol``, ``max_iter`` and ``on_empty``. Derivatives reach the reference's points
    and weights, and a positive ``blur`` that is a tensor. The default blur is found from the
    reference in each call, and derivatives by the reference follow it.

    Example:
        >>> reference, target = torch.tensor([[0.0], [1.0]]), torch.tensor([[[3.0], [7.0]]])
        >>> (lot_embedding(target, reference, blur=0) * 2**0.5).round(decimals=4)
        tensor([[3., 7.]])
    """
    extras = weights, mask, index, batch_size
    measures, flat, rows = _embedded(x, reference, extras, blur, None, signed, settings)
    return features.append_masses(flat, measures, rows, log_mass, signed)


@on_host
def unbalanced_embedding(
    x: MeasuresLike,
    reference: Measures | Tensor,
    weights: Tensor | Sequence[Tensor] | None = None,
    *,
    mask: Tensor | None = None,
    index: Tensor | None = None,
    batch_size: int | None = None,
    reach: float = 1.0,
    blur: float | Tensor | None = None,
    keep_mass: bool = False,
    log_mass: bool = False,
    signed: bool = False,
    **settings: Any,
) -> Tensor:
    """The stateless twin of :class:`~torch_lot.UnbalancedEmbedding`. See :func:`lot_embedding`.

    Example:
        >>> half_is_far = torch.tensor([[[0.0], [1e9]]])
        >>> unbalanced_embedding(half_is_far, torch.zeros(1, 1)).round(decimals=2)
        tensor([[0., 1.]])
    """
    check_reach(reach, None)
    features.check_mass_options(log_mass, signed, keep_mass)
    extras = weights, mask, index, batch_size
    measures, flat, rows = _embedded(x, reference, extras, blur, reach, signed, settings)
    flat = features.scale_by_sqrt_mass(flat, measures, rows) if keep_mass else flat
    return features.append_masses(flat, measures, rows, log_mass, signed)


@on_host
def sliced_embedding(
    x: MeasuresLike,
    directions: Tensor,
    weights: Tensor | Sequence[Tensor] | None = None,
    *,
    mask: Tensor | None = None,
    index: Tensor | None = None,
    batch_size: int | None = None,
    quantiles: int = 32,
    channels: int = Settings.channels,
    on_empty: str = Settings.on_empty,
    log_mass: bool = False,
    signed: bool = False,
) -> Tensor:
    """The stateless twin of :class:`~torch_lot.SlicedEmbedding`, on ``(slices, d)`` directions.

    Their lengths do not count, and derivatives reach them.

    Example:
        >>> cloud = torch.tensor([[[0.0, 7.0], [1.0, 3.0]]])
        >>> sliced_embedding(cloud, torch.eye(2), quantiles=2) * 2
        tensor([[0., 1., 3., 7.]])
    """
    directions = tensors(directions)
    check_tensor("directions", directions)
    if directions.dim() != 2 or not directions.numel():
        raise ValueError(f"directions must have shape (slices, d), not {tuple(directions.shape)}.")
    check_counts(quantiles=quantiles)
    extras = weights, mask, index, batch_size
    options = Settings(channels=channels, on_empty=on_empty)
    measures, options = inputs.convert_input(x, extras, directions, options, signed)
    flat = features.compute_sliced_features(
        measures, directions.to(measures.device), quantiles, options
    )
    return features.append_masses(flat, measures, options.channels, log_mass, signed)


@on_host
def align(
    x: MeasuresLike,
    kind: str,
    reference: Measures | Tensor | None = None,
    *,
    reflections: bool = False,
    channels: int | None = None,
) -> Measures:
    """The stateless twin of :class:`~torch_lot.Align`. Give weights or a mask in ``Measures``.

    Example:
        >>> align(torch.tensor([[[1.0], [5.0]]]), "scale").points
        tensor([[[-1.],
                 [ 1.]]])
    """
    alignment.check_kind(kind, reference is not None or reflections)
    measures, channels = as_measures(x), channels_of(x, channels)
    if kind == "rotation" and reference is None:
        raise ValueError("A rotation needs a reference: give one, or call Align's fit(data).")
    if reference is not None:
        reference = as_reference(reference).detach()
        if len(reference) != 1 or reference.dim != measures.dim:
            raise ValueError(f"{measures} need one {measures.dim}-D reference, not {reference}.")
    return alignment.aligned(measures, kind, channels, reference, reflections)


@on_host
def edges(images: Tensor, length: float = 1.0) -> Measures:
    """The stateless twin of :class:`~torch_lot.Edges`.

    Example:
        >>> edges(torch.tensor([[[0.0, 0.0, 4.0, 4.0]]])).weights
        tensor([[0.0000, 0.5000, 0.5000, 0.0000]])
    """
    if not 0 <= length < float("inf"):
        raise ValueError(f"length must be a number from 0 up, not {length}.")
    images = tensors(images)
    if not isinstance(images, Tensor):
        raise ValueError(f"Only images (B, C, *grid) have edges, not {type(images).__name__}.")
    return outlines(images, length)


def _row_by_row(first: MeasuresLike, second: MeasuresLike) -> tuple[Batch, torch.dtype, int]:
    """The pairs, their precision, and the channels that both sides have."""
    channels = channels_of(first, None) if known_channels(first) == known_channels(second) else 1
    first, second = as_measures(first), as_measures(second)
    if channels > 1 and channels in (len(first), len(second)):  # one picture for a whole batch
        rows = len(first) * len(second) // channels
        first, second = (
            x[torch.arange(rows, device="cpu") % max(len(x), 1)] for x in (first, second)
        )
    if first.dim != second.dim or (
        len(first) != len(second) and 1 not in (len(first), len(second))
    ):
        raise ValueError(
            f"Cannot compare {first} with {second} row by row: they need the same dimension, and "
            "the same number of rows or a single one."
        )
    rows = len(second) if len(first) == 1 else len(first)
    batch = Batch(first.storage.repeated(rows), second.storage.repeated(rows), paired=True)
    return batch, torch.promote_types(first.dtype, second.dtype), channels


@on_host
def wasserstein_distance(first: MeasuresLike, second: MeasuresLike) -> Tensor:
    """The exact 2-Wasserstein distance between two batches, row by row, as ``(B,)``.

    A batch of one sample is compared with every sample of the other, and each channel of an image
    is a row. Three axes always mean clouds, so give signals as ``Measures.from_images(signals)``.
    Gradients reach the points, weights and pixels of both, and are zero where the distance is zero.
    That of a weight of 0 is for adding mass there.

    Example:
        >>> cloud = torch.rand(1, 20, 2)
        >>> wasserstein_distance(cloud, cloud + torch.tensor([3.0, 4.0])).round(decimals=4)
        tensor([5.])
    """
    batch, dtype, channels = _row_by_row(first, second)
    if (squares := matrices.try_shared_reference(batch)) is not None:
        return root(squares).to(dtype)
    arguments = dispatch.make_arguments(
        batch, torch.float64, Settings(blur=0, channels=channels), problem="distance"
    )
    return root(dispatch.solve(arguments).values[:, 0]).to(dtype)


@on_host
def sinkhorn_divergence(
    first: MeasuresLike,
    second: MeasuresLike,
    *,
    blur: float,
    tol: float = Settings.tol,
    max_iter: int = Settings.max_iter,
    backend: str = Settings.backend,
) -> Tensor:
    """A smooth loss between two batches, row by row, as ``(B,)``.

    It is entropic transport at the cost ``|x - y|^2 / 2``, less half of each side's transport to
    itself. It is zero between equal measures, and tends to half of W2 squared as the blur shrinks.
    Rows pair off as in :func:`wasserstein_distance`, and each channel of an image is a row. First
    derivatives reach the points, weights and pixels of both.

    Args:
        first, second: As for :func:`as_measures`. Give signals, weights or a mask in ``Measures``.
        blur: The finest detail that it sees, in the data's units. A pixel is ``2 / side``.
        tol, max_iter, backend: As in :class:`~torch_lot.LOTEmbedding`.

    Example:
        >>> cloud = torch.rand(1, 20, 2)
        >>> sinkhorn_divergence(cloud, cloud + torch.tensor([3.0, 4.0]), blur=0.1).round(decimals=3)
        tensor([12.5000])
    """
    if not isinstance(blur, Real) or not 0 < blur < float("inf"):
        raise ValueError(
            f"blur must be a plain positive number in the data's units, not {blur!r}. For exact "
            "transport use wasserstein_distance."
        )
    batch, dtype, channels = _row_by_row(first, second)
    settings = Settings(backend=backend, channels=channels, tol=tol, max_iter=max_iter)
    arguments = dispatch.make_arguments(
        batch, dtype, settings, problem="divergence", parameter=float(blur)
    )
    return dispatch.solve(arguments).values[:, 0]


@on_host
def pairwise_wasserstein(first: MeasuresLike, second: MeasuresLike | None = None) -> Tensor:
    """The exact 2-Wasserstein distances ``(len(first), len(second))`` between all rows.

    Without ``second`` they are among the rows of ``first``, and each pair is solved once. Each
    channel of an image is a row. Gradients are as for :func:`wasserstein_distance`.

    Example:
        >>> pairwise_wasserstein([torch.zeros(3, 2), torch.tensor([[3.0, 4.0]])])
        tensor([[0., 5.],
                [5., 0.]])
    """
    rows, given = as_measures(first), None if second is None else as_measures(second)
    columns = rows if given is None else given
    if rows.dim != columns.dim:
        raise ValueError(f"Cannot compare {rows} with {columns}: they need the same dimension.")
    check_measures(rows.storage, "The first batch's sample", channels=channels_of(first, None))
    if second is not None:
        check_measures(
            columns.storage, "The second batch's sample", channels=channels_of(second, None)
        )
    dtype = torch.promote_types(rows.dtype, columns.dtype)
    if not (len(rows) and len(columns)):
        return torch.zeros(len(rows), len(columns), dtype=dtype, device=rows.device)
    return root(matrices.compute_squared_distance_matrix(rows, given)).to(dtype)


@on_host
def project_to_optimal(reference: Measures | Tensor, maps: Tensor) -> Tensor:
    """Replace maps ``(..., m, d)`` from one reference with optimal ones, of the same shape.

    Each map moves the reference to some measure. The result is the barycentric projection of the
    exact plan to that measure, so a map that is optimal already is returned as it is.

    Example:
        >>> project_to_optimal(torch.tensor([[0.0], [1.0]]), torch.tensor([[7.0], [3.0]]))
        tensor([[3.],
                [7.]])
    """
    reference = as_reference(reference).to(maps.device).detach()
    start = _dense(reference)
    if start.rows() != 1 or maps.shape[-2:] != start.points.shape[1:]:
        raise ValueError(
            f"Maps of shape {tuple(maps.shape)} cannot start from {reference}: they must be "
            "(..., m, d), for one reference of m points."
        )
    points = maps.reshape(-1, *maps.shape[-2:])
    moved = Measures(points, start.weights.expand(len(points), -1))
    optimal = dispatch.solve(inputs.make_map_arguments(moved, start, Settings(blur=0))).values
    return torch.where(start.weights.T > 0, optimal.view(maps.shape), maps)
