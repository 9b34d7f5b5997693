"""The paths under which stored pickles name classes that have since moved."""

import sys
from types import ModuleType

from ..embedding.transport import Transport, UnbalancedTransport
from ..kernels.interface import SavedState
from ..measures import Storage
from ..ops.arguments import SolveArguments

# A stored module that still exists must have been imported before `register_class_paths` runs.
MOVED_CLASSES: dict[str, type] = {
    "torch_lot.storage.Storage": Storage,
    "torch_lot.solvers.call.Call": SolveArguments,
    "torch_lot.solvers.method.Memo": SavedState,
    "torch_lot.solvers.transport.Transport": Transport,
    "torch_lot.solvers.transport.UnbalancedTransport": UnbalancedTransport,
}


def register_class_paths() -> None:
    """Make each stored path resolve to its class, creating a module if that no longer exists."""
    for path, cls in MOVED_CLASSES.items():
        module_name, _, class_name = path.rpartition(".")
        setattr(sys.modules.setdefault(module_name, ModuleType(module_name)), class_name, cls)
