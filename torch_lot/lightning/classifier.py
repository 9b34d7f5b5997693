"""The classifiers: a linear head on LOT embeddings, and the same head on raw pixels."""

from torch import Tensor, nn

from ..measures import Measures
from ..solvers.settings import Settings
from .linear import LinearModel
from .lot import LOTModel
from .tasks import Classification


class LOTClassifier(LOTModel):
    """A LOT embedding, standardisation and a linear head. Batches are ``(x, labels)``.

    A checkpoint alone restores the model, with its reference, under ``weights_only=True``. Only an
    ``encoder`` must be given again.

    Args:
        num_classes: The number of classes. The command line takes it from the data.
        reference: ``"gaussian"`` or ``"grid"``; or ``"kmeans"``, ``"barycenter"`` or
            ``"template"``, which are fitted to the training data when fitting starts; or
            ``Measures``, which lie among the points as the layer gets them. A template and
            ``Measures`` set their own ``size`` and ``dim``. ``"sliced"`` is a
            :class:`~torch_lot.SlicedEmbedding` instead.
        size: The number of points in a reference.
        per_class: If positive, fit this many barycenters for each class instead of one for all.
        dim: The dimension of the data: 2 for images. The command line takes it from the data.
        channels: The number of measures in a sample. The command line takes it from the data.
        blur: The entropic blur; 0 is exact transport. By default it follows the reference.
        backend: ``"auto"``, ``"fused"``, ``"geomloss"`` or ``"keops"``.
        learnable: Whether to train the reference's points, or the slices, with the head.
        tol: The L1 error of the marginals that every solve must reach.
        max_iter: The number of iterations after which a solve gives up, with a warning.
        on_empty: What a blank image or channel gives: ``"raise"`` or ``"zeros"``.
        log_mass: Whether to append each channel's log mass to the embedding.
        head: ``"logistic"`` or ``"hinge"``; or ``"lda"`` or ``"subspace"``, which are fitted in
            closed form.
        shrinkage: For LDA: ``"auto"`` (Ledoit-Wolf) or a number in [0, 1]; 0 is plain LDA.
        lr: AdamW's peak learning rate for a trained head; by default 30 over the number of
            features, at most 0.3.
        weight_decay: AdamW's decay of the head's weights.
        dropout: The share of features dropped in each training step.
        learn_blur: Whether to train the blur with the head.
        encoder: A module before the layer, which is trained through it. It gets images whole, and
            clouds point by point. A feature map that it gives is a set of ``dim``-D features.
        encoder_lr: Its peak learning rate.
        scale_columns: Whether to put the points' coordinates on one scale, as the training data
            has them. By default those of a :class:`TableDataModule` are, unless they are
            aligned by a rotation.
        grid: For a template, the images' pixels along each axis. The command line takes it from
            the data.
        signed: Whether pixels may be negative. Each channel is then embedded as two parts.
        edges: Whether to embed the :class:`~torch_lot.Edges` of images, not their pixels.
        align: What :class:`~torch_lot.Align` takes out before the layer: ``"shift"``,
            ``"scale"``, ``"shear"`` or ``"rotation"``, or a list of them. A rotation's reference
            is fitted to the training data.
        reflections: Whether that rotation may also mirror a sample.
        slices: For ``"sliced"``: the number of directions; 32 for images by default.
        quantiles: The number of shares on each; 32 by default.
        softness: For the subspace head: ``"auto"``, or a share of the features' variance.
        reach: If given, the layer is an :class:`~torch_lot.UnbalancedEmbedding`, and a Gaussian or
            a grid is given the training data's centre and size.
        keep_mass: That layer's option.
    """

    def __init__(
        self,
        num_classes: int = 10,
        reference: str | Measures | Tensor = "gaussian",
        size: int = 70,
        per_class: int = 0,
        dim: int = 2,
        channels: int = Settings.channels,
        blur: float | None = None,
        backend: str = Settings.backend,
        learnable: bool = False,
        tol: float = Settings.tol,
        max_iter: int = Settings.max_iter,
        on_empty: str = Settings.on_empty,
        log_mass: bool = False,
        head: str = "logistic",
        shrinkage: float | str = "auto",
        lr: float | None = None,
        weight_decay: float = 0.003,
        dropout: float = 0.0,
        learn_blur: bool = False,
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
        softness: float | str = "auto",
        reach: float | None = None,
        keep_mass: bool = False,
    ) -> None:
        super().__init__(
            Classification(num_classes, head, shrinkage, softness),
            reference,
            encoder,
            size=size,
            per_class=per_class,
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


class PixelClassifier(LinearModel):
    """The baseline: :class:`LOTClassifier`'s head and its arguments, on ``features`` pixels."""

    def __init__(
        self,
        features: int,
        num_classes: int = 10,
        head: str = "logistic",
        shrinkage: float | str = "auto",
        lr: float | None = None,
        weight_decay: float = 0.003,
        dropout: float = 0.0,
        softness: float | str = "auto",
    ) -> None:
        task = Classification(num_classes, head, shrinkage, softness)
        super().__init__(nn.Flatten(), features, task, lr, weight_decay, dropout)
        self.save_hyperparameters()
