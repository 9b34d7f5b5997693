import shutil

import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.studies import save_study
from tests.training import score, trainer
from torch_lot.datasets.splits import folds, hold_out
from torch_lot.lightning import ImageDataModule, LOTClassifier, TableDataModule

MARKS = st.lists(st.integers(0, 30), min_size=8).filter(lambda marks: len(set(marks)) > 4)


@given(MARKS, st.floats(0.01, 0.99))
def test_copies_are_held_out_together_and_each_class_keeps_a_sample(marks, share):
    marks = torch.tensor(marks)
    held = hold_out(marks % 3, marks, share, torch.Generator())
    assert held.any()
    assert not torch.isin(marks[held], marks[~held]).any()
    assert set((marks[~held] % 3).tolist()) == set((marks % 3).tolist())


@given(MARKS, st.integers(2, 5))
def test_folds_keep_copies_together_and_share_out_each_class(marks, count):
    marks = torch.tensor(marks)
    pairs = torch.stack([marks, folds(marks % 3, marks, count, torch.Generator())]).unique(dim=1)
    assert pairs.shape[1] == len(marks.unique())
    for members in (pairs[0] >= 0, *(pairs[0] % 3 == label for label in range(3))):
        sizes = pairs[1, members].bincount(minlength=count)
        assert sizes.max() - sizes.min() <= 1


def save(root, mnist, rows):
    for row in rows:
        (folder := root / str(int(mnist[1][row]) % 2)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(mnist[0][row, 0].numpy()).save(folder / f"{row}.png")


def originals(data, split):
    return {name.split("/")[-1].split(".")[0] for name in data.names(split)}


def assert_apart(data, count):
    found = [originals(data, split) for split in ("train", "val", "test")]
    assert all(found)
    assert sum(map(len, found)) == len(set.union(*found)) == count


COPIERS = {
    "checkpoints": lambda path: shutil.copy(path, path.parent / ".ipynb_checkpoints"),
    "copy": lambda path: shutil.copy(path, path.with_suffix(".copy.png")),
    "saved again": lambda path: Image.open(path).convert("RGBA").save(path.with_suffix(".tif")),
}


@pytest.mark.parametrize("copier", COPIERS)
def test_no_copy_of_a_training_picture_is_held_out(copier, mnist, tmp_path):
    save(tmp_path, mnist, range(60))
    for path in list(tmp_path.glob("*/*.png")):
        (path.parent / ".ipynb_checkpoints").mkdir(exist_ok=True)
        COPIERS[copier](path)
    assert_apart(ImageDataModule("ImageFolder", tmp_path), 60)


def test_no_copy_of_a_training_table_is_held_out(tmp_path):
    save_study(tmp_path / "all", 20)
    for path in list(tmp_path.glob("all/*")):
        pd.read_csv(path).iloc[::-1, ::-1].to_csv(path.with_suffix(".tsv"), sep="\t")
    assert_apart(TableDataModule(tmp_path), 20)


def test_a_model_keeps_its_training_pictures_out_of_any_later_test(mnist, tmp_path):
    save(tmp_path, mnist, range(60))
    model, first = LOTClassifier(2, size=9), ImageDataModule("ImageFolder", tmp_path)
    trainer(max_epochs=1).fit(model, first)
    save(tmp_path, mnist, range(60, 90))
    later = ImageDataModule("ImageFolder", tmp_path, seed=1)
    score(model, later)
    assert originals(later, "test") == originals(first, "test") | set(map(str, range(60, 90)))
    trainer(max_epochs=1).fit(model, later)
    assert all(originals(first, split) < originals(later, split) for split in ("train", "test"))
    assert_apart(later, 90)


def test_a_test_part_may_lack_a_class(mnist, tmp_path):
    save(tmp_path / "train", mnist, range(100))
    save(tmp_path / "test", mnist, [row for row in range(100, 160) if mnist[1][row] % 2])
    (tmp_path / "test" / "0").mkdir()
    model, data = LOTClassifier(2, size=20, head="lda"), ImageDataModule("ImageFolder", tmp_path)
    trainer().fit(model, data)
    assert data.labels("test").unique().tolist() == [1]
    assert score(model, data) > 0.7
