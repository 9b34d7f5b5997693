"""Classes go by name. A name is text, and is never taken for a position."""

import re
import unicodedata
from collections.abc import Sequence

import torch
from torch import Tensor

from .source import UNKNOWN, Source


def same(name: str) -> str:
    """A name as it is compared. torchvision calls MNIST's 3 "3 - three"."""
    return re.sub(r"^(\d) - [a-z]+$", r"\1", unicodedata.normalize("NFC", name))


def resolve(wanted: Sequence[int | str], known: Sequence[str]) -> list[str]:
    """Names for the classes that were asked for.

    A number is the name that spells it. Only where no name is a number is it a place in ``known``.
    """
    names = {same(name): name for name in known}
    numbered = {int(name): names[name] for name in names if name.isdecimal()}
    found = []
    for each in wanted:
        if isinstance(each, str) or str(each) in names:
            found.append(names.get(same(str(each)), str(each)))
        elif numbered:
            found.append(numbered.get(each, str(each)))
        else:
            found.append(known[each] if 0 <= each < len(known) else str(each))
    if len(set(found)) < len(found):
        raise ValueError(f"The classes must be distinct, not {found}.")
    return found


def places(source: Source, classes: Sequence[str]) -> Tensor:
    """A source's labels as places in ``classes``, and ``UNKNOWN`` for the rest."""
    found = {same(name): place for place, name in enumerate(classes)}
    table = [found.get(same(name), UNKNOWN) for name in source.classes]
    return torch.tensor([*table, UNKNOWN])[source.labels]


def choose(
    sources: dict[str, Source],
    wanted: Sequence[int | str] | None,
    trained: list[str] | None,
    fitting: bool,
) -> list[str]:
    """The classes to keep, in the order of their labels. A trained model's keep their places."""
    known = sources["train"].classes
    present = {same(name) for source in sources.values() for name in source.classes}
    own = resolve(wanted, known) if wanted else list(known)
    if trained and not (fitting and (wanted or present - set(map(same, trained)))):
        renamed = len(own) == len(trained) and present.isdisjoint(map(same, trained))
        if wanted and renamed and present.issuperset(map(same, own)):
            return own
        differ = list(map(same, own)) != list(map(same, trained))
        if wanted and known and differ and not renamed and resolve(wanted, trained) != trained:
            raise ValueError(f"The checkpoint's classes are {trained}, not {own}.")
        return list(trained)
    strangers = (set(map(same, own)) if wanted else present) - set(map(same, known))
    if strangers and (fitting or not wanted):
        raise ValueError(
            f"{sorted(strangers)} have no training {sources['train'].noun}: add some, or set "
            f"classes to some of {known[:40]}."
        )
    return own
