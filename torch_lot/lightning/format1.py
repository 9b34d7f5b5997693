"""Bring what version 0.1.0 put in a checkpoint up to date."""

import hashlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..datasets.folders import HIDDEN
from ..datasets.source import Source

DATA = "ImageDataModule"  # Lightning keeps a data module's state under the name of its class


def data_state(state: dict[str, Any]) -> dict[str, Any]:
    """It held a fingerprint of each file's bytes, by split. Backgrounds were left on."""
    return {"files": state, "background": False} if "train" in state else state


def marks(files: dict[str, Tensor], source: Source) -> dict[str, Tensor]:
    """Today's fingerprints of those files."""
    if source.root is None:
        return {}
    rows = (source.labels >= 0).nonzero()[:, 0]
    contents = (Path(source.path(row)).read_bytes() for row in rows.tolist())
    old = [int.from_bytes(hashlib.sha256(each).digest()[:7]) for each in contents]
    found = {name: torch.isin(rows.new_tensor(old), each.cpu()) for name, each in files.items()}
    return {name: source.fingerprints(rows[members]) for name, members in found.items()}


def _folder_classes(wanted: list[int | str], root: Path) -> list[str]:
    """A number was a place among the sorted folders, even if the command line meant a name."""
    known = sorted(map(str, wanted))
    if root.is_dir():
        top = next((path for path in root.iterdir() if path.name.lower() == "train"), root)
        names = (path.name for path in top.iterdir() if path.is_dir())
        known = sorted(name for name in names if not name.startswith(HIDDEN))
    return [known[int(each)] if each in range(len(known)) else str(each) for each in wanted]


def upgrade(checkpoint: dict[str, Any]) -> None:
    """Add ``"trained_on"``, in place, if it is missing."""
    if "trained_on" in checkpoint:
        return
    given = checkpoint.get("datamodule_hyper_parameters", {})
    state, wanted = data_state(checkpoint.get(DATA, {})), given.get("classes")
    if given.get("dataset") == "ImageFolder":
        if wanted:
            given["classes"] = _folder_classes(wanted, Path(given["root"]).expanduser())
            state["classes"] = given["classes"]
    elif given:
        given["invert"] = given.get("invert") or None  # False was the default, and no choice
        if wanted and all(isinstance(each, str) for each in wanted):
            state["classes"] = wanted
    checkpoint["trained_on"] = state
    if state:
        checkpoint[DATA] = state
