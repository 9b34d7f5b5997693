"""Decode a picture or a volume at its full depth, with one library for each format."""

from pathlib import Path
from typing import NamedTuple

import imagecodecs
import numpy as np
import tifffile
from PIL import ExifTags, Image

PILLOW = (".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".webp", ".avif", ".ppm", ".pgm", ".pbm")
SUFFIXES = (".png", ".tif", ".tiff", ".nii", ".nii.gz", ".npy", *PILLOW)
MILLIMETRES = {"meter": 1e3, "micron": 1e-3}


class Picture(NamedTuple):
    """Pixels as they were stored, upright."""

    colours: np.ndarray  # (1 or 3, *grid)
    alpha: np.ndarray | None = None  # (*grid,)
    extent: tuple[float, ...] | None = None  # the length of each axis, if the file gives one


def _split(samples: np.ndarray) -> Picture:
    """From ``(*grid, samples)``: grey or RGB, and then perhaps alpha."""
    planes = np.moveaxis(samples, -1, 0)
    return Picture(planes) if len(planes) in (1, 3) else Picture(planes[:-1], planes[-1])


def _upright(samples: np.ndarray, orientation: int) -> np.ndarray:
    """Undo an EXIF or TIFF orientation of ``(..., H, W, samples)``."""
    if orientation in (5, 6, 7, 8):
        samples = samples.swapaxes(-3, -2)
    flips = {2: (-2,), 3: (-3, -2), 4: (-3,), 6: (-2,), 7: (-3, -2), 8: (-3,)}
    return np.flip(samples, flips[orientation]) if orientation in flips else samples


def _samples(image: Image.Image) -> np.ndarray:
    if image.mode[0] not in "IF" and (
        image.mode not in ("L", "RGB") or image.has_transparency_data
    ):
        image = image.convert("LA" if image.mode in ("1", "L", "LA") else "RGBA")
    pixels = np.atleast_3d(np.asarray(image))
    return pixels / np.float32(65535) if image.mode == "I" else pixels  # a deep PGM


def of_pillow(image: Image.Image) -> Picture:
    """A picture that is decoded already."""
    return _split(_samples(image))


def _flat(path: Path) -> Picture:
    with Image.open(path) as image:
        if getattr(image, "is_animated", False) and image.format != "MPO":  # a camera's preview
            raise ValueError("it is an animation. Save one frame, or all as a TIFF stack.")
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
        if image.format == "PNG":  # Pillow drops half the bits of deep colour
            samples = np.atleast_3d(imagecodecs.png_decode(path.read_bytes()))
        else:
            samples = _samples(image)
    return _split(_upright(samples, orientation))


def white(pixels: np.ndarray) -> float:
    """The value of white: the top of the least common depth that holds the brightest pixel."""
    if pixels.dtype == np.uint8:
        return 255
    top = pixels.max()
    levels = (1, 255, 1023, 4095, 16383, 65535)
    return next((level for level in levels if top <= level), float(top))


def _tiff_series(series: tifffile.TiffPageSeries) -> np.ndarray:
    """Its samples as ``(slices, H, W, samples)``."""
    page, axes, pixels = series.keyframe, series.axes, series.asarray()
    if axes == "CYX" and len(pixels) > 4:  # what tifffile calls a stack that it saves for ImageJ
        axes = "ZYX"
    colour = "S" if "S" in axes else "C"
    pixels = np.moveaxis(pixels, axes.index(colour), -1) if colour in axes else pixels[..., None]
    kind = tifffile.PHOTOMETRIC(page.photometric).name
    if kind not in ("MINISBLACK", "MINISWHITE", "RGB", "PALETTE", "YCBCR"):
        raise ValueError(f"its colours are {kind}. Save it as grey or RGB.")
    if sum(count > 1 for count in pixels.shape[:-3]) > 1 or (
        (colour == "C" and pixels.shape[-1] not in (1, 3)) or pixels.shape[-1] > 4
    ):
        raise ValueError(
            f"it has the axes {axes} of shape {series.shape}. Save one picture or stack, with one "
            "channel or three."
        )
    if kind == "PALETTE" and page.colormap is not None:
        pixels = page.colormap.T[pixels[..., 0].astype(int)]
    if kind == "MINISWHITE":
        top = 2**page.bitspersample - 1 if pixels.dtype.kind == "u" else white(pixels)
        pixels[..., 0] = ~pixels[..., 0] if pixels.dtype == bool else top - pixels[..., 0]
    return _upright(pixels.reshape(-1, *pixels.shape[-3:]), page.tags.valueof("Orientation", 1))


def _tiff(path: Path) -> Picture:
    with tifffile.TiffFile(path) as file:
        stacks = [_tiff_series(each) for each in file.series if not each.keyframe.is_reduced]
    if len({stack.shape[1:] for stack in stacks}) != 1:
        raise ValueError("its pages differ in shape, so they make no volume.")
    slices = np.concatenate(stacks)
    return _split(slices[0] if len(slices) == 1 else slices)


def _nifti(path: Path) -> Picture:
    try:
        import nibabel
    except ImportError as error:
        raise ValueError('NIfTI needs nibabel: pip install "torch_lot[nifti]".') from error
    image = nibabel.as_closest_canonical(nibabel.squeeze_image(nibabel.load(path)))
    if image.ndim > 3:
        raise ValueError(f"it holds several volumes, in shape {image.shape}. Save each alone.")
    unit = MILLIMETRES.get(image.header.get_xyzt_units()[0], 1)
    axes = zip(image.shape, image.header.get_zooms(), strict=True)
    extent = tuple(count * float(step) * unit for count, step in axes if count > 1)
    return Picture(image.get_fdata(dtype=np.float32).squeeze()[None], extent=extent)


def _array(path: Path) -> Picture:
    pixels = np.load(path, allow_pickle=False)
    shape, pixels = pixels.shape, pixels.squeeze()
    if pixels.ndim not in (2, 3, 4) or (pixels.ndim == 2 and min(pixels.shape) <= 4):
        raise ValueError(
            f"an array of shape {shape} is no picture or volume. Save clouds of points as tables."
        )
    if pixels.ndim > 2 and pixels.shape[-1] in (3, 4):
        return _split(pixels)
    if pixels.ndim > 2 and len(pixels) == 3:
        return Picture(pixels)
    if pixels.ndim == 4:
        raise ValueError(f"an array of shape {shape} has neither one channel nor three.")
    return Picture(pixels[None])


READERS = {".tif": _tiff, ".tiff": _tiff, ".nii": _nifti, ".gz": _nifti, ".npy": _array}


def read_picture(path: Path) -> Picture:
    """Decode a file, or say why not."""
    try:
        picture = READERS.get(path.suffix.lower(), _flat)(path)
    except Exception as error:  # each decoder has errors of its own
        raise ValueError(f"Cannot read the image {path}: {error}") from error
    kind = picture.colours.dtype.kind
    if kind not in "buif" or (kind == "f" and not np.isfinite(picture.colours).all()):
        raise ValueError(f"The image {path} has a pixel that is NaN, infinite or not real.")
    return picture
