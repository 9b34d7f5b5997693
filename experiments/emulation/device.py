"""An emulated device, whose tensors are in host memory but follow a GPU's rules.

They report "cuda" or "mps" as their device, cannot be mixed with CPU tensors or converted to
arrays, and have cumulative sums in a parallel order. Those on "mps" cannot be float64. Tensor calls
and host synchronizations are counted.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from torch_lot.ops.registry import FUSED_KERNELS

aten = torch.ops.aten
HOST, DEVICE, EITHER = range(3)  # torch's C++ code creates the last kind, beside either other kind
FACTORIES = [
    *("arange", "as_tensor", "empty", "eye", "full", "linspace", "logspace", "ones"),
    *("rand", "randint", "randn", "randperm", "tensor", "zeros"),
]
LIKE_FACTORIES = ["empty_like", "full_like", "ones_like", "rand_like", "randn_like", "zeros_like"]
FACTORY_METHODS = ["new_empty", "new_full", "new_ones", "new_tensor", "new_zeros"]
INDEXING_OPERATORS = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
SYNCHRONIZING_OPERATORS = {
    aten._local_scalar_dense,
    aten._linalg_check_errors,
    aten._unique2,
    aten.bincount,
    aten.equal,
    aten.is_nonzero,
    aten.item,
    aten.masked_select,
    aten.nonzero,
    aten.nonzero_numpy,
    aten.repeat_interleave,
    aten.unique_dim,
}
_to, _numpy, _tolist, _deepcopy = Tensor.to, Tensor.numpy, Tensor.tolist, Tensor.__deepcopy__


def get_location(tensor: Tensor) -> int:
    """Return ``HOST``, ``DEVICE`` or ``EITHER``."""
    return getattr(torch.func.debug_unwrap(tensor).untyped_storage(), "location", HOST)


def _parse_location(device: Any) -> int:
    return HOST if device is None or torch.device(device).type == "cpu" else DEVICE


def compute_parallel_cumsum(values: Tensor, dim: int) -> Tensor:
    """Give each sum its own order, so that cumulative sums of positive terms can decrease."""
    values, stride = values.movedim(dim, -1).clone(), 1
    while stride < values.shape[-1]:
        values[..., stride:] = values[..., stride:] + values[..., :-stride]
        stride *= 2
    return values.movedim(-1, dim)


class EmulatedDevice(TorchDispatchMode):
    """Tracks where each tensor is, and counts the calls and synchronizations on the device."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.device, self.call_count, self.synchronization_count = torch.device(name, 0), 0, 0

    def set_location(self, tensor: Tensor, location: int) -> Tensor:
        """Mark the storage of ``tensor``, and return it."""
        if location == DEVICE and tensor.dtype == torch.float64 and self.device.type == "mps":
            raise TypeError("The MPS framework doesn't support float64.")
        torch.func.debug_unwrap(tensor).untyped_storage().location = location
        return tensor

    def __torch_dispatch__(
        self, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        options, packet = options or {}, function.overloadpacket
        if function.namespace == "torch_lot":
            with self:
                key = torch._C.DispatchKey.CompositeExplicitAutograd
                return function._op_dk(key, *arguments, **options)
        inputs = [x for x in tree_leaves((arguments, options)) if isinstance(x, Tensor)]
        is_on_device = any(get_location(x) == DEVICE for x in inputs)
        if is_on_device:
            self._record_call(packet, inputs, arguments)
        if is_on_device and packet in (aten.cumsum, aten.cumsum_) and not options:
            sums = function(arguments[0].clone(), arguments[1])
            sums = compute_parallel_cumsum(*arguments) if sums.is_floating_point() else sums
            result = arguments[0].copy_(sums) if packet is aten.cumsum_ else sums.contiguous()
        else:
            result = function(*arguments, **options)
        has_host_input = any(get_location(x) == HOST and x.dim() for x in inputs)
        location = DEVICE if is_on_device else HOST if has_host_input else EITHER
        input_storages = {id(x.untyped_storage()) for x in inputs}
        for output in tree_leaves(result):
            if isinstance(output, Tensor) and (
                id(output.untyped_storage()) not in input_storages
                or (is_on_device and get_location(output) == EITHER)
            ):
                self.set_location(output, location)
        return result

    def _record_call(self, packet: Any, inputs: list[Tensor], arguments: Any) -> None:
        self.call_count += 1
        has_mask = packet in INDEXING_OPERATORS and any(
            x.dtype == torch.bool for x in tree_leaves(arguments[1]) if x is not None
        )
        self.synchronization_count += packet in SYNCHRONIZING_OPERATORS or has_mask
        host_inputs = [x for x in inputs if get_location(x) == HOST and x.dim()]
        if packet in INDEXING_OPERATORS and get_location(arguments[0]) == DEVICE:
            host_inputs = [x for x in host_inputs if not any(x is each for each in arguments[1])]
        if host_inputs and packet not in (aten.copy_, aten._has_compatible_shallow_copy_type):
            raise RuntimeError(f"{packet} found two devices, {self.device} and cpu.")

    def move_tensor(
        self,
        tensor: Tensor,
        *arguments: Any,
        copy: bool = False,
        memory_format: torch.memory_format = torch.preserve_format,
        **options: Any,
    ) -> Tensor:
        """Implement ``Tensor.to``."""
        if arguments and isinstance(arguments[0], Tensor):
            arguments = arguments[0].device, arguments[0].dtype, *arguments[1:]
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*arguments, **options)
        source, dtype = get_location(tensor), dtype or tensor.dtype
        destination = source if device is None else _parse_location(device)
        if (source == DEVICE) == (destination == DEVICE):
            return _to(tensor, dtype, copy=copy, memory_format=memory_format)
        self.synchronization_count += destination == HOST or not non_blocking
        if source == HOST:
            tensor = _to(tensor, dtype)
        if tensor.requires_grad:
            moved = _Move.apply(self, tensor, destination)
        else:
            moved = self.set_location(tensor.clone(), destination)
        return _to(moved, dtype, memory_format=memory_format)

    def wrap_factory(self, function: Callable[..., Tensor], follows_input: bool) -> Any:
        """Make a factory accept this device. With ``follows_input`` its input's is the default."""

        @wraps(function)
        def create_tensor(*arguments: Any, device: Any = None, **options: Any) -> Tensor:
            first, is_conversion = next(iter(arguments), None), function.__name__ == "as_tensor"
            if isinstance(first, Tensor) and is_conversion:
                return first.to(device, options.get("dtype"))
            is_default = follows_input and device is None
            location = get_location(first) if is_default else _parse_location(device)
            if location == DEVICE and options.get("generator") is not None:
                raise RuntimeError("Expected a generator on the device, but found one on the CPU.")
            tensor = function(*arguments, **options)
            self.call_count += location == DEVICE and not follows_input
            self.synchronization_count += location == DEVICE and "tensor" in function.__name__
            return self.set_location(tensor.clone() if is_conversion else tensor, location)

        return create_tensor

    def convert_to_array(self, tensor: Tensor, force: bool = False) -> Any:
        """Implement ``Tensor.numpy``."""
        if get_location(tensor) == DEVICE and not force:
            raise TypeError(f"Can't convert a {self.device} tensor to numpy.")
        return _numpy(tensor.cpu() if get_location(tensor) == DEVICE else tensor, force=force)


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, device: EmulatedDevice, tensor: Tensor, destination: int) -> Tensor:
        ctx.device, ctx.source, ctx.destination = device, get_location(tensor), destination
        return device.set_location(tensor.clone(), destination)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor, None]:
        return None, _Move.apply(ctx.device, gradient, ctx.source), None

    @staticmethod
    def jvp(ctx: Any, _: None, tangent: Tensor, __: None) -> Tensor:
        return ctx.device.set_location(tangent.clone(), ctx.destination)


@contextmanager
def emulate_device(name: str, uses_kernels: bool = False) -> Iterator[EmulatedDevice]:
    """Emulate the device type ``name``, and yield the mode that holds its counts.

    Args:
        name: ``"cuda"`` or ``"mps"``.
        uses_kernels: Whether solves take the eager route to the CUDA kernels, which must then run
            under ``interpret_launches``. Otherwise they use the operators and the torch solver.
    """
    mode, cpu = EmulatedDevice(name), torch.device("cpu")
    attributes = {
        "device": property(lambda x: mode.device if get_location(x) == DEVICE else cpu),
        "is_cpu": property(lambda x: get_location(x) != DEVICE),
        f"is_{name}": property(lambda x: get_location(x) == DEVICE),
        "to": lambda x, *arguments, **options: mode.move_tensor(x, *arguments, **options),
        "cpu": lambda x: mode.move_tensor(x, cpu),
        "numpy": lambda x, force=False: mode.convert_to_array(x, force),
        "__deepcopy__": lambda x, memo: mode.set_location(_deepcopy(x, memo), get_location(x)),
        "tolist": lambda x: _tolist(x.cpu()),
    }
    attributes |= {key: mode.wrap_factory(getattr(Tensor, key), True) for key in FACTORY_METHODS}
    factories = {
        key: mode.wrap_factory(getattr(torch, key), key in LIKE_FACTORIES)
        for key in FACTORIES + LIKE_FACTORIES
    }
    with ExitStack() as stack:
        stack.enter_context(patch.multiple(Tensor, **attributes))
        stack.enter_context(patch.multiple(torch, **factories))
        stack.enter_context(patch.dict(FUSED_KERNELS))
        # An emulated tensor must not outlive the emulation.
        stack.enter_context(patch.dict("torch_lot.measures.pixels._center_cache", clear=True))
        if uses_kernels:  # hide this mode, which would disable the eager route
            stack.enter_context(patch.object(torch._C, "_len_torch_dispatch_stack", lambda: 0))
        else:
            del FUSED_KERNELS["entropic", "cuda"]
        yield stack.enter_context(mode)
