"""Transport-based morphometry of liver nuclei and of cells: modes, discriminants and accuracy."""

from collections.abc import Sequence

import numpy as np
import torch
from sklearn.model_selection import StratifiedKFold
from torch import Tensor

from experiments.common import arguments, save, table
from torch_lot import LDA, LOTEmbedding, TangentPCA, plot, references

SETS = {"nuclei": ("images", "labels"), "cells": ("x_train", "y_train")}


def accuracies(images: Tensor, labels: Tensor, folds: int) -> list[float]:
    """LDA's, cross-validated: on maps from each fold's own template, and on the pixels."""
    right = torch.zeros(2)
    for train, test in StratifiedKFold(folds, shuffle=True, random_state=0).split(labels, labels):
        maps = LOTEmbedding(references.template(images[train]))(images)
        for place, features in enumerate((maps, images.flatten(1))):
            head = LDA(features.shape[1], 2).fit(features[train], labels[train])
            right[place] += (head(features[test]).argmax(1) == labels[test]).sum()
    return (right / len(labels)).tolist()


def main(argv: Sequence[str] | None = None) -> list[float]:
    """Draw both discriminants and the nuclei's modes, and print the accuracies."""
    options, rows = arguments(__doc__, argv, folds=5), []
    for name, keys in SETS.items():
        with np.load(options.root / f"{name}.npz") as file:
            pixels, labels = (torch.from_numpy(file[key]) for key in keys)
        images, grid = pixels[:, None].float(), pixels.shape[1:]
        layer = LOTEmbedding(template := references.template(images))
        names = [f"class {label}" for label in labels]
        save(plot.discriminant(layer, layer(images), names, grid), options.out, f"{name}_classes")
        if name == "nuclei":
            model = TangentPCA(2, reference=template).fit(images)
            save(plot.modes(model, grid), options.out, "nuclei_modes")
        rows.append([name, len(images), *accuracies(images, labels.long(), options.folds)])
    table(["Data", "Images", "LOT", "Pixels"], rows)
    return [row[2] for row in rows]


if __name__ == "__main__":
    main()
