"""Templates, and the pictures and fields that come of them."""

import io
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.phantoms import decibels, phantom
from torch_lot import LOTEmbedding, Measures, TangentPCA, references
from torch_lot.measures.warping import warp
from torch_lot.sklearn import LOTTransformer
from torch_lot.solvers import pairs


@pytest.fixture(scope="module")
def images():
    sizes, shifts = (0.7, 1.3, 0.7, 1.3), (-0.1, -0.1, 0.1, 0.1)
    return torch.stack([phantom(64, k, shift=x) for k, x in zip(sizes, shifts, strict=True)])[
        :, None
    ]


@pytest.fixture(scope="module")
def template(images):
    return references.template(images)


def test_a_template_is_the_sharp_mean(images, template):
    truth = phantom(64)
    found = template.to_images((64, 64))[0, 0] * truth.sum()
    assert decibels(found, truth) > 28 > 20 > decibels(images.mean(0)[0], truth)


def test_a_template_keeps_its_images_spacing(images):
    measures = Measures.from_images(images[..., ::2, :], spacing=(2, 1))
    found = references.template(Measures.cat([measures]), (32, 64))
    torch.testing.assert_close(found.points[0], measures.points[0])
    with pytest.raises(ValueError, match="use a barycenter"):
        references.template(Measures(torch.randn(3, 50, 2)), (8, 8))


def test_another_image_comes_back_sharp_and_in_its_own_intensity(template):
    image, layer = (
        900 * phantom(64, 1.6, shift=0.03)[None, None],
        LOTEmbedding(template, log_mass=True),
    )
    measures = layer.inverse(layer(image))
    assert measures.mass.item() == pytest.approx(image.sum().item(), rel=1e-4)
    for each in (
        measures,
        measures[0].detach().to(torch.float64),
        pickle.loads(pickle.dumps(measures)),
    ):
        assert decibels(back := each.to_images((64, 64)), image) > 32
    assert back.max() < 1.05 * image.max()


@pytest.mark.parametrize("grid", [(64, 64), (12, 12, 12)])
def test_an_even_image_has_no_rim(grid):
    layer = LOTEmbedding(references.grid(grid), log_mass=True)
    assert (layer.inverse(layer(torch.ones(1, 1, *grid))).to_images(grid) - 1).abs().max() < 0.01


def test_an_image_is_drawn_as_it_is(images):
    drawn = Measures.from_images(images).to_images((64, 64))
    torch.testing.assert_close(
        drawn, images / images.sum((2, 3), keepdim=True), atol=1e-8, rtol=1e-4
    )


@given(st.floats(0.6, 4), st.floats(0.6, 4), st.floats(-0.5, 0.5))
def test_a_stretched_and_sheared_sheet_has_no_grain(down, across, shear):
    matrix = torch.tensor(
        [[down, shear * min(down, across)], [shear * min(down, across), across]]
    ).double()
    cells = torch.stack(torch.meshgrid([torch.arange(60.0) - 29.5] * 2, indexing="ij")).double()
    places = torch.tensordot(matrix, cells, 1)[:, None] + 8
    (image,) = warp(torch.ones(1, 60, 60).double(), places, (16, 16), torch.zeros(1))
    assert image.sum() == pytest.approx(3600)
    assert (image[4:-4, 4:-4] * matrix.det() - 1).abs().max() < 1e-6


def test_a_picture_has_gradients_to_the_embedding(images, template):
    layer = LOTEmbedding(template).double()
    z, change = layer(images[:2].double())
    change, slope = change - z, torch.randn(64, 64).cumsum(0).cumsum(1).double()

    def loss(t):
        return (layer.inverse((z + t * change)[None]).to_images((64, 64)) * slope).sum()

    (found,) = torch.autograd.grad(loss(t := torch.tensor(0.4).double().requires_grad_()), t)
    assert found.item() == pytest.approx((loss(0.401) - loss(0.399)).item() / 0.002, rel=0.02)


def test_a_stretch_has_its_displacement_and_its_change_of_volume():
    image = phantom(48)[None, None]
    start = Measures.from_images(image, spacing=1)
    transport = LOTEmbedding(start).transport(Measures.from_images(image, spacing=(1.5, 1.2)))
    expected = (start.points[0] * torch.tensor([0.5, 0.2])).T.view(2, 48, 48)
    inner, blank = phantom(48, 0.01) > 0.6, image[0, 0] == 0
    assert (transport.displacement[0, 0] - expected)[:, inner].abs().mean() < 0.05
    assert transport.volume_change[0, 0, inner].median() == pytest.approx(1.8, rel=0.01)
    assert not transport.displacement[0, 0, :, blank].any()
    assert (transport.volume_change[0, 0, blank] == 1).all()
    with pytest.raises(ValueError, match="reference on a grid"):
        _ = LOTEmbedding(references.gaussian(70)).transport(image).displacement


@pytest.mark.parametrize("dim", [1, 2, 3, 20])
def test_new_points_follow_the_map(dim):
    reference = references.gaussian(200, dim)
    stretch, new = torch.linspace(1, 2 if dim < 4 else 1, dim), 0.15 * torch.randn(30, dim)
    targets = torch.cat([reference.points * stretch + 5, 3 * reference.points])
    transport = LOTEmbedding(reference, blur=0).transport(targets)
    expected = torch.stack([new * stretch + 5, 3 * new])[:, None]
    torch.testing.assert_close(transport.apply(new), expected, atol=0.01, rtol=0)
    torch.testing.assert_close(transport.apply(torch.stack([new, 2 * new]))[1], 6 * new[None])
    transport = LOTEmbedding(reference).transport(torch.rand(2, 300, dim))
    torch.testing.assert_close(transport.apply(reference.points[0]), transport.maps)


def test_tangent_pca_draws_its_modes_at_full_resolution_and_is_stored_whole(template):
    images = torch.stack([phantom(64, size) for size in (0.8, 1.0, 1.2)])[:, None]
    model, blank = TangentPCA(1, reference=template).fit(images), TangentPCA(1)
    blank.load_state_dict(model.state_dict())
    drawn = blank.geodesic(0, blank.times(images)[:, 0]).to_images((64, 64))
    assert decibels(drawn * images.sum((2, 3), keepdim=True), images) > 30
    assert torch.equal(blank(images), model(images))


def test_the_transformer_gives_images_back(images):
    lot = LOTTransformer("template", log_mass=True).fit(X := images[:, 0].numpy())
    assert decibels(torch.from_numpy(lot.inverse_transform(lot.transform(X))), images[:, 0]) > 32


def test_a_long_batch_shows_its_progress_on_a_terminal(images, template, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(pairs, "LONG", 1)
    monkeypatch.setattr(pairs, "PATIENCE", 0)
    for stream in (Terminal(), io.StringIO()):
        monkeypatch.setattr("sys.stderr", stream)
        LOTEmbedding(template)(images)
        assert ("/4" in stream.getvalue()) == stream.isatty()


def disc(radius):
    return (references.grid((64, 64)).points.norm(dim=2) < radius).float().view(1, 1, 64, 64)


def test_an_image_does_not_shrink_at_its_own_edge():
    change = LOTEmbedding(Measures.from_images(disc(0.6))).transport(disc(0.6)).volume_change
    assert (change - 1).abs().max() < 0.02


def test_the_template_of_a_small_and_a_large_disc_is_even():
    found = references.template(torch.cat([disc(0.37), disc(0.81)])).to_images((64, 64))
    inner = found[disc(0.45) > 0]
    assert inner.std() < 0.015 * inner.mean()


def test_maps_are_drawn_at_their_templates_spacing(images):
    measures = Measures.from_images(images, spacing=(0.5, 1))
    layer = LOTEmbedding(references.template(measures, (64, 64)), log_mass=True)
    back = layer.inverse(layer(measures))
    assert decibels(back.to_images((64, 64)), images) > 28
    joined = Measures.cat([back[:1], back[1:]]).to_images((64, 64), spacing=(0.5, 1))
    torch.testing.assert_close(joined.sum((2, 3)), images.sum((2, 3)), atol=0, rtol=1e-3)


def test_a_template_of_mixed_spacings_takes_the_coarsest(images):
    parts = [Measures.from_images(images[:1, :, ::k], spacing=(k, 1)) for k in (1, 2)]
    points = references.template(Measures.cat(parts), (32, 64)).points
    torch.testing.assert_close(points, parts[1].points)
