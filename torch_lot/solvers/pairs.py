"""Cut a batch into the dense, prepared pairs that methods work on."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from ..kernels.interface import Batch
from ..measures import Storage
from ..measures.blocks import Block, alike_rows, blocks
from .contents import Contents
from .method import Method, Pair, Side

SPARSE = 16  # images are cut down to their lit pixels if at most one in this many is lit
LONG = 2**20  # reference points in all of a batch's solves, from which it may take seconds
PATIENCE = 3.0  # seconds before a progress bar appears


def _side(method: Method, block: Block) -> Side:
    return Side(block, method.prepare(block))


def _prepared(method: Method, points: Tensor, weights: Tensor) -> list[Side]:
    standard = method.prepare(Block(slice(None), points, weights)).tidied()
    rows = (slice(row, row + 1) for row in range(len(points)))
    return [Side(Block(row, points[row], weights[row]), standard.rows(row)) for row in rows]


@lru_cache(maxsize=4)
def _remembered(method: Method, contents: Contents) -> list[Side]:
    return _prepared(method, *contents.tensors())


def _shared_references(method: Method, references: Storage) -> list[Side]:
    contents = Contents.of(references.points, references.weights)
    if contents is None:
        return _prepared(method, references.points, references.weights)
    return _remembered(method, contents)


def _sparse_images(block: Block) -> bool:
    weights = block.weights
    if len(block.points) == len(weights) or not weights.is_cpu:
        return False
    return bool(SPARSE * weights.count_nonzero() <= weights.numel())


def _weighty(block: Block) -> Block:
    return block if block.weights.all() else block.weighty()


def _drops_weightless(method: Method, batch: Batch, whole: bool) -> bool:
    """Whether both sides of a paired batch go without their weightless points."""
    return not whole and batch.paired and not method.keeps_blanks(batch)


def _blocks_by_both_sizes(batch: Batch, features: int) -> Iterator[Block]:
    sides = batch.targets, batch.references
    sizes = torch.stack([side.counts() for side in sides], 1).tolist()
    stored = sum(side.weights.shape[1] for side in sides if side.offsets is None)
    for rows in alike_rows(sizes, max(stored, 1), features, batch.targets.points.device):
        yield Block.of(batch.targets, rows)


def targets(
    method: Method, batch: Batch, whole: bool = False, extra: int = 0, rows: Tensor | None = None
) -> Iterator[Side]:
    """The batch's targets, a block at a time.

    Args:
        method: What prepares them.
        batch: The batch.
        whole: Whether to keep all weightless points, which derivatives and plans have places for.
        extra: How many more numbers the caller will hold for each point.
        rows: The numbers of the only ones to take, of a batch that is not paired.
    """
    features = (batch.targets.points.shape[-1] + 1) * method.footprint() + extra
    sparing = _drops_weightless(method, batch, whole)
    if batch.paired and (sparing or any(side.offsets is not None for side in batch[:2])):
        cut = _blocks_by_both_sizes(batch, features)
    else:
        cut = blocks(batch.targets, batch.references.weights.shape[1], features, rows)
    for block in cut:
        if sparing:
            block = _weighty(block)
        elif not whole and _sparse_images(block) and not method.keeps_blanks(batch):
            block = block.weighty()
        yield _side(method, block)


def pairs(
    method: Method, batch: Batch, whole: bool = False, given: Iterable[Side] | None = None
) -> Iterator[Pair]:
    """Each block of :func:`targets`, or each that is ``given``, against each of its references."""
    shared = [] if batch.paired else _shared_references(method, batch.references)
    sparing = _drops_weightless(method, batch, whole)
    for target in targets(method, batch, whole) if given is None else given:
        if batch.paired:
            block = Block.of(batch.references, target.block.rows)
            yield Pair(target, _side(method, _weighty(block) if sparing else block), 0)
        for number, reference in enumerate(shared):
            block = reference.block._replace(rows=target.block.rows)
            yield Pair(target, Side(block, reference.standard), number)


def shown(given: Iterator[Pair], batch: Batch) -> Iterator[Pair]:
    """The same pairs, with a progress bar if they take long, and there is a terminal."""
    rows, references = batch.shape()
    if rows * references * batch.references.longest() < LONG:
        yield from given
        return
    options: dict[str, Any] = {"delay": PATIENCE, "leave": False, "disable": None}
    with tqdm(desc="Transport", total=rows * references, unit=" solves", **options) as bar:
        for pair in given:
            yield pair
            bar.update(len(pair.target.block.weights))
