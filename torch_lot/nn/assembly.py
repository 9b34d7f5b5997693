"""Put modules together from plain values, as configs, checkpoints and grid searches give them."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from ..alignment import by_sample
from ..measures import Measures, as_measures
from ..measures.conversion import signals, tensors
from ..solvers.settings import Settings
from .align import Align
from .edges import Edges
from .embedding import LOTEmbedding
from .sliced import SlicedEmbedding
from .unbalanced import UnbalancedEmbedding

Layer = LOTEmbedding | SlicedEmbedding
# Options of the transport solver, and their defaults.
SOLVER = {"blur": None, "reach": None, "learn_blur": False} | {
    name: getattr(Settings, name) for name in ("backend", "tol", "max_iter")
}


def layer_for(
    reference: Measures | Tensor | None,
    dim: int,
    slices: int | None,
    quantiles: int | None,
    reach: float | None,
    keep_mass: bool,
    **options: Any,
) -> Layer:
    """The embedding from a reference, or the sliced one if there is none."""
    if keep_mass and reach is None:
        raise ValueError("keep_mass is for unbalanced transport: give a reach, or use log_mass.")
    if reference is not None:
        if slices is not None or quantiles is not None:
            raise ValueError('slices and quantiles are for reference="sliced".')
        if reach is None:
            return LOTEmbedding(reference, **options)
        return UnbalancedEmbedding(reference, reach=reach, keep_mass=keep_mass, **options)
    options["reach"] = reach
    for name, default in SOLVER.items():
        if options.pop(name, default) != default:
            raise ValueError(f'{name} does not apply to reference="sliced", which only sorts.')
    options |= {} if quantiles is None else {"quantiles": quantiles}
    return SlicedEmbedding(dim, slices, **options)


class Preparation(nn.Module):
    """What goes before the layer: edges, and then alignments in turn."""

    def __init__(
        self,
        edges: bool = False,
        align: str | Sequence[str] | None = None,
        reflections: bool = False,
        *,
        dim: int = 2,
        channels: int = 1,
    ) -> None:
        super().__init__()
        kinds = [align] if isinstance(align, str) else list(align or ())
        self.needs_data, self.channels = "rotation" in kinds, channels
        if reflections and not self.needs_data:
            raise ValueError('reflections need align="rotation".')
        if edges and self.needs_data:
            raise ValueError(
                'align="rotation" would mix the places of edges with their directions.'
            )
        self.dim = 2 * dim if edges else dim  # of the points that it gives
        self.steps = nn.Sequential(
            *[Edges()] * edges,
            *(
                Align(x, reflections=reflections and x == "rotation", channels=channels)
                for x in kinds
            ),
        )

    def check_template(self) -> None:
        """Refuse to go before a template, if it moves any pixel."""
        if len(self.steps):
            raise ValueError(
                "A template lies on the images' own pixels: leave edges and align out."
            )

    def read(self, x: Any) -> Any:
        """Signals as measures, since as a tensor they look like clouds. Edges take the tensor."""
        return signals(tensors(x), self.channels) if self.dim == 1 else x

    def samples(self, x: Any) -> Measures:
        """A row for each sample, as :meth:`fit` takes them."""
        measures = as_measures(self.read(x))
        return Measures._of(by_sample(measures, self.channels), measures.dtype)

    def fit(self, samples: Measures, seed: int = 0) -> None:
        """Find the references of any rotations."""
        for step in self.steps:
            assert isinstance(step, Align)
            fitted = Align(step.kind, reflections=step.reflections).fit(samples, seed=seed)
            step.load_state_dict(fitted.state_dict())
            samples = fitted(samples) if step is not self.steps[-1] else samples

    def forward(self, x: Any) -> Any:
        """An input for the layer."""
        return self.steps(self.read(x))
