"""A reference on the images' own grid."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..embedding.default_blur import GAP_FRACTION
from ..functional import lot_embedding
from ..measures import Measures, MeasuresLike, as_measures
from ..measures.hosting import on_host
from ..measures.lattice import check_cells, find
from ..measures.meshes import Origin, along_axes, radius
from ..measures.numerics import normalise, or_one
from ..measures.pixels import Spacing, pixel_steps
from ..measures.validation import check_counts
from .fitted import checked

# Each round maps the last mean onto the images, and moves it by the mean map. It is first softened
# by so many pixels, or its own edges would leave ghosts.
WIDTHS = (3.0, 1.5, 1.0)
FAINT = 1e-4  # of the brightest pixel; what is fainter becomes background


def _grid(images: MeasuresLike, given: Sequence[int] | None) -> Sequence[int]:
    """The template's grid, if the arguments make one."""
    if isinstance(images, Tensor) and images.dim() in (4, 5) and given is None:
        if images.shape[-1] <= 4 < images.shape[1]:
            raise ValueError("The images need their channels first: images.movedim(-1, 1).")
        given = images.shape[2:]
    elif not (isinstance(images, Measures) and given and len(given) == images.dim > 1):
        found = f"{type(images).__name__} {tuple(getattr(images, 'shape', ()))}"
        raise ValueError(
            "A template needs a tensor (B, C, H, W) or (B, C, D, H, W) alone, or Measures of such "
            f"with their grid; not {found} with grid={given}."
        )
    check_counts(**{f"grid[{axis}]": count for axis, count in enumerate(given)})
    check_cells(torch.Size(given).numel())
    return given


def _spacing(measures: Measures, grid: Sequence[int]) -> list[float]:
    """The measures' coarsest step along each axis, or more if the grid would cut one off."""
    rows = (measures.storage.row(row)[0] for row in range(len(measures)))
    lattices = [found[0] for points in rows if (found := find(points)) is not None]
    if not lattices:
        raise ValueError("A template needs images or volumes. For clouds, use a barycenter.")
    steps = torch.tensor([each.step for each in lattices], dtype=torch.float64).amax(0)
    reach = measures.storage.points.flatten(0, -2).abs().amax(0).cpu()
    return steps.maximum(2 * reach / torch.tensor(grid)).tolist()


def _binned(measures: Measures, grid: Sequence[int], spacing: Spacing) -> Tensor:
    """The plain mean ``grid`` of the measures, each moved to their common centre."""
    rows = [measures.storage.row(row) for row in range(len(measures))]
    rows = [(points, normalise(weights[None])[0][0]) for points, weights in rows]
    centres = torch.stack([weights @ points.double() for points, weights in rows])
    steps, counts = centres.new_tensor(pixel_steps(grid, spacing)), centres.new_tensor(grid)
    mean = centres.new_zeros(tuple(grid))
    for (points, weights), shift in zip(rows, centres - centres.mean(0), strict=True):
        pixels = (points / steps + counts / 2).floor() - (shift / steps).round()
        mean.index_put_(tuple(pixels.clamp(0 * counts, counts - 1).long().T), weights, True)
    return mean


def _softened(image: Tensor, width: float) -> Tensor:
    """Under a Gaussian, which leaves an even image even."""
    axes = (torch.arange(count, dtype=image.dtype, device=image.device) for count in image.shape)
    kernels = [((x[:, None] - x) / width).square().div(-2).softmax(0) for x in axes]
    return along_axes(image, kernels)


@on_host
def template(
    images: MeasuresLike,
    grid: Sequence[int] | None = None,
    *,
    samples: int = 32,
    seed: int = 0,
) -> Measures:
    """The sharp mean of some images or volumes under transport, on their own grid.

    With it the layer has a point for each pixel, and ``inverse`` gives pictures at full resolution.

    Args:
        images: ``(B, C, *grid)``, or ``Measures`` of images, such as with a spacing. Each channel
            counts as an image.
        grid: The pixels along each axis, for ``Measures``.
        samples: The greatest number of images to average.
        seed: Chooses them.

    Example:
        >>> images = torch.zeros(2, 1, 16, 16)
        >>> images[0, 0, 2:6, 2:6] = images[1, 0, 10:14, 10:14] = 1
        >>> mean = template(images).to_images((16, 16))
        >>> bool(mean[..., 6:10, 6:10].sum() > 0.9)  # one square, halfway between the two
        True
    """
    grid = _grid(images, grid)
    measures = checked(as_measures(images), samples=samples)
    order = torch.randperm(len(measures), generator=torch.Generator().manual_seed(seed))
    measures = measures[order[:samples]]
    spacing = None if isinstance(images, Tensor) else _spacing(measures, grid)
    step = min(pixel_steps(grid, spacing))

    def reference_of(mean: Tensor) -> Measures:
        mean = normalise((mean * (mean > FAINT * mean.max())).reshape(1, -1))[0].view(1, 1, *grid)
        return Measures.from_images(mean.to(measures.dtype), spacing=spacing)

    mean = _binned(measures, grid, spacing)
    for width in WIDTHS:
        reference = reference_of(_softened(mean, width))
        points, weights = reference.points, reference.weights
        total, squares = weights.new_zeros(points.numel(), dtype=torch.float64), 0.0
        for row in measures:
            # On the smaller of the two a narrower blur would snap to pixels, and leave a plaid.
            least = min(radius(each.points, each.weights).item() for each in (reference, row))
            blur = GAP_FRACTION * step / max(least, step)
            total, squares = total + lot_embedding(row, reference, blur=blur)[0], squares + blur**2
        maps = total.view_as(points) / len(measures) / or_one(weights[..., None]).sqrt()
        moved = Measures(maps, weights)._from(Origin(points[0], (squares / len(measures)) ** 0.5))
        mean = moved.to_images(grid, spacing=spacing)[0, 0].double()
    return reference_of(mean)
