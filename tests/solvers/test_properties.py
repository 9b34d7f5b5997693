"""Laws that hold for any input."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.oracles import map_error
from torch_lot import LOTEmbedding, Measures, references

SHAPES = {
    "gaussian": lambda x: x,
    "heavy": lambda x: x / torch.randn_like(x[..., :1]),
    "lattice": torch.round,
    "line": lambda x: x[..., :1] * torch.randn_like(x[:, :1]),
    "clusters": lambda x: x.sign() + 0.01 * x,
}


@st.composite
def batches(draw):
    torch.manual_seed(draw(st.integers(0, 2**20)))
    count = draw(st.sampled_from([1, 2, 5, 31, 32, 33, 257]))
    dim = draw(st.sampled_from([1, 2, 3, 17]))
    points = SHAPES[draw(st.sampled_from(sorted(SHAPES)))](torch.randn(3, count, dim))
    weights = torch.rand(3, count).clamp_min(0.1) ** draw(st.sampled_from([0, 1, 12]))
    weights[:, 1:] *= torch.rand(3, count - 1) > draw(st.sampled_from([0.0, 0.7]))
    return points, weights, references.gaussian(draw(st.sampled_from([1, 2, 7, 32, 70])), dim)


solvers = st.sampled_from([{"backend": "fused"}, {"backend": "geomloss"}, {"blur": 0}])


@settings(max_examples=150)
@given(
    batches(),
    solvers,
    st.integers(-15, 15),
    st.sampled_from([torch.bfloat16, torch.float32, torch.float64]),
)
def test_any_input_gives_finite_maps_in_its_hull_and_finite_gradients(batch, options, power, dtype):
    points, weights, reference = batch
    points = (points * 10.0**power).to(dtype).requires_grad_()
    weights.requires_grad_("blur" not in options)
    maps = LOTEmbedding(reference, **options).transport(points, weights).maps[:, 0]
    slack = 1e-5 * points.abs().max()
    assert (maps <= points.amax(1, keepdim=True).double() + slack).all()
    assert (maps >= points.amin(1, keepdim=True).double() - slack).all()
    maps.backward(torch.randn_like(maps))
    assert points.grad.isfinite().all()
    assert weights.grad is None or weights.grad.isfinite().all()


@settings(max_examples=100)
@given(batches(), st.sampled_from(["fused", "geomloss"]))
def test_default_maps_are_within_a_hundredth_of_converged(batch, backend):
    points, weights, reference = batch
    maps = LOTEmbedding(reference, backend=backend).transport(points, weights).maps[:, 0]
    converged = LOTEmbedding(reference, tol=1e-8).transport(points.double(), weights).maps[:, 0]
    spread = Measures(points, weights).weights.amax(1) < 0.999
    spread &= (converged.std(1, correction=0) > 1e-3).any(1)
    if spread.any():
        assert map_error(maps[spread], converged[spread], Measures(points, weights)[spread]) < 0.01


@given(batches(), st.sampled_from([0, 0.1]))
def test_results_do_not_depend_on_the_thread_count(batch, blur):
    points, weights, reference = batch
    layer, threads = LOTEmbedding(reference, blur=blur), torch.get_num_threads()
    results = []
    for count in (1, 3):
        torch.set_num_threads(count)
        results.append(layer(points.repeat(40, 1, 1), weights.repeat(40, 1)))
    torch.set_num_threads(threads)
    assert torch.equal(*results)
