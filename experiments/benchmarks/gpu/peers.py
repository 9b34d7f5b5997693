"""Barycentric maps from GeomLoss, POT and ott-jax, as functions of an iteration count.

All solve the same problem: the cost ``|x - y|^2 / 2`` between standardized points, with
``epsilon = blur^2``. Each runs a fixed number of iterations. With a stopping threshold, a batch
would run until its slowest row converged, which takes longer for the same mean error.

POT and ott-jax get the cost minus its row minima and then its column minima. The plan is unchanged,
and no row or column of ``exp(-cost / epsilon)`` underflows, which would give NaN in float32.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_lot import LOTEmbedding, Measures, as_measures

# Maps an iteration count to the maps (B, m, d), as a tensor or a completed JAX array.
Solver = Callable[[int], Any]

# The blur at which GeomLoss starts annealing. Its default, the diameter of the batch, is about 8
# for standardized digits, and needs more iterations for the same error.
GEOMLOSS_DIAMETER = 0.2
# ott-jax's over-relaxation factor. It reduces the iteration count severalfold; 1.9 diverges.
OTT_MOMENTUM = 1.7


@dataclass(frozen=True)
class Problem:
    """Padded point clouds and a reference, on one device.

    Attributes:
        points: ``(B, n, d)``, in the units of the maps.
        standardized_points: ``(B, n, d)``. Padding repeats the row's first point.
        weights: ``(B, n)``, zero on padding. Each row sums to 1.
        reference_points: ``(m, d)``, standardized.
        reference_weights: ``(m,)``.
        blur: The square root of ``epsilon``.
    """

    points: Tensor
    standardized_points: Tensor
    weights: Tensor
    reference_points: Tensor
    reference_weights: Tensor
    blur: float

    def take_rows(self, row_count: int) -> "Problem":
        """Keep the first ``row_count`` clouds."""
        names = ("points", "standardized_points", "weights")
        return replace(self, **{name: getattr(self, name)[:row_count] for name in names})

    def get_tensors(self, dtype: torch.dtype) -> list[Tensor]:
        """Return the five tensors as ``dtype``, in the order of the attributes."""
        return [value.to(dtype) for value in vars(self).values() if isinstance(value, Tensor)]


def standardize_points(points: Tensor, weights: Tensor) -> Tensor:
    """Center ``points`` ``(B, n, d)`` and scale their mean norm under ``weights`` to 1."""
    centered = points - weights[:, None] @ points
    standardized = centered / (weights[:, None] @ centered.norm(dim=2, keepdim=True))
    return standardized.where(weights[:, :, None] > 0, standardized[:, :1])


def create_problem(images: Tensor, layer: LOTEmbedding) -> Problem:
    """Convert ``images`` ``(B, 1, H, W)`` to clouds of their nonzero pixels, on their device."""
    clouds = Measures.cat([as_measures(images.cpu())]).to(torch.float32)
    points, weights = clouds.points, clouds.weights
    reference = layer.reference.to("cpu", torch.float32)
    tensors = (
        points,
        standardize_points(points, weights),
        weights,
        standardize_points(reference.points, reference.weights)[0],
        reference.weights[0],
    )
    return Problem(*(each.to(images.device).contiguous() for each in tensors), layer.blur)


def project_plan(plan: Tensor, points: Tensor) -> Tensor:
    """Compute the barycentric projection ``(B, m, d)`` of ``plan`` ``(B, n, m)``."""
    return plan.mT @ points / plan.sum(1)[:, :, None]


def compute_geomloss_scaling(blur: float, iteration_count: int) -> float:
    """Compute the ``scaling`` that anneals to ``blur`` in ``iteration_count`` steps."""
    return (blur / GEOMLOSS_DIAMETER) ** (1 / iteration_count)


def create_geomloss_solver(problem: Problem) -> Solver:
    """Create a solver on GeomLoss's tensorized backend."""
    from geomloss import SamplesLoss

    points, x, a, y, b = problem.get_tensors(torch.float32)
    batched_y, batched_b = y.repeat(len(x), 1, 1), b.repeat(len(x), 1)
    epsilon = problem.blur**2

    @torch.no_grad()  # also restores the gradient mode, which GeomLoss changes
    def solve_maps(iteration_count: int) -> Tensor:
        loss = SamplesLoss(
            "sinkhorn",
            blur=problem.blur,
            scaling=compute_geomloss_scaling(problem.blur, iteration_count),
            diameter=GEOMLOSS_DIAMETER,
            debias=False,
            potentials=True,
            backend="tensorized",
        )
        potential = loss(a, x, batched_b, batched_y)[1].view_as(batched_b)
        bias = (potential - y.square().sum(1) / 2) / epsilon + b.log()
        logits = torch.baddbmm(bias[:, None], x, batched_y.mT, alpha=1 / epsilon)
        return project_plan(logits.softmax(2).mul_(a[:, :, None]), points)

    return solve_maps


def create_pot_solver(problem: Problem, method: str, dtype: torch.dtype) -> Solver:
    """Create a solver on ``ot.solve_batch``. ``method`` is ``log_sinkhorn`` or ``sinkhorn``."""
    import ot

    points, x, a, y, b = problem.get_tensors(dtype)
    batched_b = b.repeat(len(x), 1)

    def solve_maps(iteration_count: int) -> Tensor:
        cost = y.square().sum(1) / 2 - x @ y.T  # |x|^2 / 2 cancels with the row minimum
        cost -= cost.amin(2, keepdim=True)
        cost -= cost.amin(1, keepdim=True)
        # Plain Sinkhorn allocates its initial scalings on torch's default device.
        with x.device:
            result = ot.solve_batch(
                cost,
                reg=problem.blur**2,
                a=a,
                b=batched_b,
                max_iter=iteration_count,
                tol=0.0,
                method=method,
                grad="detach",
            )
        return project_plan(result.plan, points)

    return solve_maps


def compile_ott_solver(
    arrays: list[Any], epsilon: float, platform: str, lse_mode: bool, momentum: float
) -> Solver:
    """Compile ott-jax's Sinkhorn under ``jit(vmap)`` for a problem's tensors, as NumPy arrays."""
    import jax
    from ott.geometry.geometry import Geometry
    from ott.problems.linear.linear_problem import LinearProblem
    from ott.solvers.linear.acceleration import Momentum
    from ott.solvers.linear.sinkhorn import Sinkhorn

    sinkhorn = Sinkhorn(lse_mode=lse_mode, momentum=Momentum(value=momentum), max_iterations=10)
    update_state = sinkhorn.lse_step if lse_mode else sinkhorn.kernel_step

    def solve_row(points: Any, x: Any, a: Any, y: Any, b: Any, iteration_count: Any) -> Any:
        cost = ((x[:, None] - y) ** 2).sum(2) / 2
        cost -= cost.min(1, keepdims=True)
        cost -= cost.min(0, keepdims=True)
        geometry = Geometry(cost_matrix=cost, epsilon=epsilon)
        problem = LinearProblem(geometry, a, b)
        # Sinkhorn.__call__ needs a static iteration count. A loop over its step compiles once for
        # all counts, and omits the convergence checks.
        state = jax.lax.fori_loop(
            0,
            iteration_count,
            lambda iteration, state: update_state(problem, state, iteration),
            sinkhorn.init_state(problem, sinkhorn.initializer(problem, lse_mode=lse_mode)),
        )
        if lse_mode:
            plan = geometry.transport_from_potentials(state.fu, state.gv)
        else:
            plan = geometry.transport_from_scalings(state.fu, state.gv)
        return plan.T @ points / plan.sum(0)[:, None]

    enable_x64 = partial(jax.enable_x64, arrays[0].itemsize == 8)
    with enable_x64(), jax.default_matmul_precision("highest"):
        inputs = jax.device_put(arrays, jax.devices(platform)[0])
        batched = jax.vmap(solve_row, in_axes=(0, 0, 0, None, None, None))
        compiled = jax.jit(batched).lower(*inputs, 1).compile()

    def solve_maps(iteration_count: int) -> Any:
        with enable_x64():
            return compiled(*inputs, iteration_count).block_until_ready()

    return solve_maps


def create_ott_solver(problem: Problem, mode: str, dtype: torch.dtype, momentum: float) -> Solver:
    """Create an ott-jax solver on the problem's device type. ``mode`` is ``lse`` or ``kernel``."""
    arrays = [tensor.cpu().numpy() for tensor in problem.get_tensors(dtype)]
    platform = "gpu" if problem.points.is_cuda else "cpu"
    return compile_ott_solver(arrays, problem.blur**2, platform, mode == "lse", momentum)


def configure_environment() -> None:
    """Set the variables that JAX and POT read at initialization."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    for backend in ("JAX", "CUPY", "TENSORFLOW"):  # POT would import and initialize each of them
        os.environ.setdefault(f"POT_BACKEND_DISABLE_{backend}", "1")


@dataclass(frozen=True)
class Peer:
    """One configuration of a library.

    Attributes:
        library: The value of ``--peers`` that selects it.
        name: Its label in the table.
        create_solver: Imports the library and prepares the inputs, outside the timed region.
        has_static_shapes: Whether each batch size needs its own compilation.
    """

    library: str
    name: str
    create_solver: Callable[[Problem], Solver]
    has_static_shapes: bool = False

    def describe_setting(self, blur: float, iteration_count: int) -> str:
        """Format ``iteration_count`` as the library's own parameter."""
        if self.library == "geomloss":
            return f"scaling={compute_geomloss_scaling(blur, iteration_count):.5f}"
        return f"{iteration_count} iterations"


def _define_pot_peer(method: str, dtype_name: str) -> Peer:
    create_solver = partial(create_pot_solver, method=method, dtype=getattr(torch, dtype_name))
    return Peer("pot", f"POT {method}, {dtype_name}", create_solver)


def _define_ott_peer(mode: str, dtype_name: str, momentum: float) -> Peer:
    dtype = getattr(torch, dtype_name)
    create_solver = partial(create_ott_solver, mode=mode, dtype=dtype, momentum=momentum)
    name = f"ott-jax {mode}, {dtype_name}, momentum {momentum:g}"
    return Peer("ott", name, create_solver, has_static_shapes=True)


# The float64 configurations cover batches on which the scalings overflow float32, as they do in
# kernel mode with momentum.
PEERS = [
    Peer("geomloss", "GeomLoss tensorized, float32", create_geomloss_solver),
    _define_pot_peer("log_sinkhorn", "float32"),
    _define_pot_peer("sinkhorn", "float32"),
    _define_pot_peer("sinkhorn", "float64"),
    _define_ott_peer("lse", "float32", 1.0),
    _define_ott_peer("lse", "float32", OTT_MOMENTUM),
    _define_ott_peer("kernel", "float32", 1.0),
    _define_ott_peer("kernel", "float64", OTT_MOMENTUM),
]
