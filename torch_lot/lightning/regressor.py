"""A linear head on LOT embeddings, for labels that are numbers."""

from torch import Tensor, nn

from ..measures import Measures
from ..solvers.settings import Settings
from .lot import LOTModel
from .tasks import Regression


class LOTRegressor(LOTModel):
    """:class:`LOTClassifier` for numbers. Labels are ``(B, num_targets)``, or ``(B,)`` for one.

    Labels may have any units and offset. It logs ``r2``, ``rmse`` and ``mae``, the last two in
    those units. The arguments that are not listed are the classifier's.

    Args:
        num_targets: The numbers that a sample has.
        head: ``"ridge"``, which is fitted in closed form, or ``"linear"``, which is trained on the
            squared error. By default it is ridge, unless the layer or an encoder is trained.
        alpha: For ridge: the penalty, or ``"auto"`` for the least leave-one-out error.
        lr: AdamW's peak learning rate for a trained head; by default 3 over the number of
            features, at most 0.03.
    """

    def __init__(
        self,
        num_targets: int = 1,
        reference: str | Measures | Tensor = "gaussian",
        size: int = 70,
        *,
        dim: int = 2,
        channels: int = Settings.channels,
        blur: float | None = None,
        learn_blur: bool = False,
        backend: str = Settings.backend,
        learnable: bool = False,
        tol: float = Settings.tol,
        max_iter: int = Settings.max_iter,
        on_empty: str = Settings.on_empty,
        log_mass: bool = False,
        head: str | None = None,
        alpha: float | str = "auto",
        lr: float | None = None,
        weight_decay: float = 0.003,
        dropout: float = 0.0,
        encoder: nn.Module | None = None,
        encoder_lr: float = 0.003,
        scale_columns: bool | None = None,
        grid: list[int] | None = None,
        signed: bool = False,
        edges: bool = False,
        align: str | list[str] | None = None,
        reflections: bool = False,
        slices: int | None = None,
        quantiles: int | None = None,
        reach: float | None = None,
        keep_mass: bool = False,
    ) -> None:
        trained = encoder is not None and any(each.requires_grad for each in encoder.parameters())
        head = head or ("linear" if trained or learnable or learn_blur else "ridge")
        super().__init__(
            Regression(num_targets, head, alpha),
            reference,
            encoder,
            size=size,
            per_class=0,
            dim=dim,
            scale_columns=scale_columns,
            grid=grid,
            encoder_lr=encoder_lr,
            lr=lr,
            weight_decay=weight_decay,
            dropout=dropout,
            blur=blur,
            learn_blur=learn_blur,
            backend=backend,
            learnable=learnable,
            channels=channels,
            tol=tol,
            max_iter=max_iter,
            on_empty=on_empty,
            log_mass=log_mass,
            signed=signed,
            edges=edges,
            align=align,
            reflections=reflections,
            slices=slices,
            quantiles=quantiles,
            reach=reach,
            keep_mass=keep_mass,
        )
        self.save_hyperparameters(ignore=self._unsaved(reference))
