"""Check the CUDA kernels without a GPU.

Triton chooses between its interpreter and its compiler when it is imported, so each check runs in
its own process.
"""

import os
import subprocess
import sys
from argparse import Namespace

CHECKS = ("counts", "resources", "fit", "sweep")


def run_checks(options: Namespace) -> list[str]:
    """Run ``options.checks``, and return the names of those that failed."""
    problems = "--problems", options.problems, "--seed", options.seed
    commands = {
        "counts": [f"{__name__}.counts"],
        "fit": [f"{__name__}.fit", "--root", options.root, "--digits", options.digits],
        "sweep": ["experiments.accuracy.sweep", "--device", "interpreter", *problems],
        "resources": [f"{__name__}.resources", "--architectures", *options.architectures],
    }
    failures = []
    for name in options.checks:
        environment = os.environ | {"TRITON_INTERPRET": str(int(name != "resources"))}
        command = [sys.executable, "-m", *map(str, commands[name])]
        if subprocess.run(command, env=environment, check=False).returncode:
            failures.append(name)
    return failures
