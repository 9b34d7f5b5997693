"""The layout of an embedding: each measure's features, then any masses."""

import torch
from torch import Tensor

from ..kernels.interface import Batch
from ..measures import Measures, Storage
from ..measures.conversion import tensors
from ..measures.numerics import root
from ..ops import dispatch
from ..solvers.settings import Settings
from .inputs import is_mixed_precision


def check_mass_options(log_mass: bool, signed: bool, keep_mass: bool = False) -> None:
    """Raise ``ValueError`` if two options encode the mass."""
    if keep_mass and (log_mass or signed):
        raise ValueError("log_mass and signed append the masses already: leave keep_mass out.")
    if log_mass and signed:
        raise ValueError("signed=True appends the parts' masses already: leave log_mass out.")


def normalize_directions(directions: Tensor) -> Tensor:
    """Scale ``directions`` ``(m, d)`` to length 1. A zero one gives NaN, and the solve raises."""
    directions = directions.to(torch.promote_types(directions.dtype, torch.float32))
    return directions / torch.linalg.vector_norm(directions, dim=1, keepdim=True)


def compute_sliced_features(
    measures: Measures, directions: Tensor, quantile_count: int, settings: Settings
) -> Tensor:
    """Compute the features of :class:`~torch_lot.SlicedEmbedding`, without the masses."""
    dtype = torch.promote_types(directions.dtype, measures.dtype)
    points = normalize_directions(directions.to(dtype))[None]
    arguments = dispatch.make_arguments(
        Batch(measures.storage, Storage(points, points.new_ones(points.shape[:2]), None)),
        measures.dtype,
        settings,
        problem="sliced",
        parameter=quantile_count,
        propagate_nan=is_mixed_precision(measures),
    )
    return dispatch.solve_flat(arguments, scale_features=False)


def append_masses(
    features: Tensor, measures: Measures, rows_per_sample: int, log_mass: bool, signed: bool
) -> Tensor:
    """Append each measure's mass if ``signed``, or its logarithm if ``log_mass``."""
    if not (log_mass or signed):
        return features
    check_mass_options(log_mass, signed)
    mass = measures.mass
    mass = mass if signed else mass.masked_fill(mass == 0, 1).log()
    return torch.cat([features, mass.to(features.dtype).view(len(features), rows_per_sample)], 1)


def scale_by_sqrt_mass(features: Tensor, measures: Measures, channels: int) -> Tensor:
    """Multiply each measure's features by the square root of its mass, for ``keep_mass``."""
    rows = features.unflatten(1, (channels, features.shape[1] // channels))
    return (rows * root(measures.mass).to(features.dtype).view(*rows.shape[:2], 1)).flatten(1)


def count_features(features_per_measure: int, channels: int, log_mass: bool, signed: bool) -> int:
    """Compute the length of an embedding."""
    return channels * (1 + signed) * (features_per_measure + (log_mass or signed))


def split_features(
    z: Tensor, length: int, rows_per_sample: int, log_mass: bool, signed: bool
) -> tuple[Tensor, Tensor | None]:
    """Split embeddings ``(B, length)`` into features ``(rows, k)`` and any masses ``(rows,)``."""
    z = tensors(z)
    if z.dim() != 2 or z.shape[1] != length:
        raise ValueError(f"Embeddings must have shape (B, {length}), not {tuple(z.shape)}.")
    z = z.to(torch.promote_types(z.dtype, torch.float32))
    features_per_measure = length // rows_per_sample - (log_mass or signed)
    mass_start = rows_per_sample * features_per_measure
    values = z[:, :mass_start].reshape(-1, features_per_measure)
    mass = z[:, mass_start:].double().flatten()
    return values, mass.exp() if log_mass else mass.clamp_min(0) if signed else None
