import imagecodecs
import nibabel
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageOps

from torch_lot import Measures
from torch_lot.datasets.formats import read_picture
from torch_lot.lightning import ImageDataModule


def read(root, **options):
    split = ImageDataModule("ImageFolder", root, **options).splits["all"]
    return split.__getitems__(range(len(split)))[0]


def deep(ink, top):
    return np.round(ink * (top / 255)).astype(np.uint16)


def png(path, pixels):
    path.write_bytes(imagecodecs.png_encode(np.ascontiguousarray(pixels)))


def palette(path, ink):
    colours = np.tile(257 * np.arange(256, dtype=np.uint16)[::-1], (3, 1))
    tifffile.imwrite(path, 255 - ink, photometric="palette", colormap=colours)


SAVERS = {
    "12 bits.png": lambda path, ink: png(path, deep(ink, 4095)),
    "keyed.png": lambda path, ink: Image.fromarray(deep(ink, 65535)).save(path, transparency=65535),
    "alpha.png": lambda path, ink: png(path, deep(np.dstack([0 * ink, 255 - ink]), 65535)),
    "dim colour.png": lambda path, ink: png(path, np.dstack([ink] * 3).astype(np.uint16)),
    "dim colour.tif": lambda path, ink: tifffile.imwrite(path, np.dstack([deep(ink, 255)] * 3)),
    "planes.tif": lambda path, ink: tifffile.imwrite(
        path, np.stack([ink] * 3), photometric="rgb", planarconfig="separate", compression="lzw"
    ),
    "white is zero.tif": lambda path, ink: tifffile.imwrite(
        path, deep(255 - ink, 65535), photometric="miniswhite"
    ),
    "palette.tif": palette,
    "float.tif": lambda path, ink: tifffile.imwrite(path, ink.astype(np.float32)),
    "float64.tiff": lambda path, ink: tifffile.imwrite(path, ink / 255),
    "big endian.tif": lambda path, ink: tifffile.imwrite(path, deep(ink, 4095), byteorder=">"),
    "deep.pgm": lambda path, ink: path.write_bytes(
        b"P5 28 28 65535 " + deep(ink, 65535).astype(">u2").tobytes()
    ),
    "lossless.webp": lambda path, ink: Image.fromarray(ink).save(path, lossless=True),
    "still.gif": lambda path, ink: Image.fromarray(ink).save(path),
    "integers.npy": lambda path, ink: np.save(path, ink.astype(np.int64)),
    "channels first.npy": lambda path, ink: np.save(path, np.stack([ink / 255] * 3)),
}


@pytest.mark.parametrize("options", [{}, {"invert": True, "remove_background": False}])
@pytest.mark.parametrize("name", SAVERS)
def test_ink_at_any_depth_has_the_weights_of_the_8_bit_picture(name, options, mnist, tmp_path):
    digit = mnist[0][0, 0]
    SAVERS[name](tmp_path / name, 255 - digit.numpy())
    (found,) = read(tmp_path, **options)[0]
    torch.testing.assert_close(found / found.sum(), digit / digit.sum(), atol=2e-6, rtol=1e-3)


@pytest.mark.parametrize("suffix", [".png", ".tif", ".webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_picture_is_turned_as_pillow_turns_it(orientation, suffix, tmp_path):
    image = Image.fromarray(np.arange(35, dtype=np.uint8).reshape(5, 7))
    (exif := image.getexif())[0x0112] = orientation
    image.save(path := tmp_path / f"a{suffix}", exif=exif, lossless=True)
    assert np.array_equal(read_picture(path).colours[0], ImageOps.exif_transpose(image))


def pages(path, volume):
    first, *rest = map(Image.fromarray, volume)
    first.save(path, save_all=True, append_images=rest)


def appended(path, volume):
    for page in volume:
        tifffile.imwrite(path, page, append=True)


STACKERS = {
    "pages.tif": pages,
    "appended.tif": appended,
    "imagej.tif": lambda path, volume: tifffile.imwrite(path, volume, imagej=True),
    "array.npy": np.save,
}


@pytest.mark.parametrize("name", STACKERS)
def test_a_stack_is_a_volume(name, tmp_path):
    volume = np.pad(np.random.default_rng(0).integers(1, 255, (4, 5, 6), np.uint8), 3)
    STACKERS[name](tmp_path / name, volume)
    assert torch.equal(read(tmp_path), torch.from_numpy(volume)[None, None] / 255)
    assert read(tmp_path, size=5).shape == (1, 1, 5, 5, 5)


def test_nifti_voxels_lie_at_their_spacing_however_the_axes_are_stored(tmp_path):
    volume = np.pad(np.random.default_rng(0).uniform(1, 2, (3, 4, 5)), 3).astype(np.float32)
    affine = np.diag([1.0, 2, 5, 1])
    nibabel.save(nibabel.Nifti1Image(volume - 1000, affine), tmp_path / "a.nii.gz")
    turned = nibabel.Nifti1Image(volume.T[::-1].copy(), affine[:, [2, 1, 0, 3]] * [-1, 1, 1, 1])
    nibabel.save(turned, tmp_path / "b.nii")
    images = torch.from_numpy(volume)[None, None]
    expected = Measures.cat([Measures.from_images(images, spacing=(1, 2, 5))] * 2)
    found = read(tmp_path)
    torch.testing.assert_close(found.points, expected.points)
    torch.testing.assert_close(found.weights, expected.weights)


def test_opaque_paper_in_a_transparent_margin_is_background(mnist, tmp_path):
    digit = mnist[0][0, 0].numpy()
    png(
        tmp_path / "a.png",
        np.pad(np.dstack([255 - digit, 0 * digit + 255]), [(9, 9), (9, 9), (0, 0)]),
    )
    torch.testing.assert_close(read(tmp_path)[0, 0], torch.tensor(np.pad(digit, 9)) / 255)


def animation(path):
    first, second = (Image.new("L", (8, 8), level) for level in (0, 200))
    first.save(path, save_all=True, append_images=[second])


@pytest.mark.parametrize(
    ("name", "save", "cause"),
    [
        ("a.gif", animation, "animation"),
        ("a.npy", lambda path: np.save(path, np.ones((90, 3))), "clouds of points as tables"),
        ("a.npy", lambda path: np.save(path, np.full((9, 9), np.nan)), "NaN"),
        (
            "a.tif",
            lambda path: tifffile.imwrite(path, np.ones((5, 2, 8, 8), "u2"), imagej=True),
            "axes",
        ),
        ("a.jpg", lambda path: Image.new("L", (3000, 2000)).save(path), "--data.size"),
    ],
)
def test_what_cannot_be_used_is_refused_by_name(name, save, cause, tmp_path):
    save(tmp_path / name)
    with pytest.raises(ValueError, match=f"{name}.*{cause}"):
        read(tmp_path)


def test_photographs_keep_their_backgrounds(tmp_path):
    from sklearn.datasets import load_sample_images

    for number, photograph in enumerate(load_sample_images().images):
        for k in range(10):
            crop = photograph[30 * k : 30 * k + 96, 50 * k : 50 * k + 96]
            Image.fromarray(crop).save(tmp_path / f"{number}{k}.png")
    expected = torch.from_numpy(crop.copy()).permute(2, 0, 1) / 255
    assert torch.equal(read(tmp_path, channels=3)[-1], expected)
