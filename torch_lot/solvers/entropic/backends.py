"""The entropic back ends. Each is a module with ``solve(problem: Problem) -> Solution``."""

from importlib import import_module
from types import ModuleType

from torch import Tensor

from ...kernels.interface import Inputs
from . import adjoint, keops
from .problem import MEMORY_BUDGET, Problem, Solution

# The module that serves each name on each kind of device. Modules are imported on first use.
BACKENDS = {
    "auto": {"cpu": "cpu.backend", "cuda": "plain"},
    "fused": {"cpu": "cpu.backend", "cuda": "plain"},
    "geomloss": {"cpu": "geomloss", "cuda": "geomloss"},
    "keops": {"cpu": "keops", "cuda": "keops"},
}
FEW_DIMENSIONS = 16  # in more, matrix products beat KeOps


def chosen(backend: str, problem: Problem) -> str:
    """On a GPU, our own backends use KeOps for a matrix too large to store, if it has a GPU."""
    (_, count, size, dim), points = problem.shape, problem.target.points
    large = count * size * points.element_size() > MEMORY_BUDGET // 2 and dim <= FEW_DIMENSIONS
    if backend in ("auto", "fused") and large and not points.is_cpu and keops.has_gpu():
        return "keops"
    return backend


def _module(backend: str, problem: Problem) -> ModuleType:
    name = BACKENDS[chosen(backend, problem)][problem.target.points.device.type]
    return import_module(f"{__package__}.{name}")


def is_compiled(backend: str) -> bool:
    """Whether a back end is our own on the CPU."""
    return BACKENDS[backend]["cpu"] == "cpu.backend"


def solve(backend: str, problem: Problem) -> Solution:
    """Solve on the named back end, where the problem is."""
    return _module(backend, problem).solve(problem)


def pull_back(
    backend: str, problem: Problem, solution: Solution, slope: Tensor, wanted: Inputs[bool]
) -> adjoint.Adjoint:
    """The adjoint: in the back end's own form if it has one, and otherwise in torch."""
    own = getattr(_module(backend, problem), "pull_back", adjoint.pull_back)
    return own(problem, solution.potentials, solution.maps, slope, wanted)
