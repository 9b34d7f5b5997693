"""Batches of weighted point sets."""

import copy
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from . import signs
from .hosting import Movable, is_hosted, mapped, on_host, sent, widest_float
from .meshes import Origin, grid_of, render_mesh, spacing_of
from .modes import can_synchronize, is_capturing_graph, is_plain_eager
from .numerics import normalise
from .pixels import Spacing, get_cached_pixel_centers, pixel_centres
from .precision import full_precision
from .rendering import render
from .storage import Storage
from .validation import check_measures, check_tensor


def _precision(dtype: torch.dtype) -> torch.dtype:
    if dtype.is_complex:
        raise ValueError(f"Points and pixels must be real, not {dtype}.")
    return torch.float64 if dtype == torch.float64 else torch.float32


def _usable(values: Tensor) -> Tensor:
    """torch has few operations on unsigned integers wider than a byte."""
    wider = {torch.uint16: torch.float32, torch.uint32: torch.float64, torch.uint64: torch.float64}
    return values.to(wider[values.dtype]) if values.dtype in wider else values


def _coordinates(points: Tensor) -> Tensor:
    """Wide integers, such as times, do not fit float32."""
    wide = points.dtype in (torch.int32, torch.int64)
    return points.to(widest_float(points.device)) if wide else _usable(points)


def _one_each(name: str, values: Tensor, points: Tensor) -> Tensor:
    check_tensor(name, values)
    if values.shape != points.shape[:-1]:
        raise ValueError(
            f"{name} of shape {tuple(values.shape)} cannot go with points of shape "
            f"{tuple(points.shape)}: give one value a point, {tuple(points.shape[:-1])}."
        )
    return values


def _weights(weights: Tensor | None, points: Tensor, layout: str) -> Tensor:
    """Check points that should be laid out as ``layout``; return their weights, ones by default."""
    if isinstance(points, (list, tuple)):
        raise TypeError(f"points must be one tensor, {layout}. For a list, use Measures.from_list.")
    check_tensor("points", points)
    if points.dim() != layout.count(",") + 1 or points.shape[-1] == 0:
        raise ValueError(f"points must have shape {layout}, not {tuple(points.shape)}.")
    if weights is None and is_plain_eager(points) and points.is_cpu:
        ones = np.empty(points.shape[:-1], np.float32)  # NumPy starts sooner
        ones.fill(1)
        return torch.from_numpy(ones)
    if weights is None:
        return points.new_ones(points.shape[:-1], dtype=torch.float32)
    return _usable(_one_each("weights", weights, points))


class Measures(Movable):
    """A batch of probability measures, each a set of weighted points.

    It has a length, and can be indexed, sliced and iterated over. A layer with ``channels=C``
    takes ``C`` consecutive rows as one sample.

    Args:
        points: ``(B, N, d)``.
        weights: ``(B, N)``, non-negative, in any units; each row is normalised. Even by default.
        mask: ``(B, N)``, True on real points. The others do not exist, whatever they hold.

    Example:
        >>> measures = Measures.from_list([torch.zeros(2, 3), torch.ones(4, 3)])
        >>> len(measures), measures.dim
        (2, 3)
        >>> measures.weights
        tensor([[0.5000, 0.5000, 0.0000, 0.0000],
                [0.2500, 0.2500, 0.2500, 0.2500]])
    """

    storage: Storage
    dtype: torch.dtype  # in which the measures are solved: float64, or else float32
    _origin: Origin | None = None
    _channels: int | None = None  # the rows of a sample, if a module made these from images

    def __init__(
        self, points: Tensor, weights: Tensor | None = None, *, mask: Tensor | None = None
    ) -> None:
        weights, points = _weights(weights, points, "(B, N, d)"), _coordinates(points)
        if mask is not None:
            if _one_each("mask", mask, points).is_floating_point():
                raise ValueError("mask must be boolean, True on real points. Use weights for mass.")
            mask = mask.bool()
            points, weights = points.where(mask[..., None], 0), weights.masked_fill(~mask, 0)
        self._hold(Storage(points, weights, None), points.dtype, mask)

    def _hold(self, storage: Storage, dtype: torch.dtype, mask: Tensor | None = None) -> "Measures":
        points, weights, offsets = storage
        if weights.shape[-1] == 0:
            shape = (*weights.shape[:-1], 1)
            points = torch.cat([points, points.new_zeros(*shape, points.shape[-1])], -2)
            weights = torch.cat([weights, weights.new_zeros(shape)], -1)
            mask = weights.bool() if offsets is None else None
        self.storage = Storage(points, weights, offsets)
        self.dtype, self._mask = _precision(dtype), mask
        return self

    @classmethod
    def _of(cls, storage: Storage, dtype: torch.dtype, mask: Tensor | None = None) -> "Measures":
        return object.__new__(cls)._hold(storage, dtype, mask)

    def _from(self, origin: Origin | None) -> "Measures":
        """Note which reference these are maps of, so that they can be drawn as its grid."""
        self._origin = origin
        return self

    def _in_samples(self, channels: int | None) -> "Measures":
        """Note how many rows make a sample, so that the next module takes them so."""
        self._channels = channels
        return self

    @classmethod
    def from_list(
        cls, points: Sequence[Tensor], weights: Sequence[Tensor] | None = None
    ) -> "Measures":
        """Ragged measures, from ``(n_i, d)`` points and ``(n_i,)`` weights. Nothing is padded."""
        if len(points) == 0:
            raise ValueError("The list of clouds is empty. An empty batch is a (0, N, d) tensor.")
        if weights is not None and len(weights) != len(points):
            raise ValueError(f"There are {len(points)} clouds, but weights for {len(weights)}.")
        for row, cloud in enumerate(points):
            check_tensor(f"Sample {row}", cloud)
            if cloud.dim() != 2 or cloud.shape[1] != points[0].shape[1]:
                wanted = points[0].shape[1] if row else "d"
                raise ValueError(
                    f"Sample {row} has shape {tuple(cloud.shape)}, but the clouds in this list "
                    f"must be (n, {wanted}). Stack images or batches into one tensor."
                )
            if weights is not None:
                _one_each(f"Sample {row}'s weights", weights[row], cloud)
        joined = torch.cat([_coordinates(cloud) for cloud in points])
        given = None if weights is None else torch.cat([_usable(each) for each in weights])
        offsets = torch.tensor([0, *accumulate(cloud.shape[0] for cloud in points)], device="cpu")
        return cls._of(Storage(joined, _weights(given, joined, "(n, d)"), offsets), joined.dtype)

    @classmethod
    def from_index(
        cls,
        points: Tensor,
        index: Tensor,
        weights: Tensor | None = None,
        *,
        batch_size: int | None = None,
    ) -> "Measures":
        """Ragged measures, from ``(total, d)`` points and the row ``(total,)`` of each.

        ``index`` is PyTorch Geometric's ``batch`` vector; it need not be sorted. ``batch_size`` is
        one more than its largest entry by default.
        """
        return cls._from_index(points, index, weights, batch_size, synchronize=True)

    @classmethod
    def _from_index(
        cls,
        points: Tensor,
        index: Tensor,
        weights: Tensor | None,
        batch_size: int | None,
        synchronize: bool,
    ) -> "Measures":
        """Without ``synchronize``, always sort, and assert the range of ``index`` on the device."""
        has_weights, synchronize = weights is not None, synchronize and can_synchronize()
        weights, points = _weights(weights, points, "(total, d)"), _coordinates(points)
        if _one_each("index", index, points).is_floating_point() or index.dtype == torch.bool:
            raise ValueError(f"index must hold integers, not {index.dtype}.")
        if batch_size is None:
            if not torch.compiler.is_compiling() and is_capturing_graph():
                raise RuntimeError(
                    "index needs batch_size during CUDA graph capture: finding its maximum "
                    "synchronizes with the host."
                )
            batch_size = max(int(index.max()) + 1, 0) if index.numel() else 0
        index = index.long().contiguous()
        if not synchronize or (index[1:] < index[:-1]).any():
            index, order = index.sort(stable=True)
            points = points.index_select(0, order)
            weights = weights.index_select(0, order) if has_weights else weights
        offsets = torch.searchsorted(index, torch.arange(batch_size + 1, device=index.device))
        if not synchronize:
            is_in_range = offsets[-1] - offsets[0] == index.shape[0]
            torch._assert_async(is_in_range, "index must lie in [0, batch_size).")
        elif (offsets := offsets.cpu())[-1] - offsets[0] != len(index):
            raise ValueError(
                f"index runs from {int(index[0])} to {int(index[-1])}, but must lie in "
                f"[0, batch_size) = [0, {batch_size})."
            )
        return cls._of(Storage(points, weights, offsets), points.dtype)

    @classmethod
    def from_images(cls, images: Tensor, *, spacing: Spacing = None) -> "Measures":
        """A row for each channel of signals, images or volumes ``(B, C, *grid)``.

        Pixels are masses at their centres, in array order, about the origin. The longest side
        spans [-1, 1], unless ``spacing`` gives the step between pixels, for all axes or for each.
        """
        check_tensor("images", images)
        if images.dim() < 3:
            raise ValueError(f"images must have shape (B, C, *grid), not {tuple(images.shape)}.")
        return cls._from_pixels(
            images, pixel_centres(images.shape[2:], spacing, images.device)[None]
        )

    @classmethod
    def _from_images_with_cache(cls, images: Tensor) -> "Measures":
        """As :meth:`from_images`, but the points may be shared: never return these to a user."""
        centers = get_cached_pixel_centers(images)
        return cls.from_images(images) if centers is None else cls._from_pixels(images, centers)

    @classmethod
    def _from_pixels(cls, images: Tensor, centers: Tensor) -> "Measures":
        pixels = _usable(images).flatten(2).flatten(0, 1)
        return cls._of(Storage(centers, pixels, None), images.dtype)

    @classmethod
    def cat(cls, parts: Sequence["Measures"]) -> "Measures":
        """Join batches into one ragged batch, dropping the points that have no weight."""
        if not all(isinstance(part, Measures) for part in parts):
            raise TypeError(
                "Measures.cat joins Measures. For (n, d) tensors use Measures.from_list."
            )
        if len({part.dim for part in parts}) != 1:
            raise ValueError(f"Only batches of one dimension can be joined, not {list(parts)[:8]}.")
        is_signed = [bool(part._origin and part._origin.signed) for part in parts]
        if any(is_signed) and not all(is_signed):
            raise ValueError(
                f"Measures.cat cannot join signed and unsigned measures: part "
                f"{is_signed.index(True)} is the inverse of a layer with signed=True, and part "
                f"{is_signed.index(False)} is not."
            )
        packed = [part.storage.packed(part.dtype) for part in parts]
        points, weights, sizes = (torch.cat(field) for field in zip(*packed, strict=True))
        offsets = torch.cat([sizes.new_zeros(1), sizes.cumsum(0)]).cpu()
        has_mass = all(part._origin and part._origin.has_mass for part in parts)
        origin = Origin(None, 0.0, has_mass=True, signed=is_signed[0]) if has_mass else None
        return cls._of(Storage(points, weights, offsets), points.dtype)._from(origin)

    @property
    def dim(self) -> int:
        """The number of coordinates of a point."""
        return self.storage.points.shape[-1]

    @property
    def device(self) -> torch.device:
        """Where the points are."""
        return self.storage.points.device

    @property
    def points(self) -> Tensor:
        """``(B, N, d)``, padded with zeros to the longest row."""
        return self._padded()[0].to(self.dtype).expand(len(self), -1, -1)

    @property
    @on_host
    def weights(self) -> Tensor:
        """``(B, N)``; each row sums to 1, unless it is empty. Padding has weight 0.

        Those that a layer with ``signed=True`` gave back have their signs and sizes instead.
        """
        weights = self._padded()[1]
        signed = self._origin is not None and self._origin.signed
        return (weights if signed else normalise(weights)[0]).to(self.dtype)

    @property
    def mask(self) -> Tensor:
        """``(B, N)``, True on real points."""
        _, weights, mask = self._padded()
        return torch.ones_like(weights, dtype=torch.bool) if mask is None else mask

    @property
    @on_host
    def mass(self) -> Tensor:
        """``(B,)`` in float64: each row's total weight as it was given, or its number of points."""
        return self.storage.totals(self.storage.weights.double())

    def _padded(self) -> tuple[Tensor, Tensor, Tensor | None]:
        points, weights, offsets = self.storage
        if offsets is None:
            return points, weights, self._mask
        window = self.storage.window(torch.arange(len(self), device=self.device))
        return window.read(points), window.read(weights), window.real

    @on_host
    def to_images(
        self, grid: Sequence[int], *, spacing: Spacing = None, width: float | None = None
    ) -> Tensor:
        """Draw ``(rows, 1, *grid)`` images, differentiably, on the pixels of :meth:`from_images`.

        Each image sums to 1, like the weights, or to its mass if a layer with ``log_mass`` gave it
        back; from one with ``signed=True`` it has its signs too. Mass outside the grid lands on its
        edge. Images, and maps of a reference on a grid, are drawn as that grid's cells, at full
        resolution. Other points are drawn as Gaussians.

        Args:
            grid: The number of pixels along each of the ``dim`` axes.
            spacing: The step between pixels; by default the longest side spans [-1, 1], or for
                maps in the units of a reference with a spacing, what that does.
            width: The deviation of a Gaussian to draw for each point, in the points' units, and at
                least half a pixel. By default it follows the gaps between neighbouring points, so
                that they join into strokes.
        """
        if not isinstance(grid, Sequence) or len(grid) != self.dim:
            raise ValueError(f"{self} needs a grid with {self.dim} axes, not {grid}.")
        if self._origin is not None and self._origin.signed:
            unsigned = self._origin._replace(signed=False)
            parts = (self._of(x, self.dtype)._from(unsigned) for x in signs.halves(self.storage))
            return torch.sub(*(x.to_images(grid, spacing=spacing, width=width) for x in parts))
        check_measures(self.storage, allow_empty=True)
        if width is not None and not 0 <= width < float("inf"):
            raise ValueError(f"width must be a length, not {width}.")
        storage, origin = self.storage, self._origin
        mesh = grid_of(storage, origin)
        spacing = spacing_of(storage, origin, mesh, grid) if spacing is None else spacing
        with full_precision(self.device):
            if mesh is not None and width is None and len(self):
                images = render_mesh(storage, origin, mesh, grid, spacing)
            else:
                images = render(storage, self.dtype, grid, spacing, width)
        if origin is not None and origin.has_mass:
            images = images * self.mass.view(-1, 1, *[1] * self.dim)
        return images.to(self.dtype)

    def to(self, *args: Any, **kwargs: Any) -> "Measures":
        """Move to a device or a precision, with the arguments of :meth:`torch.Tensor.to`."""
        device = torch.empty(0, device=self.device).to(*args, **kwargs).device
        if is_hosted(device):
            return self._mapped(lambda x: sent(x, device))
        like = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        points, weights, offsets = self.storage
        points, weights = (
            x.to(like.device, non_blocking=not like.is_cpu) for x in (points, weights)
        )
        mask = None if self._mask is None else self._mask.to(like.device)
        there = self._of(Storage(points, weights, offsets), like.dtype, mask)
        return there._from(self._origin)._in_samples(self._channels)

    def _mapped(self, move: Callable[[Tensor], Tensor]) -> Self:
        there: Any = copy.copy(self)
        points, weights, offsets = self.storage
        there.storage = Storage(move(points), move(weights), offsets)
        there._mask, there._origin = mapped((self._mask, self._origin), move)
        there.dtype = self.dtype if there.storage.points.is_cpu else torch.float32
        return there

    def moved(self, function: Callable[[Tensor], Tensor]) -> "Measures":
        """The same weights at ``function(points)``, which acts on the last axis alone."""
        points, weights, offsets = self.storage
        moved = function(points.to(self.dtype))
        check_tensor("The moved points", moved)
        if moved.shape[:-1] != points.shape[:-1]:
            raise ValueError(
                f"Each point must give one point, but {tuple(points.shape)} became "
                f"{tuple(moved.shape)}."
            )
        return self._with(Storage(moved, weights, offsets))

    def _with(self, moved: Storage) -> "Measures":
        """The same measures, whose points have moved."""
        origin = self._origin and self._origin._replace(points=None)  # they are no maps now
        return (
            self._of(moved, moved.points.dtype, self._mask)
            ._from(origin)
            ._in_samples(self._channels)
        )

    def detach(self) -> "Measures":
        """The same measures, cut off from autograd."""
        detached = self._of(self.storage.detach(), self.dtype, self._mask)
        return detached._from(self._origin)._in_samples(self._channels)

    def __len__(self) -> int:
        return self.storage.rows()

    def __getitem__(self, index: int | slice | Sequence[int] | Tensor) -> "Measures":
        """Select rows, as from a tensor's first axis. An integer gives a batch of one."""
        points, weights, offsets = self.storage
        index = index.cpu() if isinstance(index, Tensor) else index
        rows = torch.arange(len(self), device="cpu")[index].view(-1)
        if offsets is None:
            mask = None if self._mask is None else self._mask[rows]
            points = points if len(points) == 1 else points[rows]
            return self._of(Storage(points, weights[rows], None), self.dtype, mask)._from(
                self._origin
            )
        starts, sizes = offsets.cpu()[rows], offsets.cpu().diff()[rows]
        offsets = torch.cat([sizes.new_zeros(1), sizes.cumsum(0)])
        places = (starts - offsets[:-1]).repeat_interleave(sizes)
        places += torch.arange(len(places), device="cpu")
        selected = Storage(points[places], weights[places], offsets)
        return self._of(selected, self.dtype)._from(self._origin)

    def __iter__(self) -> Iterator["Measures"]:
        return (self[row] for row in range(len(self)))

    def __repr__(self) -> str:
        size = f"{'up to ' * (self.storage.offsets is not None)}{self.storage.longest()}"
        return f"Measures({len(self)} rows of {size} points in {self.dim}-D, {self.dtype})"
