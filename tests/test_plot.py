import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch

from tests.phantoms import phantom
from tests.studies import study
from torch_lot import LOTEmbedding, Measures, TangentPCA, plot, references
from torch_lot.sklearn import LOTTransformer


@pytest.fixture(autouse=True)
def _close():
    yield
    plt.close("all")


def test_arrows_follow_the_map_as_images_are_oriented():
    reference = references.gaussian(9)
    figure = plot.transport_map(
        LOTEmbedding(reference, blur=0), reference.points + torch.tensor([1, 2])
    )
    arrows = figure.axes[0].collections[-1]
    np.testing.assert_allclose([arrows.U, arrows.V], [[2] * 9, [1] * 9], atol=1e-6)
    assert figure.axes[0].yaxis_inverted()


@pytest.mark.parametrize("dim", [1, 2, 3])
@pytest.mark.parametrize("as_images", [False, True])
def test_a_geodesic_has_a_drawn_panel_for_each_measure(dim, as_images):
    figure = plot.geodesic(Measures(torch.rand(4, 20, dim)), (8,) * dim if as_images else None)
    assert [ax.has_data() for ax in figure.axes] == [True] * 4


def test_a_head_that_reads_height_shows_the_mean_moving_down():
    layer = LOTEmbedding(references.gaussian(9))
    embeddings = layer(0.1 * torch.randn(1, 9, 2) + 0.2 * torch.randn(200, 1, 2))
    figure = plot.linear_head(layer, torch.tensor([[1.0, 0.0] * 9]), embeddings, (28, 28))
    heights = [ax.images[0].get_array().sum(1) @ np.arange(28) for ax in figure.axes]
    np.testing.assert_allclose(np.diff(heights), 0.2 * 14, rtol=0.2)


@pytest.mark.parametrize(("label", "first"), [("group", "old"), ("age", "lowest third")])
def test_the_column_that_separates_the_classes_is_drawn_first(label, first):
    tables, labels = study(30)
    lot = LOTTransformer("kmeans", 12).fit(tables)
    figure = plot.separation(lot.inverse_transform(lot.transform(tables)), labels[label])
    bars, curves = figure.axes[:2]
    assert bars.get_yticklabels()[0].get_text() == curves.get_xlabel() == "CD3"
    assert bars.patches[0].get_width() > 0.4 > 0.15 > bars.patches[1].get_width()
    assert figure.legends[0].get_texts()[0].get_text() == first


def test_the_modes_of_many_columns_show_the_one_that_moves():
    clouds = torch.randn(1, 20, 5) + torch.linspace(-2, 2, 7)[:, None, None] * torch.eye(5)[3]
    model = TangentPCA(1, 20).fit(clouds)
    assert plot.modes(model, columns=list("abcde")).axes[0].get_xlabel() == "d"


def panels(figure):
    return [ax.images[0] for ax in figure.axes]


@pytest.mark.parametrize("labels", [["small", "wide"] * 4, np.arange(8) % 2 + np.arange(8) / 99])
def test_the_discriminant_runs_from_one_group_to_the_other(labels):
    images = torch.stack([phantom(40, 1 + k % 2 / 2 + k / 99) for k in range(8)])[:, None]
    layer = LOTEmbedding(references.template(images), log_mass=True)
    figure = plot.discriminant(layer, layer(images), labels, (40, 40), (-1, 1), cmap="magma")
    *ends, change = (each.get_array() for each in panels(figure))
    for end, group in zip(ends, (images[::2], images[1::2]), strict=True):
        assert np.abs(end - group.mean(0)[0].numpy()).mean() < 0.015
    np.testing.assert_allclose(change, ends[1] - ends[0], atol=1e-6)
    assert [ax.get_xlabel() for ax in figure.axes[:2]] in (["small", "wide"], ["low", "high"])
    assert panels(figure)[0].get_cmap().name == "magma"


def test_a_volume_is_drawn_as_its_slices_with_square_pixels():
    volume = phantom(16, dim=3)[::2]
    measures, options = (
        Measures.from_images(volume[None, None], spacing=(2, 1, 1)),
        {"spacing": (2, 1, 1)},
    )
    assert panels(plot.geodesic(measures, volume.shape, **options))[0].get_size() == (48, 16)
    (panel,) = panels(plot.geodesic(measures, volume.shape, slices=[(0, 3)], **options))
    np.testing.assert_allclose(panel.get_array(), volume[3] / volume.sum(), atol=1e-7)


def test_each_channel_has_its_row_and_no_change_is_white():
    pairs = [[phantom(32), phantom(32, 1 + k % 2 + k / 99)] for k in range(6)]
    images = torch.stack([torch.stack(pair) for pair in pairs])
    layer = LOTEmbedding(references.template(images), channels=2)
    figure = plot.discriminant(layer, layer(images), [0, 1] * 3, (32, 32), (-1, 1))
    same, changed = (panel.norm(panel.get_array()) for panel in panels(figure)[2::3])
    assert np.abs(same - 0.5).max() < 0.01 < 0.4 < np.abs(changed - 0.5).max()


def discs_and_their_discriminant(spot, growth=0.0):
    across, labels = torch.linspace(-1, 1, 32), torch.arange(12) % 2
    radii = (across[:, None] ** 2 + across**2).sqrt()
    sizes = 0.6 + growth * labels + 0.01 * torch.rand(12)
    discs = (30 * (sizes[:, None, None] - radii)).sigmoid()
    images = (discs + spot * labels[:, None, None] * (-40 * radii**2).exp())[:, None]
    layer = LOTEmbedding(references.template(images))
    return plot.discriminant(layer, layer(images), labels, (32, 32)).axes


@pytest.mark.parametrize(("spot", "growth"), [(1.0, 0.0), (0.0, 0.2)])
def test_neither_a_bright_spot_nor_a_larger_size_dims_a_panel(spot, growth):
    pictures = [ax.images[0] for ax in discs_and_their_discriminant(spot, growth)[:-1]]
    greys = [each.norm(each.get_array())[16, 10] for each in pictures]
    assert min(greys) > 0.9 * max(greys)


def test_the_difference_says_how_large_it_is():
    labels = [discs_and_their_discriminant(spot)[-1].get_xlabel() for spot in (0.05, 1.0)]
    faint, strong = (float(each.removeprefix("up to ").removesuffix("%")) for each in labels)
    assert 2 < faint < 10
    assert strong > 30
