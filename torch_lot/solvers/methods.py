"""The methods, by name. A new one is a folder beside these, and a line here."""

from .divergence.method import Divergence
from .entropic.method import Entropic, Settled
from .exact.distance import Distance
from .exact.method import Exact
from .method import Method
from .sliced.method import Sliced
from .unbalanced.method import Unbalanced

METHODS: dict[str, type[Method]] = {
    "entropic": Entropic,
    "settled": Settled,
    "exact": Exact,
    "distance": Distance,
    "unbalanced": Unbalanced,
    "sliced": Sliced,
    "divergence": Divergence,
}
