"""A data module for images: torchvision's data sets, or a folder of one's own."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ..datasets import catalogue
from ..datasets.folders import list_parts
from ..datasets.formats import SUFFIXES
from ..datasets.images import FileImages, Images
from ..datasets.jitter import Jitter
from ..datasets.labels import label_parts
from ..datasets.pictures import Style
from ..datasets.reading import ImageReader, has_backgrounds, has_dark_objects
from ..nn.moments.store import BUDGET
from . import format1
from .sourced import SourcedDataModule

Transform = nn.Module | Callable[[Tensor], Tensor]


class ImageDataModule(SourcedDataModule):
    """Images from torchvision, from a folder, or scikit-learn's digits, which need no download.

    Args:
        dataset: ``"shifted_digits"``, ``"digits"``, ``"ImageFolder"``, or the name of a class in
            ``torchvision.datasets``, such as ``"MNIST"``. The command line also takes ``"Tables"``.
        root: Where the data is, or is downloaded to. A folder holds a subfolder for each class,
            either directly or under ``train``, ``test`` and perhaps ``val``; or has ``labels``.
        options: More arguments for the torchvision class. If they choose one part of the data
            set, the splits are all made from that part.
        classes: The classes to keep, by name; the first becomes 0. All by default. Where no name
            is a number, a number is a class's label.
        per_class: The most training images of each class. Validation images are not limited.
        test_per_class: The most test images of each class.
        val_share: The share of the training samples that is held out for validation.
        test_share: The share held out for testing, if the data set has no test part.
        channels: 1 for grey, 3 for colour.
        invert: True gives the mass to dark pixels, and False to bright ones. By default each
            picture decides as its background is taken off; otherwise bright pixels have it.
        size: Resize every image to this side.
        canvas: The side of a larger, blank image to place each one on.
        scale: The range of a random scaling.
        shift: The size of a random shift, as a share of the free room on the canvas.
        redraw: Draw new shifts and scalings in each training epoch, rather than once.
        predict_split: The split to predict: ``"train"``, ``"val"``, ``"test"``, with which go the
            samples that have no label, or ``"all"``, which is the whole data set (its training
            part, if it has two).
        batch_size: Samples in a batch: 128 images or 32 tables by default, or fewer large ones.
        num_workers: Processes that load them.
        seed: For the splits, shifts and scalings.
        remove_background: Whether to apply :class:`~torch_lot.transforms.RemoveBackground`. By
            default a folder's pictures get it, unless they are photographs without a background.
        transform: The last step for every image: it takes floats ``(C, *grid)``. It may be random,
            so the training images are then embedded in each epoch.
        augment: The same, after it, for training images alone.
        labels: A CSV file whose first column names the samples, in place of class folders.
        label_column: The column of labels, if there are several.
        task: ``"classification"`` or ``"regression"``. By default the model decides, or else the
            labels do: fractions, or numbers that mostly differ, mean regression.
        cache_bytes: The memory for a split's embeddings. More go to a temporary file.
    """

    sources: dict[str, Images]  # type: ignore[assignment]
    _derived = (*SourcedDataModule._derived, "removes_background")
    _signed = False

    def __init__(
        self,
        dataset: str = "shifted_digits",
        root: str = "data",
        options: dict[str, Any] | None = None,
        classes: list[int | str] | None = None,
        per_class: int | None = None,
        test_per_class: int | None = None,
        val_share: float = 0.1,
        test_share: float = 0.2,
        channels: int = 1,
        invert: bool | None = None,
        size: int | None = None,
        canvas: int | None = None,
        scale: tuple[float, float] = (1.0, 1.0),
        shift: float = 0.0,
        redraw: bool = False,
        predict_split: str = "test",
        batch_size: int | None = None,
        num_workers: int = 0,
        seed: int = 0,
        remove_background: bool | None = None,
        transform: Transform | None = None,
        augment: Transform | None = None,
        labels: str | None = None,
        label_column: str | None = None,
        task: str = "auto",
        cache_bytes: int = BUDGET,
    ) -> None:
        super().__init__(batch_size, num_workers, cache_bytes)
        self.options, self.transform, self.augment = dict(options or {}), transform, augment
        # A checkpoint holds plain values alone, so that it opens with weights_only=True.
        options = options and {name: each for name, each in options.items() if not callable(each)}
        root, labels = str(root), labels and str(labels)
        self.save_hyperparameters(ignore=["transform", "augment"], logger=False)
        self._start()
        if self.options and dataset in (*catalogue.DIGITS, "ImageFolder"):
            raise ValueError(f"options are for torchvision's classes, not for {dataset!r}.")
        if self._has_label_table() and dataset != "ImageFolder":
            raise ValueError(f'labels are for "ImageFolder" and "Tables", not for {dataset!r}.')
        self.style = Style(channels, invert, size)
        self.jitter = Jitter(canvas, (scale[0], scale[1]), shift)
        if redraw and self.jitter == Jitter():
            raise ValueError("redraw needs a scale or a shift to draw.")
        changes = redraw or augment is not None or self._transforms()
        self.fixed = {"val"} if changes else {"train", "val"}

    def prepare_data(self) -> None:
        """Lightning's hook: download what is missing."""
        _ = self.sources

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Lightning's hook."""
        super().load_state_dict(format1.data_state(state))

    def keep_signs(self) -> None:
        """Serve the values as they are, for a model with ``signed=True``."""
        if self.hparams["remove_background"] or self.hparams["invert"]:
            raise ValueError("remove_background and invert would lose the signs that signed keeps.")
        self._signed = True
        self._forget()

    @cached_property
    def removes_background(self) -> bool:
        """Whether the pictures have their backgrounds taken off."""
        if (given := self.hparams["remove_background"]) is not None:
            return given
        if self._signed or not self.sources["train"].wild:
            return False
        trained = self._trained.get("background")
        return self._have_backgrounds() if trained is None else trained

    def _have_backgrounds(self, if_unchanged: bool = False) -> bool:
        return has_backgrounds(self.sources["train"], self._probed_rows(), if_unchanged)

    def _probed_rows(self) -> Tensor:
        rows = self._rows("train")
        return rows if len(rows) else self._rows("all")

    def _learned(self) -> dict[str, Any]:
        """A model of clean pictures, such as MNIST's, wants other pictures cleaned."""
        decided = self.hparams["remove_background"] is not None or self.sources["train"].wild
        background = self.removes_background if decided else self._have_backgrounds(True)
        return {"background": background, "transformed": self._transforms(), "units": self._units()}

    def _units(self) -> str:
        example = self.sources["train"].example
        return f"{example.values.dim() - 1}-D {'millimetres' if example.extent else 'pixels'}"

    def _check_against_training(self) -> None:
        if self._trained.get("transformed") and not self._transforms():
            raise ValueError("The model was trained with a transform: give the data the same one.")
        if "units" in self._trained and (units := self._trained["units"]) != self._units():
            raise ValueError(
                f"The model was trained on {units}, but this data is in {self._units()}."
            )

    def _transforms(self) -> bool:
        return self.transform is not None or self.options.get("transform") is not None

    def _open(self, root: Path) -> dict[str, Any]:
        name = self.hparams["dataset"]
        if name in catalogue.DIGITS:
            return {"train": catalogue.digits(name, self.style)}
        if name != "ImageFolder":
            return catalogue.torchvision_sources(name, root, self.options, self.style)
        path = self._labels_file(root)
        parts = list_parts(root, SUFFIXES, but=path)
        labels = label_parts(parts, path, self.hparams["label_column"])
        return {part: FileImages(self.style, each, *labels[part]) for part, each in parts.items()}

    def _known(self) -> dict[str, Tensor]:
        if "files" in self._trained:
            return format1.marks(self._trained["files"], self.sources["train"])
        return super()._known()

    def _reader(self, split: str, part: str) -> ImageReader:
        self._check_against_training()
        source, training = self.sources[part], split == "train" and self._fitting
        seed = self.hparams["seed"] + list(self.sources).index(part)
        draws = None if training and self.hparams["redraw"] else Jitter.draw(len(source), seed)
        steps = [self.transform, self.augment if training else None]
        transforms = [step for step in steps if step is not None]
        return ImageReader(source, self.removes_background, transforms, self.jitter, draws)

    def grid(self) -> list[int]:
        """The pixels along each axis of an image."""
        x = self.example()
        return list(
            x.shape[2:] if isinstance(x, Tensor) else self.sources["train"].example.values.shape[1:]
        )

    def is_inverted(self) -> bool:
        """Whether the mass is where the training pictures are dark, as with ink."""
        source, invert = self.sources["train"], self.hparams["invert"]
        if invert is not None or not self.removes_background:
            return bool(invert)
        return has_dark_objects(source, self._probed_rows())

    def _default_batch_size(self) -> int:
        example = self.sources["train"].example.values
        return self._batch_size(
            128, max(example.numel(), len(example) * (self.jitter.canvas or 0) ** 2)
        )

    def __str__(self) -> str:
        note = " Backgrounds are taken off." * self.removes_background
        undecided = self.hparams["remove_background"] is None and not self._signed
        if not note and self.sources["train"].wild and undecided:
            note = " Backgrounds are left on" + (
                ", as in training."
                if self._trained and not self._fitting
                else ": they are not plain."
            )
        return super().__str__() + note
