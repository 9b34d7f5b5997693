"""The other modules' rows of :mod:`.everything`, each on a small input and a large one."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from sklearn.linear_model import RidgeCV
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool1d, interpolate

import torch_lot as lot
from experiments.benchmarks import divergence, peers, unbalanced
from torch_lot import as_measures, references
from torch_lot.sklearn import LOTTransformer

Row = tuple[str, Callable[[], Any], str, Any]  # a name and a call; a peer's name and call, or None


def backward(embed: Callable[[Tensor], Tensor], given: Tensor) -> Callable[[], None]:
    """A call of both passes."""
    return lambda: embed(given.clone().requires_grad_()).square().sum().backward()


def _unbalanced(digits: Tensor) -> Iterator[Row]:
    for images in (digits[:1], interpolate(digits[:8], 96, mode="bilinear")):
        layer = lot.UnbalancedEmbedding(references.kmeans(images, 48), reach=0.5)
        pot = partial(unbalanced.pot, images, layer, "sinkhorn", 1e-2)
        name = f"UnbalancedEmbedding, {len(images)} x {images.shape[2]} x {images.shape[3]}"
        yield name, partial(layer, images), "POT", pot
        yield "... forward and backward", backward(layer, images), "", None
    clouds = torch.randn(16, 20_000, 7)
    transformer = LOTTransformer(reach=1.0).fit(arrays := list(clouds.numpy()))
    yield "UnbalancedEmbedding, 16 x 20,000 cells", partial(transformer.layer_, clouds), "", None
    yield "... forward and backward", backward(transformer.layer_, clouds), "", None
    yield "... by LOTTransformer", partial(transformer.transform, arrays), "", None
    yield (
        "TangentPCA.fit with a reach, 512 digits",
        lambda: lot.TangentPCA(reach=1).fit(digits[:512]),
        "",
        None,
    )


def _sorted(layer: lot.SlicedEmbedding, x: Tensor) -> Tensor:
    return adaptive_avg_pool1d((layer.directions @ x.mT).sort(2).values, layer.quantiles).flatten(1)


def _sliced(digits: Tensor) -> Iterator[Row]:
    for shape in ((1, 64, 3), (4, 16, 8), (16, 96, 16), (4, 50_000, 5)):
        layer, x = lot.SlicedEmbedding(shape[2], quantiles=8), torch.randn(shape)
        name, plain = "SlicedEmbedding, {} x {:,} x {}".format(*shape), partial(_sorted, layer)
        yield name, partial(layer, x), "torch.sort", partial(plain, x)
        yield "... forward and backward", backward(layer, x), "torch.sort", backward(plain, x)
    steps = torch.nn.Sequential(lot.Edges(), lot.Align("shear"), lot.SlicedEmbedding(4))
    yield "Edges, Align and slices, 256 digits", partial(steps, digits[:256]), "", None


def _distances(digits: Tensor) -> Iterator[Row]:
    pairs = {
        "1 x 30 points": (*torch.rand(2, 1, 30, 2), 0.05),
        "1 x 4,000 points": (*torch.rand(2, 1, 4000, 3), 0.05),
        "1 digit": (digits[:1], digits[1:2], 2 / 28),
        "16 x 64 x 64": (*interpolate(digits[:32], 64, mode="bilinear").chunk(2), 2 / 64),
        "1 x 256 x 256": (*interpolate(digits[:2], 256, mode="bilinear").chunk(2), 2 / 256),
    }
    for name, (*sides, blur) in pairs.items():
        losses = (
            partial(lot.sinkhorn_divergence, blur=blur),
            partial(divergence.geomloss, blur=blur, scaling=0.5),
        )
        ours, theirs = (partial(divergence.gradient, loss, *sides) for loss in losses)
        theirs()  # KeOps may compile
        yield f"sinkhorn_divergence and its gradient, {name}", ours, "GeomLoss's default", theirs
    for count, size in ((1, 20), (8, 40)):
        first, second = torch.rand(2, count, size, 2)
        rows, columns = (peers.arrays(as_measures(each)) for each in (first, second))
        pot = partial(
            peers.threaded, lambda x: peers.pot_plan(*x), [(a, b) for a in rows for b in columns]
        )
        own = lot.wasserstein_distance if count == 1 else lot.pairwise_wasserstein
        yield (
            f"{own.__name__}, {count} x {count} of {size} points",
            partial(own, first, second),
            "POT",
            pot,
        )


def _heads() -> Iterator[Row]:
    for count, width in ((30, 131_072), (200, 500)):
        x, y = torch.randn(count, width), torch.randn(count)
        peer = partial(RidgeCV(torch.logspace(-6, 4, 31).tolist()).fit, x.numpy(), y.numpy())
        yield (
            f"Ridge.fit, {count} x {width:,}",
            partial(lot.Ridge(width).fit, x, y),
            "scikit-learn",
            peer,
        )
    x, head = torch.randn(1000, 768), lot.NearestSubspace(768, 10)
    yield (
        "NearestSubspace.fit, 1,000 x 768",
        partial(head.fit, x, torch.arange(1000) % 10),
        "",
        None,
    )


def rows(digits: Tensor) -> Iterator[Row]:
    """All of them. The peers here stop far sooner than we do, or take only equal weights."""
    for each in (_unbalanced(digits), _sliced(digits), _distances(digits), _heads()):
        yield from each
