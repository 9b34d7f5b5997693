"""Seguy and Cuturi's supplement, Figures 1-4: three components of each digit, by two methods."""

import time
from collections.abc import Sequence

import matplotlib.pyplot as plt
import torch
from torch import Tensor

from experiments.common import arguments, draw_per_class, mnist, save, show, table
from torch_lot import PGA, TangentPCA

TIMES = torch.linspace(0, 1, 5)


def main(argv: Sequence[str] | None = None) -> Tensor:
    """Return residuals (digit, 7): PGA's three, tangent PCA's three, and its first projected."""
    given = arguments(__doc__, argv, digits=list(range(10)), images=1000, size=100)
    images, labels = mnist(given.root)
    chosen, frames, residuals, seconds = draw_per_class(labels, given.images), ([], []), [], 0.0
    for digit in given.digits:
        data, start = images[chosen][labels[chosen] == digit], time.perf_counter()
        pga = PGA(3, given.size, progress=False, seed=given.seed).fit(data)
        seconds += time.perf_counter() - start
        pca = TangentPCA(3, reference=pga.reference).fit(data)
        with torch.no_grad():
            for drawn, model in zip(frames, (pga, pca), strict=True):
                drawn += [model.geodesic(k, TIMES).to_images((56, 56)) for k in range(3)]
            ends = pca.geodesic(0, [0, 1]).points - pga.reference.points
            pga.v1[0], pga.v2[0] = -ends[0], ends[1]
        residuals.append(
            torch.cat([pga.residuals, pca.residual(data), pga.constrain_().residual(data)[:1]])
        )
    for drawn, name, title in zip(
        frames, ("pga_digits", "tangent_pca_digits"), ("PGA", "Wang et al."), strict=True
    ):
        figure, ax = plt.subplots(
            figsize=(10, 0.67 * len(given.digits) + 0.4), layout="constrained"
        )
        show(
            ax,
            torch.cat(drawn),
            15,
            f"{title}: components 1, 2 and 3, each at t = 0, 1/4, 1/2, 3/4 and 1",
        )
        for edge in (5, 10):
            ax.axvline(56 * edge, color="0.7", linewidth=1)
        save(figure, given.out, name)
    header = [f"{name} {k}" for name in ("PGA", "Tangent PCA") for k in (1, 2, 3)]
    cells = (
        [digit, *(f"{1000 * r:.2f}" for r in row)]
        for digit, row in zip(given.digits, residuals, strict=True)
    )
    table(["Residual x 1,000", *header, "Tangent PCA 1, projected"], cells)
    print(f"Fitting PGA, with its barycenters, took {seconds:.0f} s.")
    return torch.stack(residuals)


if __name__ == "__main__":
    main()
