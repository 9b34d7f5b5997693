import errno
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from tests.commands import accuracy, checkpoint
from tests.oracles import run_python
from torch_lot.lightning import read_predictions

CONFIGS = Path(__file__).parents[2] / "configs"
QUIET = "--trainer.enable_progress_bar=false"


def test_fit_needs_no_arguments_and_lot_beats_pixels(run):
    printed = run("fit")
    assert accuracy(printed) > 88
    assert accuracy(printed, "raw pixels") < 30
    assert printed.index("Checkpoint") < printed.index("LOT") < printed.index("raw pixels")
    assert Path(checkpoint(printed)).is_file()
    assert len(printed.splitlines()) == 4  # this is no terminal, so there are no progress bars


SMALL = {
    "mnist": ([], 90),
    "mnist_geomloss": (
        ["--data.per_class=30", "--data.test_per_class=20", "--data.val_share=0.02"],
        75,
    ),
    "mnist_1v2": ([], 96),
    "mnist_unbalanced": ([], 90),
    "mnist_few_shot": (["--data.val_share=0.02"], 91),
    "mnist_best": (
        [
            "--data.per_class=50",
            "--data.val_share=0.02",
            "--model.slices=32",
            "--data.batch_size=50",
        ],
        85,
    ),
}


@pytest.mark.parametrize("config", sorted(CONFIGS.glob("*.yaml")), ids=lambda path: path.stem)
def test_every_config_trains(run, config, mnist_root):
    options, least = SMALL[config.stem]
    assert (
        accuracy(
            run("fit", "--config", config, "--data.root", mnist_root, "--baseline=false", *options)
        )
        > least
    )


def test_a_checkpoint_alone_sets_the_model_and_the_data(run, mnist_root):
    printed = run("fit", "--config", CONFIGS / "mnist_1v2.yaml", "--data.root", mnist_root)
    path = checkpoint(printed)
    tested = re.search(r"test_accuracy\W+([\d.]+)", run("test", "--ckpt_path", path))[1]
    assert 100 * float(tested) == pytest.approx(accuracy(printed), abs=0.01)
    assert "val_accuracy" in run("validate", "--ckpt_path", path)
    run("predict", "--ckpt_path", path, "--data.test_per_class=7")
    assert read_predictions("predictions").bincount().tolist() == pytest.approx([7, 7], abs=1)
    with pytest.raises(SystemExit, match="checkpoint's classes"):
        run("test", "--ckpt_path", path, "--data.classes=[3, 4]")


def test_an_untrained_model_is_not_scored(run, capsys):
    with pytest.raises(SystemExit):
        run("test")
    assert "needs --ckpt_path" in capsys.readouterr().err


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_fit_runs_on_a_cuda_device(run):
    assert accuracy(run("fit", "--trainer.accelerator=gpu", "--model.reference=barycenter")) > 85


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        ["--model.reference=barycenter", "--model.per_class=1", "--model.head=lda"],
        [],
        ["--model.reference=kmeans", "--model.learnable=true"],
    ],
    ids=["fitted-lda", "fixed", "learnable"],
)
def test_two_processes_agree_with_one(run, model, tmp_path):
    """Full batches, so that both take the same steps. The test split has an odd size."""
    data = [
        "--data.dataset=digits",
        "--data.classes=[3, 5, 8]",
        "--data.per_class=40",
        "--data.test_per_class=33",
    ]
    fit = ["fit", *data, *model, "--model.size=9", "--model.lr=0.02", "--trainer.max_epochs=5"]
    ddp = ["--trainer.devices=2", "--trainer.strategy=ddp", QUIET]
    options = {
        "cwd": tmp_path,
        "env": os.environ | {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"},
    }
    two, one = run_python("-m", "torch_lot", *fit, *ddp, **options), run(*fit)
    assert accuracy(two) == accuracy(one)
    states = [torch.load(checkpoint(each), weights_only=True)["state_dict"] for each in (one, two)]
    torch.testing.assert_close(*states, atol=0.02, rtol=0.01)
    predict = [
        "predict",
        "--ckpt_path",
        checkpoint(two),
        "--output.what=embeddings",
        "--data.batch_size=16",
    ]
    run_python("-m", "torch_lot", *predict, *ddp, "--output.directory=two", **options)
    run(*predict, "--output.directory=one")
    assert len(list((tmp_path / "two").glob("*.pt"))) == 2
    assert torch.equal(read_predictions("two"), read_predictions("one"))


@pytest.mark.parametrize(
    ("precision", "head"),
    [("16-true", "logistic"), ("16-true", "lda"), ("bf16-true", "hinge"), ("bf16-mixed", "lda")],
)
def test_half_precision_has_the_accuracy_of_float32(run, precision, head):
    fit = ["fit", "--data.dataset=digits", "--model.size=16", f"--model.head={head}"]
    full, half = (
        run(*fit, "--trainer.max_epochs=5", f"--trainer.precision={each}")
        for each in (32, precision)
    )
    for name in ("LOT", "raw pixels"):
        assert accuracy(half, name) == pytest.approx(accuracy(full, name), abs=1.5)
        assert accuracy(half, name) > 70


QUICK = ["fit", "--data.dataset=digits", "--model.size=9", "--model.head=lda", "--baseline=false"]


@pytest.mark.parametrize(
    "option",
    [
        "--model.blur=1",
        "--model.size=12",
        "--model.log_mass=true",
        "--model.reference=grid",
        "--model.shrinkage=0.5",
        "--data.test_share=0.5",
    ],
)
def test_a_changed_model_or_split_is_refused(run, option):
    path, name = checkpoint(run(*QUICK)), re.search(r"\.(\w+)", option)[1]
    with pytest.raises(SystemExit, match=f"checkpoint.* with .*{name}"):
        run("test", "--ckpt_path", path, option)


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--data.weight_column=w", "weight_column does not apply to images"),
        ("--model.alpha=3", "alpha does not apply to classification"),
        ("--data.labels=labels.csv", 'labels are for "ImageFolder"'),
        ("--data.redraw=true", "redraw needs"),
        ("--cv=1", "at least 2 folds"),
        ("--ckpt_path=" + __file__, "no checkpoint"),
    ],
)
def test_an_option_that_cannot_be_obeyed_is_refused(run, option, cause):
    with pytest.raises(SystemExit, match=cause):
        run(*QUICK, option)


def test_a_runs_own_config_repeats_it_with_its_encoder(run):
    sizes = {"in_channels": 1, "out_channels": 4, "kernel_size": 5}
    encoder = [
        "--model.encoder=torch.nn.Conv2d",
        *(f"--model.encoder.{k}={v}" for k, v in sizes.items()),
    ]
    printed = run(*QUICK[:3], *encoder, "--baseline=false", "--trainer.max_epochs=3")
    config, path = "lightning_logs/version_0/config.yaml", checkpoint(printed)
    assert accuracy(run("fit", "--config", config)) == accuracy(printed) > 40
    tested = run("test", "--config", config, "--ckpt_path", path)
    assert 100 * float(re.search(r"accuracy\W+([\d.]+)", tested)[1]) == pytest.approx(
        accuracy(printed), abs=0.01
    )
    with pytest.raises(SystemExit, match="give the same encoder again"):
        run("test", "--ckpt_path", path)


def test_a_version_that_another_command_has_just_taken_is_left_to_it(run, monkeypatch):
    mkdir = Path.mkdir

    def raced(path, *args, **options):
        if path.name == "version_0":
            os.makedirs(path, exist_ok=True)
        mkdir(path, *args, **options)

    monkeypatch.setattr(Path, "mkdir", raced)
    assert "version_1" in checkpoint(run(*QUICK))
    assert not os.listdir("lightning_logs/version_0")


@pytest.mark.slow
def test_two_commands_at_once_both_run(tmp_path):
    with ThreadPoolExecutor() as pool:
        runs = pool.map(lambda _: run_python("-m", "torch_lot", *QUICK, cwd=tmp_path), range(2))
        assert len({Path(checkpoint(printed)).parent for printed in runs}) == 2


def test_a_disk_that_takes_nothing_is_named_in_one_line(run, monkeypatch, tmp_path):
    def full(*args, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    Path("file").touch()
    with pytest.raises(SystemExit, match=r"^torch-lot: error: .*file/lightning_logs.*$"):
        run(*QUICK, "--trainer.default_root_dir=file")
    monkeypatch.setattr(torch, "save", full)
    with pytest.raises(SystemExit, match=f"^torch-lot: error: .*No space left.*{tmp_path}$"):
        run(*QUICK)
