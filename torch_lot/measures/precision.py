"""Keep autocast, TF32 and bfloat16 products away from scores, which are divided by epsilon."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch


class _Switch:
    """torch has one setting for all threads, so the first caller sets it, and the last resets."""

    def __init__(self, backend: Any) -> None:
        self.matmul, self.lock, self.callers, self.before = backend.matmul, threading.Lock(), 0, ""

    def forget(self) -> None:
        self.lock, self.callers = threading.Lock(), 0

    def __enter__(self) -> None:
        with self.lock:
            self.callers += 1
            if self.matmul.fp32_precision in ("tf32", "bf16"):
                self.before, self.matmul.fp32_precision = self.matmul.fp32_precision, "ieee"

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self.callers -= 1
            if self.before and not self.callers:
                self.matmul.fp32_precision = "none"  # which inherits, as it may have before
                if self.matmul.fp32_precision != self.before:
                    self.matmul.fp32_precision = self.before
                self.before = ""


_SWITCHES = {"cpu": _Switch(torch.backends.mkldnn), "cuda": _Switch(torch.backends.cuda)}
if hasattr(os, "register_at_fork"):  # a child has none of the threads that may hold a lock
    for _switch in _SWITCHES.values():
        os.register_at_fork(after_in_child=_switch.forget)


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Multiply matrices in their own precision, and leave every setting as it was."""
    if device.type not in _SWITCHES:
        yield
        return
    casting = torch.is_autocast_enabled(device.type)
    with (
        _SWITCHES[device.type],
        torch.autocast(device.type, enabled=False) if casting else nullcontext(),
    ):
        yield
