"""What version 0.1.0 stored opens, and gives what it gave then. ``make.py`` wrote the files."""

import pickle
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
import torch
from lightning.pytorch import Trainer

from tests.commands import accuracy
from tests.released.make import numbered_folders
from torch_lot import LDA, PGA, LOTEmbedding, Measures, Standardize, TangentPCA, references
from torch_lot.lightning import ImageDataModule, LOTClassifier, read_predictions

FOLDER = Path(__file__).with_name("format1")
OUTPUTS = torch.load(FOLDER / "outputs.pt", weights_only=True)
QUIET = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False}

# Another processor rounds otherwise, and may stop an iteration sooner.
assert_same = partial(torch.testing.assert_close, atol=1e-3, rtol=1e-3)

BLANKS = {
    "layer": lambda: LOTEmbedding(references.gaussian(60, 1)),
    "blurred": lambda: LOTEmbedding(torch.rand(2, 5, 2), blur=0.3, learnable=True, log_mass=True),
    "exact": lambda: LOTEmbedding(torch.rand(9, 2), blur=0, channels=2),
    "pga": lambda: PGA(2, 8),
    "tangent_pca": lambda: TangentPCA(2, 8),
    "lda": lambda: LDA(4, 3),
    "standardize": lambda: Standardize(4),
}


def unpickled(name):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


@pytest.mark.parametrize("name", BLANKS)
def test_a_state_dict_loads(name):
    module, (x, expected) = BLANKS[name](), OUTPUTS[name]
    module.load_state_dict(torch.load(FOLDER / f"{name}.pt", weights_only=True))
    assert_same(module(x), expected)


@pytest.mark.parametrize("name", BLANKS)
def test_a_pickled_module_works_and_can_be_stored_again(name):
    module, blank, (x, expected) = unpickled(name), BLANKS[name](), OUTPUTS[name]
    blank.load_state_dict(module.state_dict())
    for each in (module, blank, pickle.loads(pickle.dumps(module))):
        assert_same(each(x), expected)
    assert repr(module.double())


@pytest.mark.parametrize("name", ["masked", "ragged", "images"])
def test_pickled_measures_are_whole(name):
    measures = unpickled("measures")[name]
    assert isinstance(measures, Measures)
    for view, expected in OUTPUTS[name].items():
        torch.testing.assert_close(getattr(measures, view), expected)


@pytest.mark.parametrize("blur", [0, 0.2])
def test_a_pickled_transport_has_its_plan_and_cost(blur):
    transport = unpickled("transports")[blur]
    assert transport.converged.all()
    assert_same({"plan": transport.plan, "cost": transport.cost}, OUTPUTS[blur])


def test_a_pickled_transformer_transforms_and_can_be_fitted_again():
    transformer, lines = unpickled("transformer"), list(OUTPUTS["lines"].numpy())
    assert_same(torch.from_numpy(transformer.transform(lines)), OUTPUTS["transformer"])
    assert_same(torch.from_numpy(transformer.fit_transform(lines)), OUTPUTS["transformer"])


def test_a_checkpoint_a_pickled_classifier_and_its_predictions_agree():
    restored = LOTClassifier.load_from_checkpoint(FOLDER / "clouds.ckpt", weights_only=True)
    for model in (restored, unpickled("classifier")):
        assert_same(model(OUTPUTS["lines"]), OUTPUTS["scores"], atol=0.02)
    torch.testing.assert_close(read_predictions(FOLDER / "predictions"), OUTPUTS["scores"])


def test_a_checkpoint_scores_as_it_did_and_resumes():
    model, data = LOTClassifier(2, size=9, blur=0.2), ImageDataModule("digits", classes=["0", "1"])
    options = {"ckpt_path": FOLDER / "digits.ckpt", "weights_only": True}
    (scores,) = Trainer(**QUIET).test(model, data, verbose=False, **options)
    assert scores == pytest.approx(OUTPUTS["digits"], rel=0.01)
    trainer = Trainer(max_epochs=4, **QUIET)
    trainer.fit(model, data, **options)
    assert trainer.test(model, data, verbose=False)[0]["test_accuracy"] > 0.95


@pytest.mark.parametrize("moved", [False, True])
def test_a_folders_checkpoint_keeps_its_split_and_scores_and_gets_its_names_right(run, moved):
    root = Path("moved" if moved else "numbers")
    numbered_folders(root)
    options = ["--ckpt_path", FOLDER / "folder.ckpt", f"--data.root={root}"]
    run("predict", *options, "--output.what=scores", "--data.predict_split=test")
    then = torch.load(FOLDER / "folder_scores.pt", weights_only=True)
    table = pd.read_csv("predictions/predictions.csv", dtype=str)
    assert ["numbers/" + name for name in table["sample"]] == then["samples"]
    # A CPU with other vector widths stops at another answer within the solver's tolerance.
    assert_same(read_predictions("predictions"), then["scores"], atol=0.1, rtol=2e-3)
    assert (table["prediction"] == table["sample"].str.split("/").str[0]).mean() > 0.85
    assert f"{len(table)} test" in run("fit", *options, "--baseline=false")


def test_a_runs_config_still_trains(run):
    numbered_folders(Path("numbers"))
    assert accuracy(run("fit", "--config", FOLDER / "folder.yaml")) > 85
