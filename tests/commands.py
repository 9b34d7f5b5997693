"""Read what the command line printed and wrote."""

import re
import uuid

import pandas as pd


def accuracy(printed, name="LOT"):
    return float(re.search(rf"{name}: +([\d.]+)%", printed)[1])


def checkpoint(printed):
    return re.search(r"Checkpoint: (.*)", printed)[1]


def predicted(run, path, *options):
    """The cells of ``predictions.csv``, as text."""
    directory = f"output-{uuid.uuid4()}"
    run("predict", "--ckpt_path", path, "--output.directory", directory, *options)
    return pd.read_csv(f"{directory}/predictions.csv", dtype=str)
