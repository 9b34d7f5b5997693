"""A sample of the training data that is enough to fit a reference, in bounded memory."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ..datasets.splits import Batch
from ..measures import Measures, as_measures
from ..references.fitted import thin
from .cache import unsealed

SAMPLES = 2048  # in each group
VALUES = 2**24  # coordinates in all groups


def bounded_sample(
    batches: Iterable[Batch],
    inputs: Callable[[Any], Any],
    group: Callable[[Tensor], Tensor],
    groups: int,
    longest: int,
) -> tuple[Measures, Tensor]:
    """The first samples of each group, and their groups. Reading stops once all are full.

    Args:
        batches: Of inputs and labels.
        inputs: Makes a batch's inputs into something that the layer takes.
        group: Gives each label's group, in ``range(groups)``.
        groups: Their number.
        longest: A measure with more points is thinned to so many.
    """
    parts, found, generator = [], [], torch.Generator().manual_seed(0)
    counts, values = torch.zeros(2, groups, dtype=torch.int64)
    for x, labels in batches:
        members = group(unsealed(labels)).cpu()
        wanted = ((counts < SAMPLES) & (values < VALUES // groups))[members]
        if wanted.any():
            measures = as_measures(inputs(x))
            channels = len(measures) // len(members)
            measures, members = measures[wanted.repeat_interleave(channels)], members[wanted]
            if measures.storage.counts().max() > longest:
                rows = [thin(row, longest, generator).to(measures.dtype) for row in measures]
                measures = Measures.cat(rows)
            parts.append(Measures.cat([measures]))
            found.append(members)
            sizes = measures.storage.counts().cpu().view(-1, channels).sum(1) * measures.dim
            counts += members.bincount(minlength=groups)
            values.index_add_(0, members, sizes)
        if ((counts >= SAMPLES) | (values >= VALUES // groups)).all():
            break
    return Measures.cat(parts), torch.cat(found)
