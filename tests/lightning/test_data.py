import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import datasets

from torch_lot.lightning import ImageDataModule, collate_clouds


def splits(**options):
    data = ImageDataModule(**options)
    data.setup("fit")
    return data, {
        name: split.__getitems__(range(len(split)))
        for name, split in data.splits.items()
        if len(split)
    }


def test_mnist_comes_through_torchvisions_loader(mnist, mnist_root):
    data, batches = splits(dataset="MNIST", root=mnist_root)
    assert torch.equal(batches["test"][0], mnist[0][4000:] / 255)
    assert torch.equal(batches["test"][1], mnist[1][4000:])
    rows = torch.cat([data.splits["train"].index, data.splits["val"].index])
    assert rows.sort().values.tolist() == list(range(4000))


def test_a_class_subset_is_relabelled_and_counted(mnist, mnist_root):
    data, batches = splits(
        dataset="MNIST", root=mnist_root, classes=[7, 2], per_class=15, test_per_class=4
    )
    assert data.classes == ["7 - seven", "2 - two"]
    assert batches["train"][1].bincount().tolist() == [15, 15]
    assert batches["test"][1].bincount().tolist() == [4, 4]
    assert torch.equal(
        torch.tensor([7, 2])[batches["train"][1]], mnist[1][data.splits["train"].index]
    )


@pytest.mark.parametrize("redraw", [False, True])
def test_shifts_keep_the_image_in_view_and_are_fixed_unless_redrawn(redraw):
    data, batches = splits(dataset="digits", canvas=20, shift=1, redraw=redraw, per_class=5)
    moved, plain = batches["train"][0], splits(dataset="digits", per_class=5)[1]["train"][0]
    torch.testing.assert_close(moved.sum((1, 2, 3)), plain.sum((1, 2, 3)))
    assert (moved.sum((1, 2)) @ torch.arange(20.0) / moved.sum((1, 2, 3))).std() > 2
    assert torch.equal(data.splits["train"].__getitems__(range(50))[0], moved) != redraw


def test_moves_without_room_are_refused():
    with pytest.raises(ValueError, match="larger canvas"):
        splits(dataset="digits", shift=0.5)


def test_a_failed_download_says_where_to_put_the_files(tmp_path, monkeypatch):
    def fail(*args, **kwargs):
        raise OSError("no network")

    monkeypatch.setattr(datasets.mnist, "download_and_extract_archive", fail)
    with pytest.raises(
        FileNotFoundError, match=rf"train-images-idx3-ubyte.gz.* in {tmp_path}/FashionMNIST/raw"
    ):
        splits(dataset="FashionMNIST", root=tmp_path)


def _turned(pixels, path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(pixels)).save(path, exif=exif)


SAVERS = {
    "grey": lambda pixels, path: Image.fromarray(pixels).save(path),
    "colour": lambda pixels, path: Image.fromarray(pixels).convert("RGB").save(path),
    "palette": lambda pixels, path: Image.fromarray(pixels).convert("P").save(path),
    "16 bits": lambda pixels, path: Image.fromarray(pixels.astype(np.uint16) * 257).save(path),
    "ink in alpha": lambda pixels, path: Image.fromarray(
        np.dstack([0 * pixels, 255 - pixels])
    ).save(path),
    "turned by exif": _turned,
}


@pytest.mark.parametrize("saver", SAVERS)
def test_a_folder_reads_the_same_however_it_was_saved(saver, mnist, tmp_path):
    for name, digit in zip("ab", mnist[0][:2, 0].numpy(), strict=True):
        (tmp_path / name).mkdir()
        SAVERS[saver](255 - digit, tmp_path / name / "digit.PNG")
        (tmp_path / name / "._digit.PNG").write_bytes(b"resource fork")
        (tmp_path / name / "notes.pdf").write_bytes(b"not a picture")
    (tmp_path / ".ipynb_checkpoints").mkdir()
    data, batches = splits(dataset="ImageFolder", root=tmp_path, invert=True)
    assert data.classes == ["a", "b"]
    torch.testing.assert_close(batches["all"][0], mnist[0][:2] / 255)


def test_a_folder_names_odd_and_broken_files(tmp_path):
    for name, side in (("a", 8), ("b", 9)):
        (tmp_path / name).mkdir()
        Image.new("L", (side, side), 9).save(tmp_path / name / "x.png")
    with pytest.raises(ValueError, match=r"b/x.png has shape \(1, 9, 9\).*size"):
        splits(dataset="ImageFolder", root=tmp_path)
    assert splits(dataset="ImageFolder", root=tmp_path, size=6, channels=3)[1]["all"][0].shape == (
        2,
        3,
        6,
        6,
    )
    (tmp_path / "b" / "x.png").write_bytes(b"cut short")
    with pytest.raises(ValueError, match=r"Cannot read the image .*b/x.png"):
        splits(dataset="ImageFolder", root=tmp_path)


def test_collating_keeps_weights_and_takes_arrays():
    measures, labels = collate_clouds(
        [(np.zeros((2, 3)), np.array([1, 3]), 4), (np.ones((1, 3)), [2], 0)]
    )
    assert measures.weights.tolist() == [[0.25, 0.75], [1, 0]]
    assert labels.tolist() == [4, 0]
