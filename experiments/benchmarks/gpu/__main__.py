"""Time LOTPool against attention, and LOTEmbedding against other OT solvers, on a GPU."""

import sys
import time
from collections.abc import Sequence

import torch

from experiments.benchmarks.gpu import images, offline, pooling
from experiments.common import arguments

PARTS = {"pooling": pooling.run_benchmark, "images": images.run_benchmark}
DTYPES = ("float32", "bfloat16", "float16")


def main(argv: Sequence[str] | None = None) -> None:
    """Print the tables of ``--parts``. ``--device cpu`` runs everything except graph capture.

    ``--offline`` needs no GPU. It runs ``--checks``, and exits with an error if any fails.
    """
    options = arguments(
        __doc__,
        argv,
        parts=list(PARTS),
        device="cuda",
        backend="fused",
        oracle_device="",  # runs the float64 solves; empty means --device
        budget=0.15,  # seconds of timing for each step and mode
        dtypes=["float32"],
        shapes=list(range(len(pooling.SHAPES))),  # indices into pooling.SHAPES
        held_out_count=len(pooling.HELD_OUT_WORKLOADS),
        max_set_count=2**20,  # reduces the pooling batch sizes, for smoke tests
        oracle_set_count=16,
        batch_sizes=[64, 4096],
        oracle_image_count=512,
        peers=["geomloss", "pot", "ott"],  # "none" skips the comparison
        max_iterations=2048,
        search_timeout=5.0,  # seconds for each peer configuration, excluding compilation
        offline=False,
        checks=list(offline.CHECKS),
        problems=300,  # of the accuracy sweep
        digits=500,  # in the Lightning fit
        architectures=[80, 86, 90],
    )
    choices = {
        "parts": list(PARTS),
        "checks": list(offline.CHECKS),
        "dtypes": list(DTYPES),
        "shapes": list(range(len(pooling.SHAPES))),
        "peers": ["geomloss", "pot", "ott", "none"],
    }
    for name, allowed in choices.items():
        if invalid := [value for value in getattr(options, name) if value not in allowed]:
            sys.exit(f"--{name} must be among {allowed}, got {invalid}.")
    if options.offline:
        if failures := offline.run_checks(options):
            sys.exit(f"These offline checks failed: {failures}.")
        return
    options.device = torch.device(options.device)
    options.oracle_device = torch.device(options.oracle_device or options.device)
    device_name = str(options.device)
    if options.device.type == "cuda":
        if not torch.cuda.is_available():
            sys.exit("No CUDA device is available. Pass --device cpu to run without one.")
        if options.device.index is not None:
            torch.cuda.set_device(options.device)
        device_name = torch.cuda.get_device_name(options.device)
    precision = torch.get_float32_matmul_precision()
    print(f"{device_name}, torch {torch.__version__}, matmul precision {precision}", flush=True)
    for part in options.parts:
        start = time.perf_counter()
        PARTS[part](options)
        print(f"\nFinished {part} in {time.perf_counter() - start:.0f} s.", flush=True)


if __name__ == "__main__":
    # GeomLoss imports KeOps if it can, which compiles CUDA bindings. No part uses KeOps.
    sys.modules.setdefault("pykeops", None)
    main()
