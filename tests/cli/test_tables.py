import json
import os
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from tests.commands import accuracy, checkpoint, predicted
from tests.oracles import run_python
from tests.studies import long_table, save_study, study
from torch_lot import TangentPCA
from torch_lot.lightning import LOTClassifier

TABLES = ["--data.dataset=Tables", "--model.size=12"]
FIT = ["fit", *TABLES, "--data.root=study", "--data.labels=labels.csv", "--baseline=false"]
GROUPS = [*FIT, "--data.label_column=group", "--model.head=lda"]


@pytest.fixture
def labels(run):
    """Those of four new samples. Thirty others are saved with theirs."""
    save_study(Path("study"), 30).to_csv("labels.csv", index=False)
    return save_study(Path("new"), 4, seed=1)


def r2(printed, name="LOT"):
    return float(re.search(rf"R2, {name}: +([-\d.]+)", printed)[1])


def test_new_tables_are_matched_by_name_and_scaled_as_the_training_data_was(run, labels):
    printed = run(*GROUPS)
    table = predicted(run, checkpoint(printed), "--data.root=new")
    assert table["sample"].tolist() == [f"{name}.csv" for name in labels["file"]]
    assert table["prediction"].tolist() == labels["group"].tolist()
    assert Path("lightning_logs/version_0/columns.png").is_file()
    for path in Path("new").iterdir():
        pd.read_csv(path).iloc[:, ::-1].rename(columns=str.lower).to_csv(path, sep=";", decimal=",")
    assert predicted(run, checkpoint(printed), "--data.root=new").equals(table)
    assert accuracy(printed) == 100 > accuracy(run(*GROUPS, "--model.scale_columns=false"))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda table: table.assign(id=7), "002.csv has a column 'id'"),
        (lambda table: table.drop(columns="CD3"), "002.csv has no column 'CD3'"),
    ],
)
def test_an_unknown_or_missing_column_is_an_error_and_leaves_no_output(run, labels, change, cause):
    command = ["predict", "--ckpt_path", checkpoint(run(*GROUPS)), "--data.root=new"]
    change(pd.read_csv("new/002.csv")).to_csv("new/002.csv", index=False)
    with pytest.raises(SystemExit, match=cause):
        run(*command)
    Path("new/002.csv").unlink()
    assert "3 samples" in run(*command)


@pytest.mark.parametrize("head", [[], ["--model.head=linear", "--trainer.precision=16-true"]])
def test_numbers_are_regressed_in_their_own_units(run, labels, head):
    table = pd.read_csv("labels.csv", dtype={"file": str})
    table.assign(age=table["age"] + 1e9)[["file", "age"]].to_csv("labels.csv", index=False)
    printed = run(*FIT, *head, "--baseline=true")
    assert min(r2(printed), r2(printed, "means and deviations")) > 0.8
    found = predicted(run, checkpoint(printed), "--data.root=new")
    assert list(found) == ["sample", "prediction"]
    assert (found["prediction"].astype(float) - 1e9 - labels["age"]).abs().max() < 15


def test_a_long_table_is_the_same_as_its_files(run, labels):
    long_table(*study(30)).to_csv("long.csv", index=False)
    long = ["--data.root=long.csv", "--data.sample_column=who", "--data.labels=null"]
    paths = [checkpoint(run(*GROUPS, *options)) for options in ([], long)]
    files, rows = (predicted(run, path, "--data.root=new") for path in paths)
    assert files.equals(rows)
    long_table(*study(4, seed=1)).drop(columns="group").to_csv("new.csv", index=False)
    found = predicted(run, paths[1], "--data.root=new.csv")
    assert found["sample"].tolist() == ["'" + name for name in labels["file"]]
    assert found.iloc[:, 1:].equals(files.iloc[:, 1:])


def test_cross_validation_fits_nothing_to_the_fold_that_it_scores(run, labels, monkeypatch):
    """A sample is known by its number of points."""
    seen, embed = [], LOTClassifier._encoded

    def noting(model, x):
        seen.append((model, model.trainer.testing, x.mass.tolist()))
        return embed(model, x)

    monkeypatch.setattr(LOTClassifier, "_encoded", noting)
    printed = run(*GROUPS, "--cv=5")
    assert "30 train, 0 val, 0 test" in printed
    assert re.search(r"Cross-validated accuracy, LOT: +100.00%", printed)
    tested, scales = [], set()
    for model in {model for model, testing, _ in seen if testing}:
        fitted, held = (
            {
                size
                for each, testing, sizes in seen
                if each is model and testing == stage
                for size in sizes
            }
            for stage in (False, True)
        )
        assert (len(fitted), len(held), fitted & held) == (24, 6, set())
        tested += held
        scales.add(model.column_scale.scale[0].item())
    assert sorted(tested) == list(range(100, 130))
    assert len(scales) == 5


def test_cross_validation_finds_nothing_in_random_labels(run, labels):
    table = pd.read_csv("labels.csv", dtype={"file": str})
    table.assign(age=np.random.default_rng(0).normal(size=30)).to_csv("labels.csv", index=False)
    assert r2(run(*FIT, "--data.label_column=age", "--cv=5")) < 0.1


def test_tangent_pca_of_tables_can_be_applied_from_its_files(run, labels):
    run("pga", *TABLES, "--data.root=study", "--model.method=tangent_pca")
    scale, model = json.loads(Path("pga/columns.json").read_text()), TangentPCA()
    model.load_state_dict(torch.load("pga/model.pt", weights_only=True))
    points = (pd.read_csv("study/003.csv")[scale["columns"]] - scale["centre"]) / scale["scale"]
    scores = pd.read_csv("pga/scores.csv", index_col="sample").filter(like="component")
    expected = model(torch.tensor(points.to_numpy())[None])[0].tolist()
    assert scores.loc["003.csv"].tolist() == pytest.approx(expected, abs=1e-3)
    assert abs(np.corrcoef(scores["component_1"], pd.read_csv("labels.csv")["age"])[0, 1]) > 0.9
    with pytest.raises(SystemExit, match="penalty does not apply to tangent_pca"):
        run("pga", "--model.method=tangent_pca", "--model.penalty=1", "--output.directory=other")


@pytest.mark.slow
def test_two_processes_regress_as_one_does(run, labels, tmp_path):
    """Their shares are uneven, in training and in each fold."""
    fit = [*FIT, "--data.label_column=age", "--data.test_share=0.17", "--cv=2"]
    ddp = ["--trainer.devices=2", "--trainer.strategy=ddp"]
    env = os.environ | {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    two, one = run_python("-m", "torch_lot", *fit, *ddp, cwd=tmp_path, env=env), run(*fit)
    assert re.findall(".*R2.*", two) == one.splitlines()[-2:]
    predict = ["predict", "--ckpt_path", checkpoint(two), "--data.root=study"]
    run_python("-m", "torch_lot", *predict, *ddp, cwd=tmp_path, env=env)
    alone = predicted(run, checkpoint(one), "--data.root=study").astype({"prediction": float})
    pd.testing.assert_frame_equal(pd.read_csv("predictions/predictions.csv"), alone, atol=0.01)


def test_another_cohort_is_not_scored_by_the_first_ones_labels(run, labels):
    path = checkpoint(run(*GROUPS))
    save_study(Path("second"), 30, seed=2).to_csv("second.csv", index=False)
    with pytest.raises(SystemExit, match="None has a label"):
        run("test", "--ckpt_path", path, "--data.root=second")
    assert "30 test" in run(
        "test", "--ckpt_path", path, "--data.root=second", "--data.labels=second.csv"
    )
