"""The eigenvalues of a covariance, found in the smaller of the features' and samples' spaces."""

from collections.abc import Iterable, Iterator
from itertools import combinations_with_replacement

import torch
from torch import Tensor

from ...measures.numerics import or_one
from .rows import Rows

Placed = tuple[slice, Tensor, Tensor]
STRIP = 512  # columns of a symmetric product that are made at a time, to skip its upper half
KEPT = 2**23  # values; fewer are read once, and held


def _scatter(rows: Rows, blocks: Iterable[Placed]) -> Tensor:
    """The lower triangle of ``X^T X``."""
    product = rows.zeros(rows.width, rows.width)
    for _, x, _ in blocks:
        for start in range(0, rows.width, STRIP):
            strip = slice(start, start + STRIP)
            product[start:, strip].addmm_(x[:, start:].T, x[:, strip])
    return rows.total(product)


def _gram(rows: Rows, kept: list[Placed] | None) -> Tensor:
    """The lower triangle of ``X X^T``."""
    product = rows.zeros(rows.count, rows.count)
    if kept is not None:
        for (columns, others, _), (place, x, _) in combinations_with_replacement(kept, 2):
            product[place, columns] = x @ others.T
        return product
    for columns, others in rows.everyones():
        for place, x, _ in rows.placed(after=columns.start):
            product[place, columns] = x @ others.T
    return rows.total(product)


class Spectrum:
    """Of ``C = X^T X / n``, for centred rows ``X``.

    With more features than samples, ``X X^T / n`` has the same eigenvalues but for zeros, and is
    the smaller matrix.

    Attributes:
        values: ``(min(n, width),)``, rising. Any others are zero.
    """

    def __init__(self, rows: Rows) -> None:
        self.rows, self.wide = rows, rows.width > rows.count
        small = rows.count * rows.width <= KEPT and not rows.shared
        self._kept = list(rows.placed()) if small else None
        product = _gram(rows, self._kept) if self.wide else _scatter(rows, self.placed())
        values, self._vectors = torch.linalg.eigh(product.div_(rows.count), UPLO="L")
        self.values = values.where(values > 1e-13 * values[-1], 0)

    def placed(self) -> Iterable[Placed]:
        """The rows' blocks, which must not be changed."""
        return self.rows.placed() if self._kept is None else self._kept

    def solve(self, levels: Tensor, rest: Tensor, columns: Tensor) -> Tensor:
        """``f(C) @ columns``, where ``f`` gives ``levels`` at ``values``, and ``rest`` at zero.

        ``columns`` is ``(width, k)``, and ``levels`` is ``(len(values), k)`` or ``(..., 1)``.
        """
        rows, vectors = self.rows, self._vectors
        if not self.wide:
            return vectors @ (levels * (vectors.T @ columns))
        products = rows.zeros(rows.count, columns.shape[1])
        for place, x, _ in self.placed():
            products[place] = x @ columns
        values = self.values[:, None]
        gains = ((levels - rest) / or_one(rows.count * values)).where(values > 0, 0)
        shares = vectors @ (gains * (vectors.T @ rows.total(products)))
        result = rows.zeros(*columns.shape)
        for place, x, _ in self.placed():
            result.addmm_(x.T, shares[place])
        return rows.total(result).add_(rest * columns)

    def leading(self, least: float) -> tuple[Tensor, Tensor]:
        """The values ``(k,)`` above ``least``, and their eigenvectors ``(k, width)``."""
        rows, kept = self.rows, self.values > least
        values, vectors = self.values[kept], self._vectors[:, kept]
        if not self.wide:
            return values, vectors.T
        axes = rows.zeros(len(values), rows.width)
        for place, x, _ in self.placed():
            axes.addmm_(vectors[place].T, x)
        return values, rows.total(axes) / (rows.count * values[:, None]).sqrt()

    def coordinates(self) -> Iterator[tuple[Tensor, Tensor]]:
        """This process's rows along the eigenvectors, in blocks, with their labels."""
        rows = self.rows
        if not self.wide:
            yield from ((x @ self._vectors, labels) for _, x, labels in self.placed())
        elif len(rows.labels):
            own = self._vectors[rows.start : rows.start + len(rows.labels)]
            yield own * (rows.count * self.values).sqrt(), rows.labels
