from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch

from tests.ops import asynchronous_kernel
from torch_lot.ops.registry import FUSED_KERNELS, KernelEntry
from torch_lot.solvers import fallback

NUMBA_ENTRY = FUSED_KERNELS["entropic", "cpu"]


@pytest.fixture
def kernel(monkeypatch):
    """Route entropic solves of CPU tensors to the asynchronous stand-in, and return its module."""
    entry = KernelEntry(asynchronous_kernel.__name__, is_asynchronous=True)
    monkeypatch.setitem(FUSED_KERNELS, ("entropic", "cpu"), entry)
    monkeypatch.setattr(asynchronous_kernel, "forward_calls", [])
    monkeypatch.setattr(asynchronous_kernel, "backward_calls", [])
    monkeypatch.setattr(asynchronous_kernel, "failing_rows", {"forward": [], "backward": []})
    return asynchronous_kernel


@pytest.fixture
def use_numba():
    """A context manager that restores the CPU's own kernel."""
    return lambda: patch.dict(FUSED_KERNELS, {("entropic", "cpu"): NUMBA_ENTRY})


@pytest.fixture
def read_status():
    with patch.object(fallback, "read_status", wraps=fallback.read_status) as mock:
        yield mock


@pytest.fixture
def emulate_capture():
    """A context manager in which the current stream reports that it is capturing a graph."""

    @contextmanager
    def capture():
        with (
            patch.object(torch.cuda, "is_initialized", lambda: True),
            patch.object(torch.cuda, "is_current_stream_capturing", lambda: True),
        ):
            yield

    return capture
