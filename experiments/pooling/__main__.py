"""Train networks end to end with LOT, sliced, mean, max and attention pooling, on ten data sets."""

from collections.abc import Sequence

import torch
from scipy.stats import rankdata
from torch import Tensor

from experiments.common import arguments, table, train
from experiments.pooling import tasks
from experiments.pooling.features import FORTUNES
from experiments.pooling.models import POOLINGS, Classifier

# WEGL (Kolouri et al., 2021) on the graphs, and MI-Net (Wang et al., 2018) on the bags.
PUBLISHED = {
    "MNIST": "",
    "tu_mutag": 88.3,
    "tu_ptc": 67.5,
    "tu_proteins": 76.5,
    "tu_nci1": 76.8,
    "tu_imdbbinary": 75.4,
    "mil_musk1": 88.7,
    "mil_musk2": 85.9,
    "mil_elephant": 86.2,
    "fortunes": "",
}
RANKED = {"same features": [0, 1, 2, 3, 6], "same encoder": [0, 3, 4, 5, 6]}  # in POOLINGS


def split(task: tasks.Task, run: int, validating: bool) -> tuple[Tensor, Tensor]:
    """The samples to train on and to score. Validation takes a fifth of the training samples."""
    tested = task.folds == run % (int(task.folds.max()) + 1)
    training, scored = (~tested).nonzero()[:, 0], tested.nonzero()[:, 0]
    if validating:
        shuffled, count = training[torch.randperm(len(training))], min(len(training) // 5, 5000)
        return shuffled[count:], shuffled[:count]
    return training, scored


def accuracy(task: tasks.Task, pooling: str, run: int, seed: int, validating: bool) -> float:
    """In percent, after the last step. A run's poolings share its split and its first encoder."""
    torch.manual_seed(seed + run)
    training, scored = split(task, run, validating)
    model = Classifier(task.encoder(training), task.width, pooling, int(task.labels.max()) + 1)
    torch.manual_seed(seed + run)
    train(model, training, task.labels[training], task.steps, batch_size=32, lr=0.005)
    with torch.no_grad():
        found = torch.cat([model(rows).argmax(1) for rows in scored.split(128)])
    return 100 * (found == task.labels[scored]).float().mean().item()


def cells(scores: Tensor) -> list[str]:
    """From ``(poolings, runs)``: each mean, then the first's lead over the second."""
    leads = scores[0] - scores[1]
    lead = f"{leads.mean():+.1f} ± {leads.std() / len(leads) ** 0.5:.1f}"
    return [*(f"{each:.1f}" for each in scores.mean(1)), lead]


def main(argv: Sequence[str] | None = None) -> Tensor:
    """Print the table, and return mean accuracies as (data set, pooling)."""
    given = arguments(__doc__, argv, data=list(PUBLISHED), effort=1.0, texts=FORTUNES, split="test")
    validating = {"test": False, "validation": True}[given.split]
    means = torch.zeros(len(given.data), len(POOLINGS))

    def row(number: int, name: str) -> list[object]:
        task = tasks.load(name, given.root, given.texts)
        task = task._replace(steps=round(task.steps * given.effort))
        runs = range(max(round(task.runs * given.effort), 2))
        scores = torch.tensor(
            [
                [accuracy(task, each, run, given.seed, validating) for run in runs]
                for each in POOLINGS
            ]
        )
        means[number] = scores.mean(1)
        return [name, len(runs), *cells(scores), PUBLISHED.get(name, "")]

    header = ["Accuracy, %", "Runs", *POOLINGS, "LOTPool less wide mean", "Published"]
    table(header, (row(*each) for each in enumerate(given.data)))
    for name, columns in RANKED.items():
        rounded = means[:, columns].round(decimals=1)
        ranks = dict(zip(columns, rankdata(-rounded, axis=1).mean(0), strict=True))
        shown = [f"{ranks[k]:.2f}" if k in ranks else "" for k in range(len(POOLINGS))]
        print("| " + " | ".join([f"Mean rank, {name}", "", *shown, "", ""]) + " |")
    return means


if __name__ == "__main__":
    main()
