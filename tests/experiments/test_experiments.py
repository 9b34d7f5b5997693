"""Each experiment at a small size."""

import re

import numpy as np
import pytest
import torch

from experiments import brains, ventricles
from experiments.benchmarks import grids
from tests.phantoms import phantom


def test_uniforms(run, tmp_path):
    lot, triangle = run("uniforms")
    assert lot < 0.0049 < 0.5 < triangle
    assert (tmp_path / "uniforms.png").exists()


def test_rotated_one(run):
    errors, epsilon = run("rotated_one")
    assert errors[0] < 1e-6
    assert (errors[1:] < epsilon[1:]).all()
    assert errors[-1] > errors[1]


def test_shifted_digits(run):
    within, between = run("shifted_digits", "--pairs 5")
    assert within < 1e-9 < between < 0.1


def test_ones_and_twos(run):
    shrunk, plain, pixels = run("ones_and_twos", "--counts 40 80 --runs 5").mean(2)
    assert (shrunk < 0.03).all()
    assert plain[1] > 2 * shrunk[1]
    assert (pixels > shrunk).all()


def test_few_shot(run):
    edges, sliced, lot, pixels, *_ = run("few_shot", "--counts 30 --draws 1 --steps 5")[1, :, 0]
    assert edges > sliced > lot > 80 > 50 > pixels


def test_signals(run, tmp_path):
    """A dip and then a bump, or the other way round, anywhere."""
    labels, places = np.arange(40) % 2, np.random.default_rng(0).uniform(-8, 8, (40, 1))
    times = np.linspace(-12, 12, 90) + places
    x, parts = (
        times * np.exp(-(times**2)) * (1 - 2 * labels[:, None]),
        {"train": slice(8), "test": slice(8, 40)},
    )
    named = {
        f"Made_{k}_{part}": v[rows]
        for k, v in (("x", x), ("y", labels))
        for part, rows in parts.items()
    }
    np.savez(tmp_path / "ucr.npz", **named)
    subspace, *_, neighbour = run("signals", "--data Made")[0]
    assert subspace == 100 > 80 > neighbour


@pytest.mark.slow
def test_rotated_teeth(run):
    given, _, aligned = run("rotated_teeth", "--folds 2")
    assert given == aligned == 100


@pytest.mark.slow
def test_the_sliced_benchmark(run, capsys):
    run("benchmarks.sliced", "--side 40 --sets 1 --budget 0.01")
    assert capsys.readouterr().out.count(" dB") >= 6


def test_pooling_of_bags_and_graphs(run, tmp_path, capsys):
    """One class's bags are wider; its graphs are stars, where the other's are paths."""
    labels, offsets, leaves = np.arange(40) % 2, np.arange(41) * 8, np.arange(1, 8)
    points = np.random.default_rng(0).normal(size=(320, 3)) * (1 + 4 * labels.repeat(8))[:, None]
    np.savez(tmp_path / "mil_made.npz", points=points, offsets=offsets, labels=labels)
    edges = [
        np.stack([(leaves - 1) * (1 - k), leaves], 1) + 8 * row for row, k in enumerate(labels)
    ]
    graphs = {
        "node_tags": np.zeros(320),
        "edges": np.concatenate(edges),
        "test_fold": np.arange(40) // 4,
    }
    np.savez(tmp_path / "tu_made.npz", offsets=offsets, labels=labels, **graphs)
    assert run("pooling.__main__", "--data mil_made tu_made --effort 0.15")[:, :4].min() > 70
    assert "Mean rank" in capsys.readouterr().out


def test_pooling_of_digits(run):
    assert run("pooling.__main__", "--data MNIST --effort 0.1 --split validation")[0, 0] > 30


def test_pga_digits(run):
    (residuals,) = run("pga_digits", "--digits 3 --images 40 --size 30")
    assert 0 < residuals[0] <= residuals[6]


def test_pga_teeth(run):
    first = run("pga_teeth", "--size 20")[:, 0]
    assert (first[::2] * first[1::2] < 0).all()


def test_pga_palettes(run):
    residuals = run("pga_palettes", "--crops 8 --size 12")
    assert residuals[0] < residuals[1:].min()


def test_overview(run, tmp_path):
    run("overview", "--images 300")
    assert {path.name for path in tmp_path.glob("*.png")} == {"overview.png", "linear_head.png"}


def test_blur(run):
    exact, fine, coarse = run("blur", "--images 200 --blurs 0 0.05 0.3")
    assert exact == 0 < fine < coarse


def test_dimensions(run):
    plane, many = run("dimensions", "--dims 2 32")
    assert plane[1] < 0.08 < 0.15 < many[1]
    assert many[2] < many[1]


def test_cytometry(run, tmp_path):
    assert run("cytometry", "--clouds teeth --folds 2") == 1
    assert (tmp_path / "columns.png").is_file()


@pytest.mark.slow
def test_ventricles(tmp_path):
    options = f"--out {tmp_path} --images 24 --warp 0.008".split()
    correlation, share = ventricles.main(options, phantom(64)[None, None])["Discriminant"]
    assert min(correlation, share) > 0.6


def test_morphometry(run, tmp_path):
    images = torch.stack([phantom(40, 1 + k % 2 / 2 + k / 50) for k in range(12)]).numpy()
    labels = np.arange(12) % 2
    np.savez(tmp_path / "nuclei.npz", images=images, labels=labels)
    np.savez(tmp_path / "cells.npz", x_train=images, y_train=labels)
    assert min(run("morphometry", "--folds 2")) > 0.9
    assert len(list(tmp_path.glob("*.png"))) == 3


@pytest.mark.slow
def test_the_grid_benchmark_prints_its_tables(monkeypatch, capsys):
    monkeypatch.setattr(brains, "volume", lambda side: phantom(side, dim=3))
    options = "--sides 64 --volumes 20 --peer-side 64 --scalings 0.5 --steps 20"
    grids.main(options.split())
    printed = capsys.readouterr().out
    assert "GeomLoss" in printed
    assert not re.search(r"\bnan\b", printed)


BENCHMARKS = {
    "scale": ("--digits 2000 --shapes 12x50 60x5 --budget 0.1", "60 x 5"),
    "entropic": ("--images 64 --clouds teeth --shapes 1", "teeth, m = 256"),
    "exact": ("--images 30 --signals 20 --clouds teeth --sizes 16", "then cdist"),
    "geodesics": ("--images 12 --size 10 --steps 3", "PGA, first component"),
    "large": (
        "--points 3000 --side 27 --size 16 --peer-points 3000 --scalings 0.5 --steps 10",
        "multiscale",
    ),
    "attention": ("--shapes 1 --real 0 --budget 0.1", "Geometric mean"),
    "limits": ("--work 100000000", "Our iteration"),
    "everything": ("--rows 2 --tables entropic exact", "16 x digit"),
    "unbalanced": ("--rows 8 --reaches 0.3 --budget 0.1", "Speed-up"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", BENCHMARKS)
def test_a_benchmark_prints_its_table(run, name, capsys):
    options, expected = BENCHMARKS[name]
    run(f"benchmarks.{name}", options)
    printed = capsys.readouterr().out
    assert expected in printed
    assert not re.search(r"\bnan\b", printed)


@pytest.mark.slow
def test_the_benchmarks_of_distances(run, capsys):
    assert run("benchmarks.neighbors", "--rows 8 --queries 5 --budget 0.01") > 0.95
    run("benchmarks.divergence", "--rows 8 --points 30 --side 32 --scalings 0.5")
    assert len(re.findall(r"torch_lot \| [^|]+\| 0\.\d\d%", capsys.readouterr().out)) == 3


@pytest.mark.slow
def test_autoencoder(run):
    """A blank page is about 6 pixels from a digit."""
    assert max(distance for distance, _ in run("autoencoder", "--steps 30").values()) < 3.5


def test_growth(run):
    (balanced, grown), (_, moved) = run("growth", "--clouds teeth --reaches 0.3 --size 20")
    assert grown[0] > 1.4 > 1.2 > moved[0]
    assert balanced[2] > 2 * grown[2]
    assert moved[1] > 2 * grown[1]
