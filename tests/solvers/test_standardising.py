"""The compiled standardiser and the torch one are held to one contract."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from torch_lot.solvers.standardising import standardise, tensors

POINTS = {
    "gaussian": lambda x: x,
    "far": lambda x: x + 1e3,
    "heavy": lambda x: x / torch.randn_like(x[..., :1]),
    "lone": lambda x: torch.ones_like(x) * 3,
    "sentinel": lambda x: x.index_fill(1, torch.tensor(x.shape[1] - 1), 1e9),
}


@st.composite
def blocks(draw):
    torch.manual_seed(draw(st.integers(0, 2**20)))
    dtype, shared = draw(st.sampled_from([torch.float32, torch.float64])), draw(st.booleans())
    count, dim = draw(st.sampled_from([1, 2, 17, 100, 1001])), draw(st.sampled_from([1, 2, 3, 40]))
    points = draw(st.sampled_from(list(POINTS.values())))(torch.randn(3 - 2 * shared, count, dim))
    weights = (torch.rand(3, count) + 0.1) * 10.0 ** draw(st.sampled_from([-30, 0, 30]))
    weights[:, 1:] *= torch.rand(3, count - 1) > draw(st.sampled_from([0.0, 0.5]))
    weights = weights.to(draw(st.sampled_from([torch.float32, torch.float64])))
    return points.to(dtype) * 2.0 ** draw(st.sampled_from([-60, 0, 60])), weights, dtype


@settings(max_examples=200)
@given(blocks())
def test_both_forms_agree_and_can_be_undone(block):
    compiled, plain = standardise(*block), tensors.standardise(*block)
    assert compiled.usable.all()
    assert plain.usable.all()
    assert torch.equal(compiled.has_outliers(), plain.has_outliers())
    torch.testing.assert_close(compiled.weights, plain.weights)
    torch.testing.assert_close(compiled.mass, plain.mass, atol=0, rtol=1e-5, check_dtype=False)
    points, present = block[0].expand(3, -1, -1), block[1] > 0
    for each in (compiled, plain):
        restored, size = each.restore(each.points.mT), points[present].abs().max().item()
        torch.testing.assert_close(restored[present], points[present], atol=1e-6 * size, rtol=0)
    spread = plain.scale.view(-1) > 1e-6 * plain.centre.abs().amax((1, 2))
    spread &= plain.extent > 0
    for name in ("scale", "variance", "extent"):
        ours, theirs = (getattr(each, name)[spread] for each in (compiled, plain))
        torch.testing.assert_close(ours, theirs, atol=0, rtol=1e-4)


@pytest.mark.parametrize("form", [standardise, tensors.standardise])
def test_points_that_coincide_have_no_extent(form):
    points = torch.randn(50, 1, 3).expand(-1, 13, -1)
    assert not form(points, torch.rand(50, 13), torch.float32).extent.any()


@pytest.mark.parametrize("form", [standardise, tensors.standardise])
def test_bad_and_empty_rows_are_marked(form):
    points, weights = torch.randn(7, 20, 2), torch.ones(7, 20)
    points[1, 3, 0], points[2, 3, 1] = torch.nan, torch.inf
    weights[3, 0], weights[4, 5], weights[5, 5], weights[6] = -1e-3, torch.nan, torch.inf, 0
    result = form(points, weights, torch.float32)
    assert result.sound.tolist() == [True, False, False, False, False, False, True]
    assert result.usable.tolist() == [True] + [False] * 6


@pytest.mark.parametrize("form", [standardise, tensors.standardise])
def test_the_scale_is_the_mean_distance_without_the_outliers(form):
    points = torch.tensor([-1.0, 1.0] * 10 + [0.0]).double()[None, :, None].repeat(2, 1, 1)
    points[:, -1, 0] = torch.tensor([84.0, 150.0])
    result = form(points, torch.ones(2, 21), torch.float64)
    assert result.centre.flatten().tolist() == pytest.approx([4, 0], abs=1e-12)
    assert result.scale.flatten().tolist() == pytest.approx([160 / 21, 1])
