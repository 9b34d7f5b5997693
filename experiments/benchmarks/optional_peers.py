"""Peers that the ``test`` extra does not install: ``pip install vectorizers pylotlib ott-jax``.

Each function sets up outside the clock, and returns the call to time.
"""

import sys
from collections.abc import Callable
from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor

from experiments.benchmarks.peers import Cloud, threaded, unit
from torch_lot import Measures

Call = Callable[[], Tensor]


def vectorizers(clouds: list[Cloud], reference: Cloud) -> Call:
    """The exact embedding behind ``WassersteinVectorizer``, without its SVD or cap on points."""
    from pynndescent.distances import squared_euclidean
    from vectorizers.linear_optimal_transport import lot_vectors_dense_internal as embed

    def solve(cloud: Cloud) -> np.ndarray:
        shifts = embed((cloud[0],), (cloud[1],), *reference, squared_euclidean, 10**9, 256, False)
        return shifts.reshape(reference[0].shape) + reference[0]

    solve((clouds[0][0][:2], clouds[0][1][:2]))
    return lambda: torch.from_numpy(np.stack(threaded(solve, clouds)))


def pylotlib(clouds: list[Cloud], reference: Cloud) -> Call:
    """pyLOT's exact maps, on a thread pool."""
    sys.path += find_spec("pyLOT").submodule_search_locations  # its modules import one another
    from pyLOT.embed import LOTEmbedding

    def solve(cloud: Cloud) -> np.ndarray:
        return LOTEmbedding.calc_OTmap(
            reference[0], cloud[0], reference[1], cloud[1], numItermax=10**9
        )

    return lambda: torch.from_numpy(np.stack(threaded(solve, clouds)))


def ott(data: Measures, reference: Measures) -> Call:
    """ott-jax's Sinkhorn at blur 0.1 and tolerance 1e-3, compiled for the whole batch."""
    import jax
    from ott.geometry.pointcloud import PointCloud
    from ott.solvers.linear import solve

    data = Measures.cat([data]).to(torch.float32)
    y = unit(reference.points, reference.weights)[0].numpy()

    def one(near: jax.Array, x: jax.Array, a: jax.Array) -> jax.Array:
        plan = solve(
            PointCloud(near, y, epsilon=2 * 0.1**2), a, threshold=1e-3, max_iterations=10**4
        ).matrix
        return plan.T @ x / plan.sum(0)[:, None]

    inputs = [each.numpy() for each in (unit(data.points, data.weights), data.points, data.weights)]
    compiled = jax.jit(jax.vmap(one)).lower(*inputs).compile()
    return lambda: torch.from_numpy(np.array(compiled(*inputs)))
