"""Every feature through every interface, on inputs that nothing was tuned on.

A peer is listed if it is installed and its maps are within 5% of the right ones. Peers and other
back ends are timed on the first rows of a large batch, and scaled up.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from sklearn.cluster import KMeans
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from torch import Tensor

from experiments.benchmarks import modules, optional_peers, peers
from experiments.benchmarks.measure import duration, errors, percent, timed
from experiments.benchmarks.modules import Row, backward
from experiments.common import arguments, mnist, table
from torch_lot import LDA, PGA, LOTEmbedding, Measures, TangentPCA, as_measures, references
from torch_lot import wasserstein_distance as distance
from torch_lot.functional import lot_embedding
from torch_lot.sklearn import LOTTransformer

PEER_ENTRIES = 2**21  # of cost matrices that a peer is given
BUDGET = 0.3


def inputs(digits: Tensor) -> Iterator[tuple[str, Any, int]]:
    """Names, batches and reference sizes."""
    for count in (1, 16, 60_000):
        yield f"{min(count, len(digits)):,} x digit", digits[:count], 70
    yield "500 x digit, float64", digits[:500].double(), 70
    yield "200 x dense 32 x 32 image", torch.rand(200, 1, 32, 32) ** 4, 100
    yield "20 x sparse 256 x 256 image", (torch.rand(20, 1, 256, 256) < 0.01).float(), 100
    yield "8 x 16^3 volume", torch.rand(8, 1, 16, 16, 16), 64
    shapes = [
        (1, 5, 2, 8),
        (10_000, 5, 2, 8),
        (1000, 100, 1, 32),
        (1, 1000, 3, 128),
        (256, 40, 16, 16),
    ]
    shapes += [
        (32, 200, 128, 32),
        (16, 128, 768, 64),
        (4, 500, 3, 2000),
        (1, 100_000, 3, 8),
        (1, 100_000, 3, 200),
    ]
    for batch, count, dim, size in shapes:
        yield f"{batch:,} x {count:,} points in {dim}-D", torch.rand(batch, count, dim) ** 2, size
    yield "200 x ragged, 10 to 2,000 points", [torch.randn(10 * k, 4) for k in range(1, 201)], 48


def rivals(
    few: Measures, reference: Measures, blur: float
) -> Iterator[tuple[str, Callable[[], Tensor]]]:
    """The peers that solve the same problem."""
    rows, (target,) = peers.arrays(few), peers.arrays(reference)
    if blur:
        yield "POT Sinkhorn", partial(peers.pot_sinkhorn_maps, rows, target)
        packed = Measures.cat([few])
        options = {"backend": "tensorized", "scaling": 0.9}
        yield (
            "GeomLoss",
            partial(
                peers.geomloss_maps,
                packed.points,
                packed.weights,
                reference.to(few.dtype),
                **options,
            ),
        )
        if find_spec("ott"):
            yield "ott-jax", optional_peers.ott(few, reference)
    elif len(rows[0][0]) < 50_000:  # beyond that, each takes many minutes
        yield "POT", partial(peers.pot_line_maps if few.dim == 1 else peers.pot_maps, rows, target)
        for name, module in (("vectorizers", "vectorizers"), ("pylotlib", "pyLOT")):
            if find_spec(module):
                yield name, getattr(optional_peers, name)(rows, target)


def solver_row(name: str, x: Any, size: int, blur: float) -> list[str]:
    """The layer on ``"auto"`` beside its fastest peer, and beside the GeomLoss back end."""
    data = as_measures(x)
    reference = references.gaussian(size, data.dim)
    layer = LOTEmbedding(reference, blur=blur)
    layer(x[:1])
    ours = timed(lambda: layer(x), BUDGET)[0]
    count = max(PEER_ENTRIES * len(data) // (int((data.storage.weights > 0).sum()) * size), 2)
    few = data[:: -(-len(data) // min(count, 2000))]
    scale = len(data) / len(few)
    right = LOTEmbedding(reference, blur=blur, tol=1e-6).transport(few.to(torch.float64)).maps[:, 0]
    results = []
    for peer, call in rivals(few, reference, blur):
        seconds, maps = timed(call, BUDGET / 2)
        if (error := errors(maps, right, few).mean()) < 0.05:
            results.append(
                (seconds * scale, f"{peer} {duration(seconds * scale)} ({percent(error)})")
            )
    best, peer = min(results, default=(0, "none"))
    other = LOTEmbedding(reference, blur=blur, backend="geomloss")
    return [
        name,
        str(size),
        f"{duration(ours)} ({percent(errors(layer.transport(few).maps[:, 0], right, few))})",
        peer,
        f"{best / ours:.1f}x" if best else "",
        *([duration(timed(lambda: other(few), BUDGET / 2)[0] * scale)] if blur else []),
    ]


def per_sample_gradients(embed: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """By ``vmap`` over ``grad``."""
    return torch.func.vmap(torch.func.grad(lambda one: embed(one[None]).square().sum()))(x)


def gradient_penalty(embed: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """The gradient of a gradient's squared norm."""
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(embed(x).square().sum(), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), x)[0]


DERIVATIVES = {
    "per-sample gradients": per_sample_gradients,
    "forward mode": lambda embed, x: torch.func.jvp(embed, (x,), (x.flip(1),)),
    "gradient penalty": gradient_penalty,
}


def features(digits: Tensor, labels: Tensor) -> Iterator[Row]:
    """Names and calls, each with a peer's name and call or ``None``."""
    reference, images, x = references.gaussian(70), digits[:512], torch.rand(256, 150, 2)
    layer = LOTEmbedding(reference)
    rows = peers.arrays(as_measures(x))
    (target,) = peers.arrays(reference)
    index, mask = torch.arange(256).repeat_interleave(150), torch.ones(256, 150, dtype=torch.bool)
    listed, arrays, transformer = list(x), list(x.numpy()), LOTTransformer().fit(list(x.numpy()))
    pot = partial(peers.pot_sinkhorn_maps, rows, target)
    yield "256 x 150 points: tensor", lambda: layer(x), "POT Sinkhorn", pot
    yield "... with a mask", lambda: layer(x, mask=mask), "", None
    yield "... as a list", lambda: layer(listed), "", None
    yield "... with an index", lambda: layer(x.flatten(0, 1), index=index), "", None
    yield "... by lot_embedding", lambda: lot_embedding(x, reference), "", None
    yield "... by LOTTransformer", lambda: transformer.transform(arrays), "", None
    for backend in ("geomloss", "keops"):
        other = LOTEmbedding(reference, backend=backend)
        other(x[:2])
        yield f'... on backend="{backend}"', partial(other, x), "", None

    unrolled = partial(peers.unrolled_maps, y=reference.points[0])
    yield "... forward and backward", backward(layer, x), "Unrolled Sinkhorn", backward(unrolled, x)
    yield "... the same with blur=0", backward(LOTEmbedding(reference, blur=0), x), "", None
    yield "512 digits", lambda: layer(images), "", None
    yield "... with gradients to the pixels", backward(layer, images), "", None
    few = x[:32]
    for name, derive in DERIVATIVES.items():
        calls = (partial(derive, embed, few) for embed in (layer, unrolled))
        yield f"32 x 150 points: {name}", next(calls), "Unrolled Sinkhorn", next(calls)
    pairs = list(zip(rows, rows[::-1], strict=True))
    pot = partial(peers.threaded, lambda pair: peers.pot_plan(*pair), pairs)
    yield (
        "wasserstein_distance, 256 pairs of 150 points",
        lambda: distance(x, x.flip(0)),
        "POT",
        pot,
    )
    large = torch.randn(2, 2000, 3)
    pot = partial(peers.pot_plan, *peers.arrays(as_measures(large)))
    yield (
        "wasserstein_distance, 1 pair of 2,000 points",
        lambda: distance(large[:1], large[1:]),
        "POT",
        pot,
    )
    pooled = partial(KMeans(70, n_init=1).fit, x.flatten(0, 1).numpy())
    yield "kmeans, 256 x 150 points", lambda: references.kmeans(x, 70), "scikit-learn", pooled
    yield "barycenter, 512 digits", lambda: references.barycenter(images, 70), "", None
    embedded = layer(digits[:10_000])
    yield (
        "inverse and to_images, 512 digits",
        lambda: layer.inverse(embedded[:512]).to_images((28, 28)),
        "",
        None,
    )
    y = labels[: len(embedded)]
    lda = partial(LinearDiscriminantAnalysis("lsqr", "auto").fit, embedded.numpy(), y.numpy())
    yield f"LDA.fit, {len(y):,} x 140", lambda: LDA(140, 10).fit(embedded, y), "scikit-learn", lda
    yield "TangentPCA.fit, 512 digits", lambda: TangentPCA().fit(images), "", None
    yield "PGA.fit, 512 digits", lambda: PGA(progress=False).fit(images), "", None


def feature_row(name: str, call: Callable[[], Any], peer: str, rival: Any) -> list[str]:
    """One line of the features' table."""
    call()  # it may compile a kernel
    ours = timed(call, BUDGET)[0]
    if rival is None:
        return [name, duration(ours), "", ""]
    theirs = timed(rival, BUDGET)[0]
    return [name, duration(ours), f"{peer} {duration(theirs)}", f"{theirs / ours:.1f}x"]


def start_up() -> Iterator[list[str]]:
    """Whole fresh processes, with an empty cache of kernels and then with a full one."""
    call = "import torch; from torch_lot import *\n"
    call += "LOTEmbedding(references.gaussian(70), blur={})(torch.rand(1, 9, 2).requires_grad_())"
    commands = {
        "import torch": ["-c", "import torch"],
        "import torch_lot": ["-c", "import torch_lot"],
        "Import and first call": ["-c", call.format(0.1)],
        "Import, first call and backward": ["-c", call.format(0.1) + ".sum().backward()"],
        "Import and first call, blur=0": ["-c", call.format(0)],
        "torch-lot fit": ["-m", "torch_lot", "fit"],
    }
    for name, command in commands.items():
        with tempfile.TemporaryDirectory() as folder:
            row, environment = [name], os.environ | {"NUMBA_CACHE_DIR": folder}
            for _ in range(2):
                start = time.perf_counter()
                subprocess.run(
                    [sys.executable, *command],
                    cwd=folder,
                    env=environment,
                    check=True,
                    capture_output=True,
                )
                row.append(duration(time.perf_counter() - start))
        yield row


def main(argv: Sequence[str] | None = None) -> None:
    """Print the tables."""
    given = arguments(
        __doc__, argv, tables=["entropic", "exact", "features", "modules", "start"], rows=99
    )
    digits, labels = mnist(given.root)
    cases = list(inputs(digits))[: given.rows]
    header = ["m", "torch_lot (error)", "Fastest peer (error)", "Ratio"]
    if "entropic" in given.tables:
        table(
            ["blur=0.1", *header, 'backend="geomloss"'], (solver_row(*case, 0.1) for case in cases)
        )
    if "exact" in given.tables:
        table(["blur=0", *header], (solver_row(*case, 0) for case in cases))
    for name, rows in (("features", features(digits, labels)), ("modules", modules.rows(digits))):
        if name in given.tables:
            table(["Feature", "torch_lot", "Peer", "Ratio"], (feature_row(*each) for each in rows))
    if "start" in given.tables:
        table(["Fresh process", "Cold", "Cached"], start_up())


if __name__ == "__main__":
    main()
