"""The learning rate over a run: a short rise, and then half a cosine."""

import math
from functools import partial
from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR

WARM_UP = 0.05  # the share of the steps in which it rises


def _share(steps: float, step: int) -> float:
    if not 0 < steps < math.inf:  # a run without an end
        return 1.0
    done = min((step + 0.5) / steps, 1)
    return min(done / WARM_UP, (1 + math.cos(math.pi * done)) / 2)


def scheduler(optimiser: torch.optim.Optimizer, steps: float) -> LambdaLR:
    """For a run of so many steps."""
    return LambdaLR(optimiser, partial(_share, steps))


def resume(checkpoint: dict[str, Any], weight_decay: float) -> None:
    """Keep only a run's progress, so that it may go on for longer, or with other settings."""
    for optimiser in checkpoint.get("optimizer_states", ())[:1]:
        groups = optimiser["param_groups"]
        groups[0]["weight_decay"] = weight_decay
        progress = {"last_epoch": checkpoint["global_step"], "lr_lambdas": [None] * len(groups)}
        checkpoint["lr_schedulers"] = [progress]
