"""Open scikit-learn's digits, or a data set of torchvision's, by name."""

import hashlib
import inspect
import tempfile
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from torch import Tensor
from torchvision import datasets

from .images import DatasetImages, Images, TensorImages
from .jitter import Jitter
from .pictures import Style

DIGITS = {"digits": Jitter(), "shifted_digits": Jitter(canvas=32, scale=(1.0, 2.0), shift=1.0)}
TEST_SPLITS = {"Imagenette": "val", "ImageNet": "val", "Places365": "val"}


def digits(name: str, style: Style) -> Images:
    """One of ``DIGITS``."""
    from sklearn.datasets import load_digits

    pixels, labels = load_digits(return_X_y=True)
    images = torch.from_numpy(pixels / 16).float().view(-1, 1, 8, 8)
    moved = DIGITS[name](images, Jitter.draw(len(images), seed=0))
    return TensorImages(style, moved[:, 0], torch.from_numpy(labels).long(), list("0123456789"))


def _choices(kind: Any, options: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The arguments that open each part. Options that choose a part leave only that one."""
    accepted = inspect.signature(kind).parameters
    if "train" in accepted or issubclass(kind, datasets.MNIST):
        if options.keys() & {"train", "what"}:
            return {"train": {}}
        return {"train": {"train": True}, "test": {"train": False}}
    if "split" in accepted and "split" not in options:
        return {"train": {}, "test": {"split": TEST_SPLITS.get(kind.__name__, "test")}}
    return {"train": {}}


def _opened(kind: Any, root: Path, options: dict[str, Any]) -> Any:
    if "download" in inspect.signature(kind).parameters or issubclass(kind, datasets.MNIST):
        options = {"download": True} | options
    key = hashlib.sha256(f"{Path.home()} {root.resolve()}".encode()).hexdigest()[:16]
    try:
        with FileLock(Path(tempfile.gettempdir(), f"torch_lot-{key}.lock")):  # root may be shared
            return kind(root=str(root), **options)
    except TypeError as error:
        raise ValueError(f"The options do not suit {kind.__name__}: {error}") from error
    except (RuntimeError, OSError) as error:
        is_mnist = issubclass(kind, datasets.MNIST)
        listed = is_mnist and isinstance(kind.resources, list)
        files = ", ".join(file for file, *_ in kind.resources) if listed else "its files"
        folder = root / kind.__name__ / "raw" if is_mnist else root
        raise FileNotFoundError(
            f"Could not find or download {kind.__name__}. Put {files} in {folder.resolve()}, or "
            f"set the data's root to where they are. The cause: {error}"
        ) from error


def torchvision_parts(name: str, root: Path, options: dict[str, Any]) -> dict[str, Any]:
    """torchvision's own objects: the ``"train"`` part, and the ``"test"`` part if there is one."""
    kind: Any = getattr(datasets, name, None) if name in datasets.__all__ else None
    if not hasattr(kind, "__getitem__"):
        raise ValueError(
            'dataset must be "digits", "shifted_digits", "ImageFolder", "Tables" or the name of a '
            f'class in torchvision.datasets, such as "MNIST" or "FashionMNIST", not {name!r}.'
        )
    choices = _choices(kind, options)
    return {part: _opened(kind, root, choice | options) for part, choice in choices.items()}


def _labels(dataset: Any, relabel: Any) -> Tensor:
    listed = (getattr(dataset, name, None) for name in ("targets", "labels", "y"))
    labels: Any = next((each for each in listed if each is not None), None)
    if labels is None:
        labels = [dataset[row][1] for row in range(len(dataset))]
    elif isinstance(dataset, datasets.QMNIST):  # the other columns describe the writer
        labels = labels[:, 0]
    try:
        labels = torch.as_tensor(labels).tolist()
        return torch.tensor([int(relabel(y) if relabel and y >= 0 else y) for y in labels])
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{type(dataset).__name__} needs one class for each image.") from error


def _classes(dataset: Any) -> list[str]:
    names = getattr(dataset, "classes", None) or getattr(dataset, "categories", ())
    return [str(name[0] if isinstance(name, tuple) else name) for name in names]


def torchvision_sources(
    name: str, root: Path, options: dict[str, Any], style: Style
) -> dict[str, Images]:
    """The same parts as sources. ``transform`` and ``target_transform`` are applied here."""
    options, sources = dict(options), dict[str, Images]()
    transform, relabel = options.pop("transform", None), options.pop("target_transform", None)
    if not all(each is None or callable(each) for each in (transform, relabel)):
        raise ValueError("A transform among the options must be callable. Use --data.transform.")
    for part, dataset in torchvision_parts(name, root, options).items():
        labels = _labels(dataset, relabel)
        classes = [] if relabel else _classes(dataset)
        classes = classes or [str(label) for label in range(int(labels.max()) + 1)]
        if isinstance(dataset, datasets.MNIST) and transform is None:
            sources[part] = TensorImages(style, dataset.data, labels, classes)
        else:
            sources[part] = DatasetImages(style, dataset, labels, classes, transform)
            sources[part].wild = name == "Omniglot"  # ink on paper
    return sources
