"""What a method of transport is given, and what it must provide."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor

from ..kernels.interface import Batch, Inputs, SavedState
from ..measures.blocks import Block
from .settings import Settings
from .standardising import Standardised


class Side(NamedTuple):
    """A block of targets or references, as it was given and as its method prepared it."""

    block: Block
    standard: Standardised

    def row(self, number: int) -> "Side":
        """One of its rows, to compute with."""
        rows = slice(number, number + 1)
        return Side(self.block.select(rows), self.standard.rows(rows))


class Pair(NamedTuple):
    """``b`` targets against one reference, or against one each."""

    target: Side
    reference: Side
    number: int  # of the reference, among R


class Solved(NamedTuple):
    """A pair's result."""

    values: Tensor  # (b, ...) in the data's units, such as maps (b, m, d)
    error: Tensor  # (b,)
    iterations: Tensor  # (b,)
    memo: SavedState | None


class Gradients(NamedTuple):
    """What a method carries back to its inputs."""

    inputs: Inputs[Tensor | None]  # None where one was not wanted
    short: Tensor | None = None  # (b,): the rows that fell short of their tolerance


class Replay(NamedTuple):
    """A pair's values as a function that autograd can follow, near the inputs that were solved."""

    values: Callable[[Inputs[Tensor]], Tensor]  # in float64
    short: Tensor | None = None  # (b,): the rows that fell short of their tolerance


@dataclass(frozen=True)
class Context:
    """What a method is made with. It is hashable, so prepared references can be remembered."""

    dtype: torch.dtype  # of the results
    settings: Settings
    parameter: float = 0.0  # a method's own number, if it has one

    def keeps_blanks(self, batch: Batch) -> bool:
        """See :class:`Method`."""
        return False


@cache
def lazily(module: str, package: str | None) -> Any:
    """A module that imports Numba, and so waits for its first use."""
    return import_module(module, package)


class Method(Protocol):
    """One kind of transport. Bad and empty rows are passed over here, and named by the caller."""

    differentiable: ClassVar[Inputs[bool]]
    memo_widths: ClassVar[tuple[int, int]]  # for a target's point, and for a reference's

    def __init__(self, dtype: torch.dtype, settings: Settings, parameter: float) -> None: ...

    def __hash__(self) -> int: ...

    @property
    def dtype(self) -> torch.dtype:
        """Of the results."""

    @property
    def settings(self) -> Settings:
        """With the blur as a number."""

    def shape(self, size: int, dim: int) -> tuple[int, ...]:
        """Of one solve's values, for a reference of ``size`` points."""

    def footprint(self) -> int:
        """How many times four bytes it holds for each coordinate of a block."""

    def check(self, batch: Batch) -> None:
        """Refuse what it cannot solve, such as too large a batch."""

    def keeps_blanks(self, batch: Batch) -> bool:
        """Whether images must come whole, even if few of their pixels are lit."""

    def prepare(self, block: Block) -> Standardised:
        """Put targets or references in the units and the precision that it solves in."""

    def solve(self, pair: Pair, keep: bool) -> Solved:
        """Solve, and leave a memo if asked to ``keep`` one."""

    def plan(self, pair: Pair, memo: SavedState) -> Tensor:
        """The dense plans ``(b, n, m)``."""

    def pull_back(
        self, pair: Pair, memo: SavedState, slope: Tensor, wanted: Inputs[bool]
    ) -> Gradients:
        """Carry a gradient at the values back to the wanted inputs."""

    def replay_footprint(self, batch: Batch) -> int:
        """How many more numbers a replay holds for each point. It refuses too large a batch."""

    def replay(self, pair: Pair, memo: SavedState, order: int, involved: Inputs[bool]) -> Replay:
        """The values again, with derivatives by the involved inputs that are right to an order."""
