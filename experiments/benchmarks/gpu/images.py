"""``LOTEmbedding``'s throughput on MNIST, and that of other solvers at equal error."""

import math
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from experiments.benchmarks.gpu import peers
from experiments.benchmarks.gpu.accuracy import (
    compute_relative_error,
    format_max_error,
    solve_oracle,
)
from experiments.benchmarks.gpu.search import measure_peer
from experiments.benchmarks.gpu.timing import (
    Measurement,
    create_step,
    describe_exception,
    measure_steps,
)
from experiments.benchmarks.measure import duration
from experiments.common import mnist, table
from torch_lot import LOTEmbedding, references

REFERENCE_SIZE = 70
MODES = ("eager", "captured")
FORWARD, BACKWARD = "forward, uint8", "with pixel gradients, float32"


@dataclass(frozen=True)
class Oracle:
    """Converged float64 results for the first ``k`` images.

    Attributes:
        maps: ``(k, m, 2)``.
        pixel_gradients: ``(k, 1, H, W)``.
        radii: ``(k,)``, each image's RMS distance from its centroid.
    """

    maps: Tensor
    pixel_gradients: Tensor
    radii: Tensor

    def compute_map_error(self, maps: Any) -> float:
        """Compute the mean over images of the RMS error of ``maps`` divided by the radius.

        ``maps`` ``(B, m, 2)`` is a tensor or a JAX array. The mean covers the first ``k`` images,
        and is NaN if the map of any image is not finite.
        """
        if not isinstance(maps, Tensor):
            maps = torch.from_numpy(np.array(maps)).to(self.maps.device)
        if not maps.isfinite().all():
            return math.nan
        count = min(len(maps), len(self.maps))
        distances = (maps[:count] - self.maps[:count]).square().sum(2).mean(1).sqrt()
        return (distances / self.radii[:count]).mean().item()


def convert_to_maps(features: Tensor) -> Tensor:
    """Convert features ``(B, 2 m)`` to maps ``(B, m, 2)``, for uniform reference weights."""
    return features.unflatten(1, (REFERENCE_SIZE, 2)) * REFERENCE_SIZE**0.5


def create_oracle(
    layer: LOTEmbedding, pixels: Tensor, cotangent: Tensor, device: torch.device
) -> Oracle:
    """Solve ``pixels`` ``(k, 1, H, W)`` on ``device``, with ``cotangent`` ``(k, 2 m)``."""
    expected = solve_oracle(layer, pixels, cotangent, device)
    problem = peers.create_problem(pixels, layer)
    centered = problem.points - problem.weights[:, None] @ problem.points
    radii = (problem.weights * centered.square().sum(2)).sum(1).sqrt()
    return Oracle(convert_to_maps(expected["output"]), expected["input"], radii)


def format_layer_row(name: str, batch_size: int, result: Measurement, oracle: Oracle) -> list[str]:
    """Format a step's throughput in each mode, and its errors in the less accurate mode."""
    row = [f"{batch_size:,}", name]
    for mode in MODES:
        if seconds := result.seconds.get(mode):
            row.append(f"{batch_size / seconds:,.0f} ({duration(seconds)})")
        else:
            row.append(result.failures.get(mode, "-"))
    outputs, expected_gradients = result.outputs.values(), oracle.pixel_gradients[:batch_size]
    map_errors = [oracle.compute_map_error(convert_to_maps(each["output"])) for each in outputs]
    gradient_errors = [
        compute_relative_error(each["input"], expected_gradients)
        for each in outputs
        if "input" in each
    ]
    return row + [format_max_error(each) if each else "-" for each in (map_errors, gradient_errors)]


def generate_peer_rows(
    problem: peers.Problem,
    ours: Measurement,
    oracle: Oracle,
    target_error: float,
    options: Namespace,
) -> Iterator[list[str]]:
    """Yield a row for each selected peer, then the fastest that reaches ``target_error``."""
    qualified_rows = {}
    for peer in (peer for peer in peers.PEERS if peer.library in options.peers):
        try:
            result = measure_peer(
                peer,
                problem,
                oracle.compute_map_error,
                search_row_count=len(oracle.maps),
                target_error=target_error,
                max_iterations=options.max_iterations,
                timeout=options.search_timeout,
            )
            failure = "discarded: non-finite maps"
        except Exception as error:
            result, failure = None, describe_exception(error)
        if result is None:
            yield [peer.name, failure, *["-"] * 4]
            continue
        reaches_target = result.error <= target_error
        speedups = (
            f"{result.seconds / ours.seconds[mode]:.1f}x" if mode in ours.seconds else "-"
            for mode in MODES
        )
        setting = peer.describe_setting(problem.blur, result.iteration_count)
        row = [
            peer.name,
            setting + (" (search timed out)" if result.search_timed_out else ""),
            f"{len(problem.points) / result.seconds:,.0f} ({duration(result.seconds)})",
            format_max_error([result.error]) + ("" if reaches_target else " (above ours)"),
            *speedups,
        ]
        if reaches_target:
            qualified_rows[result.seconds] = row
        yield row
    if qualified_rows:
        name, *cells = qualified_rows[min(qualified_rows)]
        yield [f"Fastest at equal error: {name}", *cells]


def run_benchmark(options: Namespace) -> None:
    """Print our throughput at each batch size, then the peers' at the largest."""
    torch.manual_seed(options.seed)
    device, max_batch_size = options.device, max(options.batch_sizes)
    pixels = mnist(options.root)[0][:max_batch_size].to(device)
    if len(pixels) < max_batch_size:
        raise ValueError(f"--batch-sizes must be at most {len(pixels)}, got {max_batch_size}.")
    images = (pixels * 255).round().to(torch.uint8)
    layer = LOTEmbedding(references.gaussian(REFERENCE_SIZE), backend=options.backend).to(device)
    cotangent = torch.randn(max_batch_size, layer.out_features).to(device)
    rows = slice(options.oracle_image_count)
    oracle = create_oracle(layer, pixels[rows], cotangent[rows], options.oracle_device)
    forward_results = {}

    def generate_layer_rows() -> Iterator[list[str]]:
        for size in options.batch_sizes:
            factories = {
                FORWARD: partial(create_step, layer, images[:size], None),
                BACKWARD: partial(create_step, layer, pixels[:size], cotangent[:size]),
            }
            results = measure_steps(factories, options.budget, device)
            forward_results[size] = results[FORWARD]
            for name, result in results.items():
                yield format_layer_row(name, size, result, oracle)

    print(
        f"\nMNIST, {REFERENCE_SIZE} reference points, blur {layer.blur:.3g}; "
        f"errors on the first {len(oracle.maps)} images",
        flush=True,
    )
    throughputs = [f"Images/s, {mode}" for mode in MODES]
    table(["Batch", "Step", *throughputs, "Map error", "Gradient error"], generate_layer_rows())

    ours = forward_results[max_batch_size]
    if "none" in options.peers or not ours.outputs:
        return
    target_error = oracle.compute_map_error(convert_to_maps(ours.outputs["eager"]["output"]))
    if math.isnan(target_error):
        print("\nSkipped the peers: our maps are not finite.", flush=True)
        return
    peers.configure_environment()
    problem = peers.create_problem(images, layer)
    print(
        f"\nPeers on {max_batch_size:,} clouds padded to {problem.points.shape[1]} points, "
        f"at our map error of {format_max_error([target_error])}",
        flush=True,
    )
    speedups = [f"Our speed-up, {mode}" for mode in MODES]
    table(
        ["Solver", "Setting", "Images/s", "Map error", *speedups],
        generate_peer_rows(problem, ours, oracle, target_error, options),
    )
