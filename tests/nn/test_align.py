"""Each alignment is blind to its group. Edges, which go before it."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from torch_lot import Align, Edges, Measures, SlicedEmbedding
from torch_lot.functional import align, edges

SEEDS = st.integers(0, 10**6)


def shape(count, dim):
    """A lopsided cloud, which no turn or mirror maps onto itself."""
    generator = torch.Generator().manual_seed(dim)
    corners = torch.randn(dim + 3, dim, generator=generator)
    shares = torch.arange(1.0, dim + 4).multinomial(count, True)
    return corners[shares] + 0.15 * torch.randn(count, dim)


def turns(count, dim, mirrored=False):
    found = torch.linalg.qr(torch.randn(count, dim, dim)).Q
    found[..., 0] *= found.det()[:, None] * (-1 if mirrored else 1)
    return found


@given(st.sampled_from(["shift", "scale", "shear"]), st.integers(1, 4), SEEDS)
def test_the_result_does_not_change_under_the_group(kind, dim, seed):
    torch.manual_seed(seed)
    x, weights = torch.randn(3, 12, dim).double(), torch.rand(3, 12)
    matrix = torch.eye(dim) + torch.randn(3, dim, dim).tril(-1) * (kind == "shear")
    matrix = matrix * (1 if kind == "shift" else torch.randn(3, 1, 1).mul(3).exp())
    moved = x @ matrix.double().mT + torch.randn(3, 1, dim) * 100
    found = Align(kind)(x, weights)
    assert_close(Align(kind)(moved, weights).points, found.points)
    assert_close(found.weights, Measures(x, weights).weights)
    points, shares = found.points, found.weights[..., None]
    assert (points * shares).sum(1).abs().max() < 1e-12
    if kind != "shift":
        assert_close((points.norm(dim=2, keepdim=True) * shares).sum(1), x.new_ones(3, 1))
    if kind == "shear":
        assert ((points * shares).mT @ points).tril(-1).abs().max() < 1e-9


@pytest.mark.parametrize(
    ("dim", "mirrored"), [(1, True), (2, False), (2, True), (3, False), (5, True)]
)
def test_a_rotation_does_not_change_under_turns_or_reordering(dim, mirrored):
    x = shape(300, dim)
    layer = Align("rotation", x[:200], reflections=mirrored)
    moved = x @ torch.cat([turns(3, dim), turns(3, dim, mirrored)]).mT + torch.randn(6, 1, dim)
    order = torch.randperm(300)
    found = layer(moved[:, order]).points
    assert_close(found, layer(x[None]).points[:, order].expand_as(found), atol=0.02, rtol=0)
    assert (found - (x - x.mean(0))[order]).norm(dim=2).mean() < 0.5  # the reference's own pose


def test_a_mirror_image_is_kept_apart_unless_reflections_are_asked_for():
    x = shape(200, 2)
    first, second = Align("rotation", x)(torch.stack([x, x.flip(1)])).points
    assert (first - second).norm(dim=1).mean() > 0.3


def test_a_reference_is_fitted_to_turned_shapes_and_is_saved():
    poses = turns(8, 3)
    clouds = [shape(150 + k, 3) @ pose.T for k, pose in enumerate(poses)]
    with pytest.raises(ValueError, match=r"fit\(data\)"):
        Align("rotation")(clouds)
    layer, twin = Align("rotation").fit(clouds[:5]), Align("rotation")
    twin.load_state_dict(layer.state_dict())
    rows = zip(clouds, twin(clouds), poses, strict=True)
    found = [pose.T @ (x - x.mean(0)).pinverse() @ row.points[0] for x, row, pose in rows]
    assert all((each - found[0]).norm() < 0.4 for each in found)


@pytest.mark.parametrize("kind", ["shift", "scale", "shear", "rotation"])
def test_every_form_of_input_and_channels_that_move_together(kind):
    images = torch.rand(3, 2, 6, 14).sub(0.2).relu().triu()  # a round shape has no clear pose
    reference = shape(20, 2) if kind == "rotation" else None
    pixels, found = Measures.from_images(images), Align(kind, reference)(images)
    together = align(images.sum(1, keepdim=True).numpy(), kind, reference).points
    assert_close(found.points, together.repeat_interleave(2, 0), atol=5e-3, rtol=0)
    assert_close(found.mass, pixels.mass)
    layer = SlicedEmbedding(channels=2)
    for x in (Measures(pixels.points, images.flatten(2).flatten(0, 1)), Measures.cat([pixels])):
        assert_close(layer(Align(kind, reference, channels=2)(x)), layer(found), atol=5e-3, rtol=0)
    assert len(Align(kind, reference)(images[:0])) == 0


@pytest.mark.parametrize("kind", ["scale", "shear"])
def test_units_offsets_and_degenerate_measures(kind):
    x = torch.randn(2, 50, 2)
    for moved in (x * 1e-20, x * 1e20, x.double() + 1e9):
        assert_close(align(moved, kind).points.float(), align(x, kind).points)
    x[0], x[1, :, 0] = torch.tensor([3.1, 4.7]), 0.3  # one point, and a line
    weights = torch.rand(3, 50) * torch.tensor([[1], [1], [0]])
    x = torch.cat([x, x[1:]]).requires_grad_()
    found = Align(kind)(x, weights.requires_grad_()).points
    assert found[0].abs().max() < 1e-5
    assert found[1, :, 0].abs().max() < 1e-5 < found[1, :, 1].std()
    assert all(each.isfinite().all() for each in torch.autograd.grad(found.sum(), [x, weights]))


def test_gradients_follow_the_moments_and_hold_a_rotation_fixed():
    x, weights = torch.randn(2, 6, 3).double().requires_grad_(), torch.rand(2, 6).double()
    shear = Align("shear")
    assert torch.autograd.gradcheck(
        lambda *both: shear(*both).points, [x, weights.requires_grad_()]
    )
    found = Align("rotation", shape(9, 3))(x).points
    turn = (x - x.mean(1, keepdim=True)).detach().pinverse() @ found.detach()
    expected = (x - x.mean(1, keepdim=True)) @ turn
    assert_close(*(torch.autograd.grad(each.sin().sum(), x)[0] for each in (found, expected)))


def test_bad_input_and_options_are_refused():
    x = torch.randn(3, 5, 2)
    x[1, 2] = torch.inf
    with pytest.raises(ValueError, match="Sample 1 has a point that is not finite"):
        Align("scale")(x)
    with pytest.raises(ValueError, match="must be one of"):
        Align("affine")
    with pytest.raises(ValueError, match='are for "rotation"'):
        Align("shift", reflections=True)
    with pytest.raises(ValueError, match="need one 2-D reference"):
        Align("rotation", torch.randn(5, 3))(x)


def test_the_edges_of_a_disc_point_inwards_whatever_its_size_and_background():
    radii = Measures.from_images(torch.ones(1, 1, 64, 64)).points.norm(dim=2).view(1, 1, 64, 64)
    for radius, background in ((0.3, 0.0), (0.7, -5.0)):
        found = Edges()(((radius - radii) / 0.02).sigmoid() + background)
        places, directions = found.points[0].split(2, 1)
        assert found.weights[0] @ places.norm(dim=1) == pytest.approx(radius, rel=0.03)
        assert found.weights[0] @ (places + directions).norm(dim=1) < 0.15 * radius


def test_edges_have_gradients_and_compile_with_an_alignment_and_a_layer():
    volumes = torch.rand(1, 2, 3, 4, 3).double().requires_grad_()
    assert torch.autograd.gradcheck(
        lambda x: ((m := edges(x)).points, m.weights), volumes, fast_mode=True
    )
    net, images = (
        nn.Sequential(Edges(), Align("shear"), SlicedEmbedding(4, 5, 3)),
        torch.rand(2, 1, 6, 6),
    )
    assert_close(torch.compile(net, fullgraph=True, backend="aot_eager")(images), net(images))


def test_channels_are_remembered_from_one_step_to_the_next():
    images = torch.rand(4, 3, 6, 6) ** 9
    once = Align("shift")(images)
    assert_close(Align("shift")(once.to(torch.float64).detach()).points.float(), once.points)
    assert_close(*(Align("shear", channels=k)(Edges()(images)).points for k in (None, 3)))
    for layer, x in ((SlicedEmbedding(2), once), (SlicedEmbedding(4), Edges()(images))):
        with pytest.raises(ValueError, match="use channels=3"):
            layer(x)


@pytest.mark.parametrize("seed", [0, 11])
def test_a_shape_whose_axes_are_all_alike_has_one_pose_too(seed):
    torch.manual_seed(seed)
    layer = Align("rotation", torch.rand(100, 3) ** 2 * torch.tensor([3.0, 2.0, 1.0]))
    cube = torch.cartesian_prod(*[torch.tensor([-1.0, 1.0])] * 3)
    for corners in (cube, torch.cat([torch.eye(3), -torch.eye(3)])):
        features = SlicedEmbedding(3)(layer(corners @ turns(40, 3)))
        assert (features - features[0]).norm(dim=1).max() < 0.02 * features[0].norm()


def test_faint_edges_have_the_gradients_that_float64_gives():
    axis = torch.linspace(-1, 1, 64)
    image = (-(axis[:, None] ** 2 + axis**2) / 0.02).exp()[None, None]
    gradients = []
    for pixels in (image.clone().requires_grad_(), image.double().requires_grad_()):
        edges = Edges()(pixels)
        loss = (edges.weights[..., None] * (edges.points + 0.5).square()).sum()
        gradients += torch.autograd.grad(loss, pixels)
    assert (gradients[0] - gradients[1]).norm() < 0.01 * gradients[1].norm()
