"""The LOT embedding as a layer."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor, nn

from ..embedding import features, inputs
from ..embedding.default_blur import compute_default_blur
from ..embedding.transport import Transport, UnbalancedTransport
from ..measures import Measures, MeasuresLike, Storage, as_reference, signs
from ..measures.conversion import Extras
from ..measures.hosting import on_host
from ..measures.meshes import Origin
from ..measures.numerics import or_one
from ..measures.validation import check_measures, has_values
from ..ops import dispatch
from ..ops.arguments import OPTION_NAMES, SolveArguments
from ..ops.blur import compute_blur
from ..ops.scaling import compute_feature_scales
from ..solvers.settings import Settings
from .precise import Precise

FORMAT_1_BLUR = 0.1


def _checked(reference: Measures | Tensor) -> tuple[Tensor, Tensor]:
    """A copy of a reference's points, and its weights."""
    reference = as_reference(reference).detach()
    if has_values(reference.storage.points):
        check_measures(reference.storage, "Reference")
    return reference.points.clone(memory_format=torch.contiguous_format), reference.weights


class LOTEmbedding(Precise):
    """Embed images, clouds or sets as their optimal transport maps from a reference.

    The features are ``sqrt(b_j / R) * T_j`` in the order (channels, R, m, d), where the map ``T``
    sends reference point ``j``, of weight ``b_j``, to the mean of the points that it is coupled
    with. The Euclidean distance between embeddings is the LOT distance, in the data's units.
    The solver's settings can be read and changed later, as in ``layer.blur = 0.05``.
    ``state_dict`` holds the reference and the blur.

    Args:
        reference: ``Measures`` with a row for each of ``R`` references, or an ``(m, d)`` tensor.
            ``Measures.cat`` joins references that are ``Measures``.
        blur: The entropic blur, relative to each measure's mean distance from its centre.
            0 is exact transport; otherwise it is in [1e-6, 1e6]. By default it is 0.1, or less
            for a fine reference: 0.6 times the median gap between neighbouring points.
        learn_blur: Whether the blur is trained. It is then ``blur * exp(5 * blur_change)``, where
            the parameter ``blur_change`` starts at 0.
        backend: ``"auto"``, ``"fused"``, ``"geomloss"`` or ``"keops"``. It changes speed and
            memory, not the answer beyond ``tol``, and is not used with ``blur=0``.
        learnable: Whether the reference's points are a parameter.
        channels: The number of measures in a sample, such as 3 for RGB images.
        tol: The L1 error of the marginals that every solve must reach.
        max_iter: The number of iterations after which a solve gives up, with a warning.
        on_empty: What a measure without mass gives: ``"raise"`` or ``"zeros"``.
        log_mass: Whether to append the log of each channel's total weight, which normalising
            discards. Without weights that is its number of points. It is 0 for an empty measure.
        signed: Whether weights and pixels may be negative. A sample then has twice the measures,
            its channels' positive parts and then their negative ones, and their masses are
            appended. A part that is missing gives zeros, whatever ``on_empty`` says.

    Example:
        >>> from torch_lot import references
        >>> layer = LOTEmbedding(references.gaussian(70))
        >>> layer(torch.rand(8, 1, 28, 28)).shape
        torch.Size([8, 140])
    """

    _version = 2  # in the metadata of a state dict
    reference_points: Tensor
    reference_weights: Tensor
    base_blur: Tensor
    blur_change: Tensor | None
    signed = False  # for pickles that lack it
    reach: float | None = None  # these are for unbalanced transport
    keep_mass = False

    @on_host
    def __init__(
        self,
        reference: Measures | Tensor,
        *,
        blur: float | None = None,
        learn_blur: bool = False,
        backend: str = Settings.backend,
        learnable: bool = False,
        channels: int = Settings.channels,
        tol: float = Settings.tol,
        max_iter: int = Settings.max_iter,
        on_empty: str = Settings.on_empty,
        log_mass: bool = False,
        signed: bool = False,
    ) -> None:
        super().__init__()
        self.settings = Settings(Settings.blur, backend, channels, tol, max_iter, on_empty)
        features.check_mass_options(log_mass, signed)
        self.log_mass, self.signed = log_mass, signed
        if learnable and blur == 0:
            raise ValueError(
                "A learnable reference needs a positive blur: blur=0 has no gradient for it."
            )
        points, weights = _checked(reference)
        if learnable:
            self.reference_points = nn.Parameter(points)
        else:
            self.register_buffer("reference_points", points)
        self.register_buffer("reference_weights", weights)
        self.register_parameter(
            "blur_change", nn.Parameter(points.new_zeros(())) if learn_blur else None
        )
        self.blur = blur

    def __setattr__(self, name: str, value: Any) -> None:
        if name in OPTION_NAMES:
            name, value = "settings", replace(self.settings, **{name: value})
        if name in ("reach", "keep_mass"):
            self._check_unbalanced(name, value)
        if name == "blur":
            self._choose_blur(value)
        else:
            super().__setattr__(name, value)

    def _check_unbalanced(self, name: str, value: Any) -> None:
        raise ValueError(f"A LOTEmbedding has no {name}: use an UnbalancedEmbedding.")

    def __getattr__(self, name: str) -> Any:
        if name == "blur":
            return self._blur().item() if has_values(self.base_blur) else self.settings.blur
        if name in OPTION_NAMES:
            return getattr(self.settings, name)
        return nn.Module.__getattr__(self, name)

    def _get_tensor(self, name: str) -> Any:
        """Get a buffer or parameter faster than ``getattr``, whose first lookup fails."""
        if name in self._buffers:
            return self._buffers[name]
        return self._parameters[name] if name in self._parameters else getattr(self, name)

    def _blur(self) -> Tensor:
        return compute_blur(self.base_blur, self.blur_change)

    def _default_blur(self) -> float:
        found = compute_default_blur(
            self.reference_points.detach(), self.reference_weights.detach()
        )
        return found.item() if has_values(found) else Settings.blur

    def _note_blur(self, blur: float) -> None:
        """The settings hold the base blur too, so that choosing the method reads no tensor."""
        if blur == 0 and self.blur_change is not None:
            raise ValueError("learn_blur needs a positive blur to start from, not blur=0.")
        self.settings = replace(self.settings, blur=blur)

    def _choose_blur(self, given: float | None) -> None:
        """Start from a number, or from the reference's default. Which it was is remembered."""
        if isinstance(given, Tensor):
            raise TypeError("blur must be a number, not a tensor. To train it, use learn_blur.")
        points, blur = self.reference_points, self._default_blur() if given is None else given
        self._note_blur(blur)
        self.given_blur, self._blur_was_loaded = given, False
        with torch.inference_mode(False):
            self.register_buffer("base_blur", points.new_full((), blur, dtype=torch.float64))
        if self.blur_change is not None:
            nn.init.zeros_(self.blur_change)

    def _keeps(self, tensor: Tensor, dtype: torch.dtype) -> bool:
        return tensor is self.base_blur or super()._keeps(tensor, dtype)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "base_blur" not in self._buffers:  # format 1
            self.register_parameter("blur_change", None)
            self.blur = self.settings.blur

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        """Take the blur from format 1, which has none, and from a learned or a fixed one alike.

        Format 1 is a whole reference without a blur, whose metadata has version 1 or is missing.
        """
        base, change = prefix + "base_blur", prefix + "blur_change"
        points = state.get(prefix + "reference_points")
        may_be_format_1 = metadata.get("version", 1) == 1 and prefix + "reference_weights" in state
        if may_be_format_1 and points is not None and base not in state:
            blur = FORMAT_1_BLUR if self.given_blur is None else self.given_blur
            state[base] = points.new_full((), blur, dtype=torch.float64)
        if base in state:
            if self.blur_change is not None:
                state.setdefault(change, state[base].new_zeros((), dtype=self.blur_change.dtype))
            elif change in state:
                state[base] = compute_blur(state[base], state.pop(change))
            if has_values(state[base]):
                self._note_blur(state[base].item())
                self._blur_was_loaded = True
        super()._load_from_state_dict(state, prefix, metadata, *rest)

    @on_host
    def set_reference(self, reference: Measures | Tensor) -> None:
        """Take a reference of the same shape, such as a fitted one. A default blur follows it."""
        points, weights = _checked(reference)
        if points.shape != self.reference_points.shape:
            raise ValueError(
                f"The new reference has shape {tuple(points.shape)}, but this layer's has "
                f"{tuple(self.reference_points.shape)}. Make a new layer for it."
            )
        follows = self.given_blur is None
        if self._blur_was_loaded:  # a state does not say whether its blur was a default
            follows = follows and self.settings.blur == self._default_blur()
        blur = None if follows else self.blur
        self.load_state_dict({"reference_points": points, "reference_weights": weights}, False)
        self.blur = blur

    @property
    def reference(self) -> Measures:
        """The references as they are now, one a row."""
        return Measures(self.reference_points, self.reference_weights)

    @property
    def dim(self) -> int:
        """The dimension of the points."""
        return self.reference_points.shape[2]

    @property
    def out_features(self) -> int:
        """The length of an embedding."""
        own = self.reference_weights.numel() * (self.dim + (self.reach is not None))
        return features.count_features(own, self.channels, self.log_mass, self.signed)

    @on_host
    def forward(
        self,
        x: MeasuresLike,
        weights: Tensor | Sequence[Tensor] | None = None,
        *,
        mask: Tensor | None = None,
        index: Tensor | None = None,
        batch_size: int | None = None,
    ) -> Tensor:
        """Embed a batch as ``(B, out_features)``. See :func:`as_measures` for the arguments."""
        measures, arguments = self._make_arguments(x, (weights, mask, index, batch_size))
        rows = self.settings.channels * (1 + self.signed)
        flat = dispatch.solve_flat(arguments, scale_features=True)
        flat = features.scale_by_sqrt_mass(flat, measures, rows) if self.keep_mass else flat
        return self._output(
            features.append_masses(flat, measures, rows, self.log_mass, self.signed)
        )

    @on_host
    def transport(
        self,
        x: MeasuresLike,
        weights: Tensor | Sequence[Tensor] | None = None,
        *,
        mask: Tensor | None = None,
        index: Tensor | None = None,
        batch_size: int | None = None,
    ) -> Transport:
        """The maps behind :meth:`forward`, with their errors, plans and costs."""
        kind = Transport if self.reach is None else UnbalancedTransport
        return kind._solve(self._make_arguments(x, (weights, mask, index, batch_size))[1])

    @on_host
    def inverse(self, z: Tensor) -> Measures:
        """The measures that embeddings ``(B, out_features)`` stand for: mass ``b_j`` at ``T_j``.

        There is a row for each sample and channel. Several references give their even mixture.
        With ``log_mass`` the measures have their masses again, and so do their images. With
        ``signed`` a row has both parts, whose weights and images have their signs and sizes.
        """
        rows, reference = self.channels * (1 + self.signed), self.reference_points
        values, mass = features.split_features(
            z, self.out_features, rows, self.log_mass, self.signed
        )
        scales = compute_feature_scales(self.reference_weights, values.dtype).flatten(0, 1)
        values = values.unflatten(1, (len(scales), values.shape[1] // len(scales))) / or_one(scales)
        points, weights = self._placed(values, scales.square().T.expand(len(values), -1))
        storage = Storage(points, weights if mass is None else weights * mass[:, None], None)
        storage = signs.joined(storage, self.channels) if self.signed else storage
        starts = reference[0].detach() if len(reference) == 1 else None
        has_mass = mass is not None or self.keep_mass
        # A balanced map's blur has a bias that drawing takes off.
        blur = self._blur().detach() if self.reach is None else 0.0
        origin = Origin(starts, blur, has_mass, self.signed)
        return Measures(storage.points, storage.weights)._from(origin)

    def _placed(self, values: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The points and weights that values ``(rows, R m, k)`` move the references to."""
        return values, weights

    def _make_arguments(
        self, x: MeasuresLike, extras: Extras, is_pooling: bool = False, synchronize: bool = True
    ) -> tuple[Measures, SolveArguments]:
        """Convert the input. A pooling propagates NaN in any precision, and checks no status."""
        points = self._get_tensor("reference_points")
        measures, settings = inputs.convert_input(
            x, extras, points, self.settings, self.signed, synchronize
        )
        return measures, inputs.make_map_arguments(
            measures,
            Storage(points, self._get_tensor("reference_weights"), None),
            settings,
            self._get_tensor("base_blur"),
            self.reach,
            blur_change=self._get_tensor("blur_change"),
            propagate_nan=is_pooling or inputs.is_mixed_precision(measures),
            check_status=not is_pooling,
        )

    def extra_repr(self) -> str:
        """The reference's shape, and the settings that differ from their defaults."""
        defaults, own = asdict(Settings()), asdict(self.settings) | {"blur": self.blur}
        changed = [f"{k}={v!r}" for k, v in own.items() if v != defaults[k]]
        shape = f"reference={tuple(self.reference_points.shape)}"
        return ", ".join([shape, f"out_features={self.out_features}", *changed])
