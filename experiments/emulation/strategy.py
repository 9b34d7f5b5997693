"""Let a Lightning trainer use a device that may be emulated."""

import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy


class _UncheckedAccelerator(CPUAccelerator):
    def setup_device(self, device: torch.device) -> None:
        """Accept any device."""


def make_strategy(device_type: str) -> SingleDeviceStrategy:
    """Return a strategy for device 0 of this type, which does not ask whether it is available."""
    return SingleDeviceStrategy(torch.device(device_type, 0), _UncheckedAccelerator())
