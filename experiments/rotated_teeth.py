"""Classify shapes that each lie their own way, with and without taking the rotations out."""

from collections.abc import Sequence

import torch
from scipy.spatial.transform import Rotation
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline

from experiments.common import arguments, clouds, table
from torch_lot.sklearn import LOTTransformer


def main(argv: Sequence[str] | None = None) -> list[float]:
    """Print cross-validated accuracies. Each fold fits its references to its training shapes."""
    given = arguments(__doc__, argv, clouds="teeth", folds=5)
    shapes, labels = clouds(given.root, given.clouds)
    turns = torch.tensor(Rotation.random(len(shapes), given.seed).as_matrix()).float()
    rotated = [shape @ turn for shape, turn in zip(shapes, turns, strict=True)]
    folds, scores = StratifiedKFold(given.folds, shuffle=True, random_state=given.seed), {}
    for name, data, align in (
        ("As they are given", shapes, None),
        ("Rotated", rotated, None),
        ('Rotated, align="rotation"', rotated, "rotation"),
    ):
        head = LinearDiscriminantAnalysis("lsqr", "auto")
        model = make_pipeline(LOTTransformer("barycenter", 128, align=align), head)
        scores[name] = 100 * cross_val_score(model, data, labels.numpy(), cv=folds).mean()
    table(["Shapes", "Accuracy, %"], scores.items())
    return list(scores.values())


if __name__ == "__main__":
    main()
