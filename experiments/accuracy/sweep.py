"""Hold the layer, at its defaults and in float32, against the oracle."""

import sys
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from unittest.mock import patch

import torch
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from experiments.accuracy.oracle import Inputs, Truth, standard, truth
from experiments.accuracy.problems import problem
from experiments.benchmarks.measure import percent
from experiments.common import arguments, table
from torch_lot import ConvergenceWarning, Measures
from torch_lot.functional import lot_embedding
from torch_lot.ops import execution

BOUNDS = {"map": 0.01, **dict.fromkeys(Inputs._fields, 0.02), "kink": 0.02}
WEAKEST = 1e-9  # a link under this share of a point's weight is a kink
NOTHING = 1e-5  # of a gradient's usual size; 2% of this is float32's rounding


# The backward pass computes only what the inputs need, so each gradient is also requested alone.
ALL_REQUESTS = *zip(Inputs._fields), Inputs._fields
# The CUDA kernels have two forms of the backward pass, and no gradient for the reference's weights.
KERNEL_REQUESTS = ("points", "blur"), ("points", "weights", "reference_points", "blur")


def compute_results(
    given: Inputs, slope: Tensor, requests: Sequence[Sequence[str]], device: str
) -> Iterator[tuple[Tensor, dict[str, Tensor]]]:
    """Yield the layer's features and gradients for each list of input names, on the CPU."""
    for names in requests:
        leaves = {k: x.clone().requires_grad_(k in names) for k, x in given._asdict().items()}
        x, a, y, b, blur = (leaf.cuda() if device == "cuda" else leaf for leaf in leaves.values())
        reference, backend = Measures(y[None], b[None]), "auto" if device == "cpu" else "fused"
        features = lot_embedding(x[None], reference, a[None], blur=blur, backend=backend).cpu()
        inputs = [leaves[name] for name in names]
        gradients = torch.autograd.grad(features, inputs, slope.view(1, -1))
        yield features.detach().view_as(slope), dict(zip(names, gradients, strict=True))


@contextmanager
def use_kernels_alone(device: str) -> Iterator[None]:
    """Read no status, as in a CUDA graph, so that a row that the kernels fail is NaN."""
    with ExitStack() as stack:
        stack.enter_context(patch.object(execution, "is_capturing_graph", lambda: True))
        if device == "interpreter":
            from experiments.emulation.interpreter import interpret_cpu_solves

            stack.enter_context(interpret_cpu_solves())
        yield


def floors(given: Inputs, slope: Tensor, true: Truth) -> dict[str, Tensor]:
    """The least size that each gradient's error is measured against.

    The blur's is one number, which a random slope can bring near zero, so its RMS over slopes is
    used. A plan that its marginals alone decide has no gradients by the reference or the blur.
    """
    x, a, y, b, blur = (each.double() for each in given)
    scale, reference_scale = standard(x, a / a.sum())[1], standard(y, b / b.sum())[1]
    nothing = NOTHING * (slope * b.sqrt()[:, None]).norm() * scale
    wider = truth(given._replace(blur=blur * 1.001), slope).maps
    by_blur = ((wider - true.maps) * b.sqrt()[:, None]).norm() / (0.001 * blur)
    return {"reference_points": nothing / reference_scale, "blur": by_blur.maximum(nothing / blur)}


def kink_excess(given: Inputs, slope: Tensor, groups: Tensor, gradient: Tensor) -> float:
    """How far the derivative by each group's weight lies outside those on the kink's sides."""
    b = given.reference_weights.double()
    moves = b * (groups == groups.unique()[:16, None])
    steps = torch.cat([moves, -moves, torch.randn(24, len(moves)).double() @ moves]) * 1e-6
    sides = torch.stack(
        [
            truth(given._replace(reference_weights=b + move), slope).gradients.reference_weights
            for move in steps
        ]
    )
    (low, high), value = (sides @ moves.T).aminmax(dim=0), moves @ gradient.double()
    return float(torch.maximum(low - value, value - high).max() / (sides * b).norm(dim=1).max())


def errors(given: Inputs, slope: Tensor, device: str = "cpu") -> dict[str, float]:
    """The map's error over the target's RMS radius, and each gradient's relative error."""
    true = truth(given, slope)
    x, a, b = given.points.double(), given.weights / given.weights.sum(), given.reference_weights
    radius = (a.double() @ (x - a.double() @ x).square().sum(1)).sqrt()
    visible = true.links > WEAKEST * torch.minimum(b, b[:, None])
    count, groups = connected_components(visible.numpy(), directed=False)
    least, result = floors(given, slope, true), defaultdict(float)
    with nullcontext() if device == "cpu" else use_kernels_alone(device):
        requests = ALL_REQUESTS if device == "cpu" else KERNEL_REQUESTS
        results = list(compute_results(given, slope, requests, device))
    for features, gradients in results:
        error = (features - true.maps * b.sqrt()[:, None]).norm() / radius
        result["map"] = max(result["map"], float(error.nan_to_num(torch.inf)))
        for name, gradient in gradients.items():
            expected = getattr(true.gradients, name)
            if not gradient.isfinite().all():  # also at a kink
                result[name] = torch.inf
            if count == 1 or "weights" not in name:
                error = (gradient - expected).norm() / max(expected.norm(), least.get(name, 0))
                result[name] = max(result[name], float(error.nan_to_num(torch.inf)))
    if count > 1 and device == "cpu":
        result["kink"] = kink_excess(
            given, slope, torch.tensor(groups), gradients["reference_weights"]
        )
    return result


def main(argv: Sequence[str] | None = None) -> list[tuple[int, str, float]]:
    """Print the worst errors by kind of problem, and every miss; return the misses.

    ``--device cuda`` tests the CUDA kernels alone, and ``--device interpreter`` does so without a
    GPU, given ``TRITON_INTERPRET=1``.
    """
    given = arguments(__doc__, argv, problems=2000, device="cpu")
    by_kind, misses = defaultdict(list), []
    for seed in range(given.seed, given.seed + given.problems):
        kinds, inputs, slope = problem(seed)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", ConvergenceWarning)
            result = errors(inputs, slope, given.device)
        own = [(seed, name, error) for name, error in result.items() if not error <= BOUNDS[name]]
        own += [
            (seed, str(each.message), 1.0) for each in caught if each.category is ConvergenceWarning
        ]
        if own:
            print("Miss:", own, kinds, flush=True)
        misses += own
        for kind in (f"{kinds['points']} points", f"{kinds['reference']} reference", "all"):
            by_kind[kind].append(result)
    names = [name for name in BOUNDS if any(name in result for result in by_kind["all"])]
    rows = (
        [kind, len(results), *(percent(max(x.get(name, 0.0) for x in results)) for name in names)]
        for kind, results in sorted(by_kind.items(), key=lambda item: item[0].split()[-1])
    )
    table(["Worst error", "Problems", *(name.replace("_", " ") for name in names)], rows)
    kink_count = sum("weights" not in result for result in by_kind["all"])
    print(f"\n{kink_count} had a kink. Misses: {len(misses)}.")
    return misses


if __name__ == "__main__":
    sys.exit(bool(main()))
