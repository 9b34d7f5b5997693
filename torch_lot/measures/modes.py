"""Tests of torch's execution mode."""

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

_PLAIN_TYPES = Tensor, nn.Parameter


def has_active_transform() -> bool:
    """Test whether a ``torch.func`` transform or forward-mode differentiation is active."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_plain_eager(*tensors: Tensor) -> bool:
    """Test that these are ordinary CPU or CUDA tensors, and that no tracer or mode is active.

    A call may then bypass the dispatcher, which costs more than the solve of a small batch. torch
    has no public form of this test.
    """
    if (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
        or has_active_transform()
    ):
        return False
    for tensor in tensors:
        if type(tensor) not in _PLAIN_TYPES or not (tensor.is_cpu or tensor.is_cuda):
            return False
        if not torch._C._has_storage(tensor):
            return False
    return True


def is_capturing_graph() -> bool:
    """Test whether the current stream is capturing a CUDA graph, without initializing CUDA."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def can_synchronize() -> bool:
    """Test whether the host may read tensor values: not while compiling or capturing a graph."""
    return not (torch.compiler.is_compiling() or is_capturing_graph())
