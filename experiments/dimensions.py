"""How far the default map is from the exact one, as the dimension grows."""

from collections.abc import Sequence

import torch

from experiments.benchmarks.measure import errors
from experiments.common import arguments, table
from torch_lot import LOTEmbedding, Measures, references


def error(dim: int, count: int, blur: float | None) -> float:
    """The mean over 32 clouds of Gaussian noise, against a Gaussian of 64 points."""
    data, reference = Measures(torch.randn(32, count, dim)), references.gaussian(64, dim)
    maps, exact = (LOTEmbedding(reference, blur=x).transport(data).maps[:, 0] for x in (blur, 0))
    return errors(maps, exact, data).mean().item()


def main(argv: Sequence[str] | None = None) -> list[list[float]]:
    """Return a row of errors for each dimension."""
    given = arguments(__doc__, argv, dims=[1, 2, 3, 8, 32, 384])
    columns = {"1,024 points": (1024, None), "128 points": (128, None)}
    finer = {"128 points, blur=0.03": (128, 0.03)}
    rows = [[error(dim, *each) for each in (columns | finer).values()] for dim in given.dims]
    cells = ([dim, *(f"{x:.1%}" for x in row)] for dim, row in zip(given.dims, rows, strict=True))
    table(["Dimensions", *columns, *finer], cells)
    return rows


if __name__ == "__main__":
    main()
