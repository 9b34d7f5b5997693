"""The aggregation for PyTorch Geometric."""

import pytest
import torch
from torch_geometric.nn import MeanAggregation, MultiAggregation, SimpleConv, global_max_pool

from torch_lot.pyg import LOTAggregation


@pytest.fixture
def x():
    return torch.randn(12, 5, requires_grad=True)


INDEX, PTR = torch.tensor([0] * 5 + [2] * 7), torch.tensor([0, 5, 5, 12, 12])


def test_an_index_a_pointer_and_neither_give_each_graphs_pool(x):
    readout = LOTAggregation(5, 3)
    first, second = readout.pool(x[None, :5]), readout.pool(x[None, 5:])
    expected = torch.cat([first, 0 * first, second, 0 * first])
    torch.testing.assert_close(readout(x, INDEX, dim_size=4), expected)
    torch.testing.assert_close(readout(x, ptr=PTR), expected)
    torch.testing.assert_close(readout(x, INDEX, dim=0), expected[:3])
    torch.testing.assert_close(readout(x[:5]), first)


def test_it_works_and_trains_inside_a_multi_aggregation(x):
    own = LOTAggregation(5, 3)
    readout, before = (
        MultiAggregation(["mean", own, "max"]),
        own.pool.embedding.reference.points.clone(),
    )
    pooled = readout(x, INDEX)
    torch.testing.assert_close(
        pooled[:, 5:], torch.cat([own(x, INDEX), global_max_pool(x, INDEX)], 1)
    )
    pooled.square().sum().backward()
    assert [each.grad.any() for each in readout.parameters()] == [True, True]
    readout.reset_parameters()
    assert not torch.equal(own.pool.embedding.reference_points, before)


def test_it_aggregates_messages(x):
    layer = SimpleConv(LOTAggregation(5, 2))
    found = layer(x, torch.tensor([[1, 2, 3, 0], [0, 4, 0, 4]]))
    torch.testing.assert_close(found[0], layer.aggr_module.pool(x[None, [1, 3]])[0])
    assert found.any(1).nonzero()[:, 0].tolist() == [0, 4]


def test_misfits_are_refused(x):
    with pytest.raises(ValueError, match="ptr must run from 0 to"):
        LOTAggregation(5)(x, ptr=PTR[1:])
    with pytest.raises(ValueError, match=r"cannot pool input of shape \(12, 5\)"):
        LOTAggregation(6)(x, INDEX)


@pytest.mark.parametrize("given", [{"index": INDEX, "dim_size": 4}, {"ptr": PTR}])
def test_it_compiles_and_exports(x, given):
    torch.compiler.reset()
    readout = MultiAggregation([LOTAggregation(5, 3)]) if "index" in given else LOTAggregation(5, 3)
    compiled = torch.compile(readout, fullgraph=True, backend="aot_eager")
    exported = torch.export.export(readout, (x.detach() + 1,), given).module()
    for other in (compiled, exported):
        torch.testing.assert_close(other(x, **given), readout(x, **given))


@pytest.mark.parametrize(
    ("shape", "dim"), [((12, 4, 5), 0), ((4, 12, 5), -2), ((2, 12, 3, 5), 1), ((12, 0, 5), 0)]
)
@pytest.mark.parametrize("options", [{"index": INDEX, "dim_size": 4}, {"ptr": PTR}])
def test_extra_axes_are_pooled_independently_as_by_the_mean(shape, dim, options):
    nodes = torch.randn(shape)
    pooled = LOTAggregation(5, 3)(nodes, dim=dim, **options)
    expected = MeanAggregation()(nodes, INDEX, dim_size=4, dim=dim)
    torch.testing.assert_close(pooled.unflatten(-1, (3, 5)).mean(-2), expected, atol=5e-3, rtol=0)


def test_max_num_elements_is_accepted_and_drops_no_node(x):
    readout = LOTAggregation(5, 3)
    assert torch.equal(readout(x, INDEX, max_num_elements=2), readout(x, INDEX))


def test_the_feature_axis_cannot_be_the_node_axis(x):
    with pytest.raises(ValueError, match=r"dim=-1 .*feature axis"):
        LOTAggregation(5, 3)(x.T, INDEX, dim=-1)
