"""Print docs/api.md from the docstrings: ``python docs/make_api.py > docs/api.md``."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from importlib import import_module
from typing import Any

PUBLIC = {
    "torch_lot": "LOTEmbedding SlicedEmbedding UnbalancedEmbedding LOTPool Align Edges "
    "Transport UnbalancedTransport "
    "Measures as_measures wasserstein_distance pairwise_wasserstein "
    "WassersteinNeighbors sinkhorn_divergence "
    "project_to_optimal TangentPCA PGA Standardize LDA Ridge NearestSubspace "
    "ConvergenceWarning "
    "EmptyMeasureError",
    "torch_lot.functional": "lot_embedding sliced_embedding unbalanced_embedding align edges",
    "torch_lot.references": "gaussian grid kmeans barycenter template directions",
    "torch_lot.lightning": "LOTClassifier LOTRegressor PixelClassifier ImageDataModule "
    "TableDataModule CloudDataModule "
    "collate_clouds PredictionWriter read_predictions",
    "torch_lot.transforms": "RemoveBackground Embed",
    "torch_lot.sklearn": "LOTTransformer",
    "torch_lot.pyg": "LOTAggregation",
    "torch_lot.plot": "transport_map geodesic linear_head discriminant separation modes",
}
HOOK = re.compile(r"on_|.*_(step|dataloader)$|setup|teardown|prepare_data|configure_|write_on")
NOT_CALLED = {"Transport", "UnbalancedTransport", "ConvergenceWarning", "EmptyMeasureError"}
INTERNAL = {
    "extra_repr",
    "get_extra_state",
    "set_extra_state",
    "fit_rows",
    "read",
    "share",
    "expect",
    "keep_signs",
    "example",
    "sources",
    "partition",
    "splits",
}


def prose(docstring: str) -> str:
    """Google style to Markdown."""
    blocks = []
    for block in re.split(r"\n\n(?=\S)", docstring):
        title, _, body = block.partition(":\n")
        body = textwrap.dedent(body)
        if title == "Example":
            block = f"```pycon\n{body}\n```"
        elif title in ("Args", "Attributes", "Raises"):
            block = f"{title}:\n\n" + re.sub(r"(?m)^(\w[\w, ]*):", r"- `\1`:", body)
        blocks.append(block)
    text = re.sub(r":\w+:`(?:~[\w.]*\.)?([\w.]+)`", r"`\1`", "\n\n".join(blocks))
    return re.sub(r"(?<!`)``(?!`)", "`", text)


def call(function: Any) -> str:
    """The parameters and their defaults, without annotations."""
    signature = inspect.signature(function)
    kept = [
        p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"
    ]
    return str(signature.replace(parameters=kept, return_annotation=signature.empty))


def members(kind: type) -> Iterator[str]:
    """The public methods and properties that this package defines."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("torch_lot")]
    for name in dict.fromkeys(name for base in ours for name in vars(base)):
        member = getattr(kind, name, None)
        if name.startswith("_") or HOOK.match(name) or name in INTERNAL:
            continue
        if inspect.isfunction(member) or inspect.ismethod(member):
            yield f"#### `{kind.__name__}.{name}{call(member)}`\n\n{prose(inspect.getdoc(member))}"
        elif hasattr(member, "fget") or hasattr(member, "func"):
            yield f"#### `{kind.__name__}.{name}`\n\n{prose(inspect.getdoc(member))}"


def page() -> str:
    """The whole page."""
    parts = ["# API", "Generated from the docstrings by `python docs/make_api.py > docs/api.md`."]
    for module, names in PUBLIC.items():
        parts.append(f"## `{module}`")
        for name in names.split():
            item = getattr(import_module(module), name)
            usage = "" if name in NOT_CALLED else f"`{name}{call(item)}`\n\n"
            parts.append(f"### {name}\n\n{usage}{prose(inspect.getdoc(item))}")
            parts += members(item) if inspect.isclass(item) else []
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    print(page(), end="")
