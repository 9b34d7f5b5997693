"""torchvision's own classes, on small files in their formats."""

import struct

import numpy as np
import pytest
import scipy.io
import torch
from PIL import Image
from torchvision import datasets
from torchvision.transforms import v2

from tests.training import score, trainer
from torch_lot.lightning import ImageDataModule, LOTClassifier

COUNT = 24
LABELS = np.arange(COUNT) % 2


def pictures(side, seed=0):
    """A bar that lies for class 0, and stands for class 1."""
    images = np.zeros((COUNT, side, side), np.uint8)
    images[:, 12:15, 4:24] = np.random.default_rng(seed).integers(100, 255, (COUNT, 3, 20))
    images[1::2] = images[1::2].swapaxes(1, 2).copy()
    return images


def idx(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    code = 0x800 if values.dtype == np.uint8 else 0xC00
    header = struct.pack(f">{1 + values.ndim}i", code + values.ndim, *values.shape)
    path.write_bytes(header + values.tobytes())


def files(pattern, images, classes):
    for row, image in enumerate(images):
        path = pattern(classes[row % 2], row // 2 + 1)
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path)


def qmnist(root):
    for seed, part in enumerate(("train", "test")):
        idx(root / f"QMNIST/raw/qmnist-{part}-images-idx3-ubyte", pictures(28, seed))
        columns = np.column_stack([LABELS, np.full((COUNT, 7), 99)]).astype(">i4")
        idx(root / f"QMNIST/raw/qmnist-{part}-labels-idx2-int", columns)


def emnist(root):
    for seed, part in enumerate(("train", "test")):
        idx(root / f"EMNIST/raw/emnist-letters-{part}-images-idx3-ubyte", pictures(28, seed))
        idx(root / f"EMNIST/raw/emnist-letters-{part}-labels-idx1-ubyte", (LABELS + 1).astype("u1"))


def omniglot(root):
    top = root / "omniglot-py/images_background/Latin"
    files(lambda name, k: top / name / f"{k}.png", 255 - pictures(28), "ab")


def eurosat(root):
    files(lambda name, k: root / f"eurosat/2750/{name}/{k}.jpg", pictures(28), ["Forest", "River"])


def caltech(root):
    (top := root / "caltech101/101_ObjectCategories/BACKGROUND_Google").mkdir(parents=True)
    files(lambda name, k: top.parent / name / f"image_{k:04}.jpg", pictures(28), ["ant", "bass"])


def imagenette(root):
    for seed, part in enumerate(("train", "val")):
        top = root / "imagenette2" / part
        images, names = pictures(28, seed), ["n01440764", "n02102040"]
        files(lambda name, k, top=top: top / name / f"{k}.JPEG", images, names)


def svhn(root):
    images = np.stack([pictures(32)] * 3).transpose(2, 3, 0, 1)
    scipy.io.savemat(root / "train_32x32.mat", {"X": images, "y": LABELS[:, None]})


def stl10(root):
    (top := root / "stl10_binary").mkdir()
    for seed, part in enumerate(("train", "unlabeled")):
        (top / f"{part}_X.bin").write_bytes(pictures(96, seed).repeat(3, 0).tobytes())
    (top / "train_y.bin").write_bytes((LABELS + 1).astype("u1").tobytes())


SETS = {
    "QMNIST": (qmnist, {}, "1 - one", 48),
    "EMNIST": (emnist, {"split": "letters"}, "a", 48),
    "Omniglot": (omniglot, {}, "1", 24),
    "EuroSAT": (eurosat, {}, "River", 24),
    "Caltech101": (caltech, {}, "bass", 24),
    "Imagenette": (imagenette, {}, "English springer", 48),
    "SVHN": (svhn, {"split": "train"}, "1", 24),
    "STL10": (stl10, {"split": "train+unlabeled"}, "1", 24),
}


@pytest.mark.parametrize("name", SETS)
def test_a_set_is_downloaded_divided_and_learned(name, tmp_path, monkeypatch):
    write, options, second, count = SETS[name]
    kind = getattr(datasets, name)
    fetch = "download" if hasattr(kind, "download") else "_download"
    monkeypatch.setattr(kind, fetch, lambda self: any(tmp_path.glob("*/*")) or write(tmp_path))
    monkeypatch.setattr(kind, "_check_integrity", lambda self: True, raising=False)
    data = ImageDataModule(name, tmp_path, options)
    model = LOTClassifier(len(data.classes), size=9, head="lda")
    trainer().fit(model, data)
    assert data.classes[1] == second
    assert score(model, data) == 1
    splits = [data.splits[split] for split in ("train", "val", "test")]
    images = torch.cat([split.__getitems__(range(len(split)))[0] for split in splits])
    assert len(images) == len(images.unique(dim=0)) == count


def test_transforms_among_the_options_are_applied(mnist, mnist_root, tmp_path):
    options = {"transform": v2.RandomVerticalFlip(1), "target_transform": lambda label: label % 2}
    data, fitter = (
        ImageDataModule("MNIST", mnist_root, options, per_class=20),
        trainer(max_epochs=1),
    )
    images, labels = data.splits["test"].__getitems__(range(9))
    assert torch.equal(images, mnist[0][4000:4009].flip(2) / 255)
    assert torch.equal(labels, mnist[1][4000:4009] % 2)
    fitter.fit(LOTClassifier(2, size=9), data)
    fitter.save_checkpoint(tmp_path / "a.ckpt")
    assert torch.load(tmp_path / "a.ckpt", weights_only=True)["trained_on"]["classes"] == ["0", "1"]
    with pytest.raises(ValueError, match="options are for torchvision"):
        ImageDataModule("digits", options=options)
