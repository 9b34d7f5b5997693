"""Find the files of a data set, in folders as people really keep them."""

import os
import re
from pathlib import Path
from typing import NamedTuple

PARTS = {"train": "train|training", "val": "val|valid|validation", "test": "test|testing"}
HIDDEN = (".", "__MACOSX", "~$")
CLUTTER = ("thumbs.db", "desktop.ini")


class Listing(NamedTuple):
    """The files under a folder, by their paths from the data set's root."""

    root: Path
    names: list[str]
    folders: list[str | None]  # the subfolder that each is in, which names its class
    skipped: list[str]


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.name.startswith(HIDDEN)


def _raise(error: OSError) -> None:
    raise error


def _listing(root: Path, top: Path, suffixes: tuple[str, ...], but: Path | None) -> Listing:
    found = []
    for place, folders, files in os.walk(top, onerror=_raise, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(HIDDEN)]
        found.append((Path(place).relative_to(top).parts, sorted(files)))
    listing = Listing(root, [], [], [])
    for steps, files in sorted(found):
        folder = top.joinpath(*steps)
        prefix = "".join(f"{step}/" for step in folder.relative_to(root).parts)
        for file in files:
            if file.startswith(HIDDEN) or file.lower() in CLUTTER:
                continue
            if but is not None and file.lower() == but.name.lower() and but.samefile(folder / file):
                continue
            if file.lower().endswith(suffixes):
                listing.names.append(prefix + file)
                listing.folders.append(steps[0] if steps else None)
            else:
                listing.skipped.append(prefix + file)
    return listing


def find_parts(root: Path) -> dict[str, Path]:
    """The folders of any parts, such as ``train``, ``seg_test`` or ``Validation``."""
    folders = [path for path in sorted(root.iterdir()) if _is_folder(path)] if root.is_dir() else []
    found = {
        part: [
            path for path in folders if re.search(rf"(^|[ _-])({word})([ _-]|$)", path.name, re.I)
        ]
        for part, word in PARTS.items()
    }
    nested = any(map(_is_folder, found["train"][0].iterdir())) if found["train"] else False
    if not found["train"] or not (nested or sum(map(len, found.values())) == len(folders)):
        return {}  # a class may be called train
    for part, paths in found.items():
        if len(paths) > 1:
            raise ValueError(f"{paths[0]} and {paths[1]} may both be the {part} part: keep one.")
    return {part: paths[0] for part, paths in found.items() if paths}


def list_parts(
    root: Path, suffixes: tuple[str, ...], but: Path | None = None
) -> dict[str, Listing]:
    """The parts under ``root``, or else ``root`` as the training part. It may be a single file.

    Hidden files and folders are passed over, and so is the file ``but``.
    """
    if root.is_file():
        return {"train": Listing(root.parent, [root.name], [None], [])}
    tops = find_parts(root) or {"train": root}
    parts = {name: _listing(root, top, suffixes, but) for name, top in tops.items()}
    if not (train := parts["train"]).names:
        others = f" It has {train.skipped[0]}, which is none of them." if train.skipped else ""
        raise FileNotFoundError(
            f"{tops['train']} has no file that ends in {', '.join(suffixes)}.{others}"
        )
    return {name: listing for name, listing in parts.items() if listing.names}


def holds(root: Path, suffixes: tuple[str, ...]) -> bool:
    """Whether this is such a file, or a folder that such files lie directly in."""
    paths = root.iterdir() if root.is_dir() else [root]
    return any(path.name.lower().endswith(suffixes) for path in paths)
