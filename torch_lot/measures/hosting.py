"""Apple's GPUs have no float64, which transport needs. The CPU does their share of it."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, Self, TypeVar

import torch
from torch import Tensor

P = ParamSpec("P")
T = TypeVar("T")


class Movable:
    """Something that holds tensors, all on one device."""

    @property
    def device(self) -> torch.device:
        """Where they are."""
        raise NotImplementedError

    def _mapped(self, move: Callable[[Tensor], Tensor]) -> Self:
        """The same, with each tensor moved."""
        raise NotImplementedError


def is_hosted(device: torch.device) -> bool:
    """Whether the CPU works for this device."""
    return device.type == "mps"


def widest_float(device: torch.device | None) -> torch.dtype:
    """float64, if the device has it."""
    return torch.float32 if device is not None and is_hosted(device) else torch.float64


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    """On the device, in a precision that it has."""
    narrowed = tensor.dtype == torch.float64 and is_hosted(device)
    return (tensor.float() if narrowed else tensor).to(device)


def mapped(value: Any, move: Callable[[Tensor], Tensor]) -> Any:
    """Move the tensors in an argument or a result."""
    if isinstance(value, Tensor):
        return move(value)
    if isinstance(value, Movable):
        return value._mapped(move)
    if isinstance(value, dict):
        return {name: mapped(each, move) for name, each in value.items()}
    if isinstance(value, (list, tuple)):
        return getattr(type(value), "_make", type(value))([mapped(each, move) for each in value])
    return value


def _hosted_device(arguments: tuple[Any, ...]) -> torch.device | None:
    for given in arguments:
        if isinstance(given, Tensor) and not given.is_mps:  # faster than reading its device
            continue
        first = given[0] if isinstance(given, (list, tuple)) and given else given
        if isinstance(first, (Tensor, Movable)) and is_hosted(first.device):
            return first.device
    return None


def on_host(function: Callable[P, T]) -> Callable[P, T]:
    """If an argument is on such a device, run on CPU copies, and send the result there."""

    def run(*arguments: P.args, **options: P.kwargs) -> T:
        if (device := _hosted_device((*arguments, *options.values()))) is None:
            return function(*arguments, **options)
        copies, named = mapped((arguments, options), lambda x: x.cpu())
        return mapped(function(*copies, **named), lambda x: sent(x, device))

    # torch.compile keeps its cache on the code, so each function needs a copy of its own.
    run.__code__ = run.__code__.replace(co_name=function.__name__)
    return wraps(function)(run)
