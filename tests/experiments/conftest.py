from importlib import import_module

import numpy as np
import pytest


@pytest.fixture
def run(mnist_root, tmp_path):
    """Run an experiment on the small MNIST, and on made-up clouds in the teeth's format."""
    (tmp_path / "MNIST").symlink_to(mnist_root / "MNIST")
    labels, random = np.arange(12) % 2, np.random.default_rng(0)
    points = np.concatenate([random.normal(size=(300, 3)) * [1, 1 + 2 * k, 1] for k in labels])
    np.savez(
        tmp_path / "teeth.npz",
        points=points.astype("f4"),
        offsets=np.arange(13) * 300,
        labels=labels,
    )

    def experiment(name, options=""):
        arguments = ["--root", str(tmp_path), "--out", str(tmp_path), *options.split()]
        return import_module(f"experiments.{name}").main(arguments)

    return experiment
