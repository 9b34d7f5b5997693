"""The ``torch-lot`` command."""

import logging
import os
import sys
import warnings
from collections.abc import Sequence

from lightning.pytorch import seed_everything
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from .figures import check_cmap
from .fit import fit
from .options import parse
from .pga import pga
from .use import evaluate, predict

COMMANDS = {"fit": fit, "validate": evaluate, "test": evaluate, "predict": predict, "pga": pga}
# Warnings that do not apply here, or that the summary repeats.
NOISE = (
    "does not have many workers",
    "smaller than the logging interval",
    "`tensorboardX` has been removed",
    "dirpath has changed",
    "callbacks used to create the checkpoint",
    "DistributedSampler` during `trainer",
    "LeafSpec",
    "are copies of training samples",
)


def _matters(record: logging.LogRecord) -> bool:
    return record.levelno > logging.INFO


def main(args: Sequence[str] | None = None) -> None:
    """Run the command. Bad input ends with its message; ``TORCH_LOT_DEBUG=1`` adds a traceback."""
    warnings.filterwarnings("ignore", f".*({'|'.join(NOISE)})")
    for package in ("pytorch", "fabric"):
        logging.getLogger(f"lightning.{package}.utilities.rank_zero").addFilter(_matters)
    options = parse(sys.argv[1:] if args is None else args)
    try:
        if (seed := options.config.seed_everything) is not False:
            seed_everything(None if seed is True else seed, workers=True, verbose=False)
        check_cmap(options.config.cmap)
        COMMANDS[options.command](options)
    except (ValueError, OSError, FloatingPointError, MisconfigurationException) as error:
        if os.environ.get("TORCH_LOT_DEBUG"):
            raise
        unnamed = isinstance(error, OSError) and error.errno and not error.filename
        cause = f"{error}: {options.destination()}" if unnamed else str(error)
        sys.exit(" ".join([f"torch-lot: error: {cause}", *getattr(error, "__notes__", ())]))
