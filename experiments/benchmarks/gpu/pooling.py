"""A ``LOTPool`` training step against attention pooling with the same number of queries."""

from argparse import Namespace
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import geometric_mean
from typing import Any

import torch
from torch import Tensor, nn

from experiments.benchmarks import attention
from experiments.benchmarks.gpu.accuracy import (
    compute_relative_error,
    format_max_error,
    solve_oracle,
)
from experiments.benchmarks.gpu.timing import (
    Measurement,
    create_step,
    describe_exception,
    measure_steps,
)
from experiments.benchmarks.measure import duration
from experiments.common import table
from experiments.pooling.models import Attention
from torch_lot import LOTPool

SHAPES = [*attention.SHAPES, (256, 197, 768, 16), (1024, 49, 512, 16)]
MODES = ("eager", "captured")
HEADER = [
    "Input",
    *("Attention, eager", "`LOTPool`, eager", "Ratio"),
    *("Attention, captured", "`LOTPool`, captured", "Ratio"),
    "Errors: output / input gradient / reference gradient / blur gradient",
]


class ScatterAttention(Attention):
    """Attention pooling of nodes by a segment softmax, with no host synchronization."""

    def forward(self, x: Tensor, index: Tensor, batch_size: int) -> Tensor:
        """Pool nodes ``(total, dim)`` by ``index`` ``(total,)`` to ``(batch_size, size * dim)``."""
        scores = x @ self.queries.T
        zeros = scores.new_zeros(batch_size, scores.shape[1])
        maxima = zeros.scatter_reduce(
            0, index[:, None].expand_as(scores), scores.detach(), "amax", include_self=False
        )
        weights = (scores - maxima.index_select(0, index)).exp()
        weights = weights / zeros.index_add(0, index, weights).index_select(0, index)
        terms = (weights[:, :, None] * x[:, None]).flatten(1)
        return terms.new_zeros(batch_size, terms.shape[1]).index_add_(0, index, terms)


class FeatureMapPooling(nn.Module):
    """Apply a pooling of tokens to a feature map."""

    def __init__(self, pooling: nn.Module) -> None:
        super().__init__()
        self.pooling = pooling

    def forward(self, x: Tensor) -> Tensor:
        """Pool ``x`` ``(B, dim, H, W)`` over its spatial dimensions."""
        return self.pooling(x.flatten(2).mT)


@dataclass(frozen=True)
class Workload:
    """A pooling input ``x`` with its keyword arguments. An ``index`` among them is sorted."""

    name: str
    x: Tensor
    size: int
    kwargs: dict[str, Any] = field(default_factory=dict)

    @property
    def dim(self) -> int:
        """The number of features of each set member."""
        return self.x.shape[1 if self.x.dim() == 4 else -1]

    @property
    def set_count(self) -> int:
        """The batch size."""
        return self.kwargs.get("batch_size", len(self.x))

    def to(self, device: torch.device, dtype: torch.dtype) -> "Workload":
        """Move all tensors to ``device``, and convert ``x`` to ``dtype``."""
        kwargs = {
            name: value.to(device) if isinstance(value, Tensor) else value
            for name, value in self.kwargs.items()
        }
        return replace(self, x=self.x.to(device).to(dtype), kwargs=kwargs)

    def take_sets(self, set_count: int) -> "Workload":
        """Keep the first ``set_count`` sets, which must not exceed the batch size."""
        if "index" not in self.kwargs:
            kwargs = {name: value[:set_count] for name, value in self.kwargs.items()}
            return replace(self, x=self.x[:set_count], kwargs=kwargs)
        index = self.kwargs["index"]
        node_count = int((index < set_count).sum())
        kwargs = {"index": index[:node_count], "batch_size": set_count}
        return replace(self, x=self.x[:node_count], kwargs=kwargs)


def create_tokens(set_count: int, token_count: int, dim: int, size: int) -> Workload:
    """Create correlated ReLU features ``(set_count, token_count, dim)``."""
    name, x, _, _ = attention.correlated(set_count, token_count, dim, size)
    return Workload(name, x, size)


def create_masked_tokens(set_count: int, token_count: int, dim: int, size: int) -> Workload:
    """Create padded sequences with lengths uniform in ``[token_count // 8, token_count]``."""
    tokens = create_tokens(set_count, token_count, dim, size)
    lengths = torch.randint(token_count // 8, token_count + 1, (set_count, 1))
    mask = torch.arange(token_count) < lengths
    return Workload(f"Masked tokens {tokens.name}", tokens.x, size, {"mask": mask})


def create_feature_map(set_count: int, side: int, dim: int, size: int) -> Workload:
    """Create a contiguous feature map ``(set_count, dim, side, side)``."""
    tokens = create_tokens(set_count, side * side, dim, size).x
    x = tokens.mT.unflatten(2, (side, side)).contiguous()
    return Workload(f"Feature map {tuple(x.shape)}, m = {size}", x, size)


def create_graphs(set_count: int, max_node_count: int, dim: int, size: int) -> Workload:
    """Create the stacked nodes of graphs with 5 to ``max_node_count`` nodes."""
    padded = create_tokens(set_count, max_node_count, dim, size).x
    mask = torch.arange(max_node_count) < torch.randint(5, max_node_count + 1, (set_count, 1))
    name = f"{set_count:,} graphs of 5 to {max_node_count} nodes, d = {dim}, m = {size}"
    kwargs = {"index": mask.nonzero()[:, 0].contiguous(), "batch_size": set_count}
    return Workload(name, padded[mask], size, kwargs)


# These shapes test generalization: do not tune the kernels on them.
HELD_OUT_WORKLOADS = [
    (create_masked_tokens, (96, 160, 320, 12)),
    (create_feature_map, (128, 7, 1280, 8)),
    (create_graphs, (2000, 45, 96, 8)),
]


def create_baselines(workload: Workload) -> dict[str, nn.Module]:
    """Create the attention implementations that accept ``workload``, in its dtype."""
    kinds = {"matmul": Attention, "SDPA": attention.FusedAttention}
    if "index" in workload.kwargs:
        kinds = {"scatter": ScatterAttention}
    modules = {name: kind(workload.dim, workload.size) for name, kind in kinds.items()}
    if workload.x.dim() == 4:
        modules = {name: FeatureMapPooling(module) for name, module in modules.items()}
    return {name: module.to(workload.x) for name, module in modules.items()}


def describe_errors(
    pool: LOTPool,
    workload: Workload,
    cotangent: Tensor,
    measurement: Measurement,
    options: Namespace,
) -> str:
    """Format the errors against the oracle on the first ``options.oracle_set_count`` sets.

    The output and the input gradient are those of the timed steps, in the less accurate mode.
    Parameter gradients sum over the batch, so they come from an eager step on the subset.
    """
    subset = workload.take_sets(min(options.oracle_set_count, workload.set_count))
    cotangent = cotangent[: subset.set_count]
    expected = solve_oracle(pool, subset.x, cotangent, options.oracle_device, **subset.kwargs)
    actual = create_step(pool, subset.x, cotangent, **subset.kwargs)()
    timed_outputs = measurement.outputs.values()
    errors = [
        [compute_relative_error(outputs[name], expected[name]) for outputs in timed_outputs]
        for name in ("output", "input")
    ]
    for name, _ in pool.named_parameters():
        is_finite = all(outputs[name].isfinite().all() for outputs in timed_outputs)
        errors.append(
            [compute_relative_error(actual[name], expected[name]) if is_finite else torch.nan]
        )
    return " / ".join(map(format_max_error, errors))


def measure_workload(workload: Workload, options: Namespace) -> tuple[list[str], dict[str, float]]:
    """Return a table row, and for each mode our time divided by the fastest baseline's."""
    pool = LOTPool(workload.dim, workload.size, backend=options.backend).to(options.device)
    cotangent = torch.randn(workload.set_count, pool.out_features).to(workload.x)
    factories = {
        name: partial(create_step, module, workload.x, cotangent, **workload.kwargs)
        for name, module in {"LOTPool": pool, **create_baselines(workload)}.items()
    }
    results = measure_steps(factories, options.budget, options.device)
    notes = [
        f"{name}, {mode}: {failure}"
        for name, result in results.items()
        for mode, failure in result.failures.items()
    ]
    ours = results.pop("LOTPool")
    if ours.outputs:
        try:
            notes.insert(0, describe_errors(pool, workload, cotangent, ours, options))
        except Exception as error:
            notes.append(f"accuracy check: {describe_exception(error)}")
    row, ratios = [workload.name], {}
    for mode in MODES:
        times = {name: each.seconds[mode] for name, each in results.items() if mode in each.seconds}
        fastest = min(times, key=times.get, default=None)
        if fastest and mode in ours.seconds:
            ratios[mode] = ours.seconds[mode] / times[fastest]
        row += [
            f"{duration(times[fastest])} ({fastest})" if fastest else "-",
            duration(ours.seconds[mode]) if mode in ours.seconds else "-",
            f"{ratios[mode]:.2f}" if mode in ratios else "-",
        ]
    return [*row, "; ".join(notes)], ratios


def generate_rows(
    workloads: Iterable[Workload], dtype: torch.dtype, options: Namespace
) -> Iterator[list[str]]:
    """Yield a row for each workload, then the geometric mean of each mode that has all ratios."""
    all_ratios = []
    for workload in workloads:
        row, ratios = measure_workload(workload.to(options.device, dtype), options)
        all_ratios.append(ratios)
        yield row
    summary = ["Geometric mean"]
    for mode in MODES:
        values = [ratios.get(mode) for ratios in all_ratios]
        summary += ["", "", "-" if None in values else f"{geometric_mean(values):.2f}"]
    yield [*summary, ""]


def generate_workloads(specifications: Iterable[tuple], options: Namespace) -> Iterator[Workload]:
    """Create each workload from the same seed, so that it does not depend on the selection."""
    for create_workload, (set_count, *sizes) in specifications:
        torch.manual_seed(options.seed)
        yield create_workload(min(set_count, options.max_set_count), *sizes)


def run_benchmark(options: Namespace) -> None:
    """Print the tables of target shapes and held-out shapes for each of ``options.dtypes``."""
    groups = {
        "target shapes (B, N, d, m)": [(create_tokens, SHAPES[i]) for i in options.shapes],
        "held-out shapes": HELD_OUT_WORKLOADS[: options.held_out_count],
    }
    for dtype_name in options.dtypes:
        for title, specifications in groups.items():
            if specifications:
                print(f"\nPooling, forward and backward, {dtype_name}: {title}", flush=True)
                workloads = generate_workloads(specifications, options)
                table(HEADER, generate_rows(workloads, getattr(torch, dtype_name), options))
