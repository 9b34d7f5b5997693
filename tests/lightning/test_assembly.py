"""Sliced, signed, aligned and edge features and the subspace head, chosen by plain values."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from tests.commands import accuracy, checkpoint
from tests.nn.test_align import shape, turns
from tests.training import digits, score, trainer
from torch_lot import Align, Edges, SlicedEmbedding
from torch_lot.lightning import CloudDataModule, LOTClassifier, LOTRegressor
from torch_lot.sklearn import LOTTransformer


def waves(count):
    """Two channels. The class is whether the first rises or falls first."""
    times, labels = torch.linspace(-3, 3, 40) + torch.rand(count, 2, 1), torch.arange(count) % 2
    x = times * (-(times**2)).exp()
    x[:, 0] *= 1 - 2 * labels[:, None]
    return x, labels


def hands(count):
    """A shape and its mirror image, each in any pose and size."""
    poses = turns(count, 2) * (1 + torch.rand(count, 1, 1))
    return [shape(400, 2)[:, [k % 2, 1 - k % 2]] @ poses[k] for k in range(count)], np.arange(
        count
    ) % 2


def restored(model, fitter, path):
    fitter.save_checkpoint(path / "model.ckpt")
    return type(model).load_from_checkpoint(path / "model.ckpt", weights_only=True)


@pytest.mark.parametrize(
    "options",
    [
        {"reference": "sliced", "slices": 8, "quantiles": 6, "learnable": True},
        {
            "reference": "sliced",
            "edges": True,
            "align": "shear",
            "head": "subspace",
            "quantiles": 4,
        },
        {"reference": "barycenter", "size": 9, "edges": True, "head": "lda"},
    ],
)
def test_a_classifier_learns_and_its_checkpoint_restores_it(options, tmp_path):
    model, data, fitter = LOTClassifier(3, **options), digits(), trainer()
    fitter.fit(model, data)
    assert score(model, data) > 0.93
    images = torch.rand(2, 1, 8, 8)
    assert_close(restored(model, fitter, tmp_path)(images), model(images))


@pytest.mark.parametrize("reference", ["sliced", "barycenter"])
def test_signed_signals_come_from_a_plain_loader(reference):
    (x, labels), options = waves(60), {"dim": 1, "channels": 2, "signed": True, "align": "shift"}
    classifier = LOTClassifier(2, reference, head="subspace", **options)
    regressor = LOTRegressor(1, reference, **options)
    for model in (classifier, regressor):
        trainer().fit(model, DataLoader(TensorDataset(x[:40], labels[:40]), 16))
    assert_close(classifier(x).argmax(1), labels)
    assert_close(regressor(x)[:, 0].round().long(), labels)


def test_a_rotations_reference_is_fitted_and_restored(tmp_path):
    clouds, labels = hands(30)
    pairs, fitter = list(zip(clouds, labels.tolist(), strict=True)), trainer()
    model = LOTClassifier(2, size=12, align=["scale", "rotation"], head="subspace")
    fitter.fit(model, CloudDataModule(pairs[:8]))
    assert restored(model, fitter, tmp_path)(clouds).argmax(1).tolist() == labels.tolist()


@pytest.mark.parametrize(
    "make", [LOTClassifier, lambda **x: LOTTransformer(**x).fit(np.ones((2, 4, 4)))]
)
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"slices": 4}, 'for reference="sliced"'),
        ({"reference": "sliced", "blur": 0.3}, "blur does not apply"),
        ({"reference": "sliced", "size": 9}, "has no size"),
        ({"reflections": True}, 'need align="rotation"'),
        ({"edges": True, "align": "rotation"}, "would mix"),
        ({"edges": True, "signed": True}, "signed"),
        ({"align": "turn"}, "must be one of"),
    ],
)
def test_an_option_that_would_be_ignored_is_refused(make, options, message):
    with pytest.raises(ValueError, match=message):
        make(**options)


def test_the_command_line_takes_them_and_guards_the_checkpoint(run, capsys):
    options = (
        "--model.reference sliced --model.align scale --model.head subspace --data.per_class 4"
    )
    printed = run("fit", *options.split())
    assert accuracy(printed) > 65 > 30 > accuracy(printed, "raw pixels")
    assert "test_accuracy" in run("test", "--ckpt_path", checkpoint(printed))
    with pytest.raises(SystemExit):
        run("test", "--ckpt_path", checkpoint(printed), "--model.align", "shift")
    with pytest.raises(SystemExit):
        run("fit", "--model.softness", "0.1")


def test_the_transformer_is_the_modules_in_a_row(mnist):
    images = mnist[0][:9]
    model = LOTTransformer("sliced", edges=True, align="shear", slices=7, quantiles=3).fit(images)
    expected = SlicedEmbedding(4, 7, 3)(Align("shear")(Edges()(images)))
    assert_close(pickle.loads(pickle.dumps(model)).transform(images), expected.numpy())
    assert len(model.get_feature_names_out()) == 21
    with pytest.raises(ValueError, match="discard"):
        model.inverse_transform(expected)


@pytest.mark.parametrize("options", [{"reference": "sliced", "quantiles": 90}, {"size": 200}])
def test_the_transformer_gives_signed_signals_back(options):
    x, model = waves(6)[0].numpy(), LOTTransformer(image_shape=(40,), signed=True, **options)
    back = model.inverse_transform(model.fit_transform(x))
    assert np.linalg.norm(back - x) < 0.15 * np.linalg.norm(x)


def test_the_transformer_fits_a_rotation():
    clouds, labels = hands(24)
    pipeline = make_pipeline(LOTTransformer(size=12, align=["scale", "rotation"]), LinearSVC())
    assert pipeline.fit(clouds[:8], labels[:8]).score(clouds, labels) == 1


def test_a_signed_model_keeps_the_signs_of_a_folders_pictures(run, tmp_path):
    across = np.linspace(-3, 3, 24)
    for sign in (1, -1):
        (folder := tmp_path / "scans" / str(sign)).mkdir(parents=True)
        for k in range(10):
            blob = np.exp(-((across - k / 20) ** 2) - across[:, None] ** 2)
            np.save(folder / f"{k}.npy", (sign * blob).astype("f4"))
    options = (
        "fit --data.dataset ImageFolder --data.root scans --model.signed true --model.head lda"
    )
    printed = run(*options.split(), "--cv", "2")
    assert "LOT:        100.00%" in printed
    assert "taken off" not in printed
    with pytest.raises(SystemExit):
        run(*options.split(), "--data.remove_background", "true")
    with pytest.raises(ValueError, match="remove_background"):
        LOTTransformer(signed=True, remove_background=True).fit(np.ones((2, 4, 4)))


def test_a_rotation_leaves_the_columns_of_tables_unscaled(run, tmp_path):
    clouds, labels = hands(12)
    tables = [
        pd.DataFrame(x.numpy() + np.array([30 * k, 0]), columns=["x", "y"])
        for k, x in enumerate(clouds)
    ]
    assert LOTTransformer(size=9, align="rotation").fit(tables).scale_.scale is None
    for k, table in enumerate(tables):
        (folder := tmp_path / "shapes" / str(labels[k])).mkdir(parents=True, exist_ok=True)
        table.to_csv(folder / f"{k}.csv", index=False)
    options = "fit --data.dataset Tables --data.root shapes --model.size 9 --baseline false"
    path = checkpoint(run(*options.split(), "--model.align", "rotation"))
    assert LOTClassifier.load_from_checkpoint(path).column_scale.scale is None
    with pytest.raises(SystemExit):
        run(*options.split(), "--model.edges", "true")
