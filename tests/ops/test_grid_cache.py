"""The cache of pixel centers that the layers use for images."""

import pytest
import torch

from torch_lot import LOTEmbedding, Measures, as_measures, references
from torch_lot.measures import pixels


@pytest.fixture(autouse=True)
def cache(monkeypatch):
    monkeypatch.setattr(pixels, "_center_cache", {})
    return pixels._center_cache


def test_public_measures_do_not_share_the_cached_centers(cache):
    layer, images = LOTEmbedding(references.gaussian(5)), torch.rand(1, 1, 4, 4).double()
    expected = layer(images)
    assert len(cache) == 1
    for measures in (Measures.from_images(images), as_measures(images)):
        measures.points.mul_(2)
    assert torch.equal(layer(images), expected)


def test_centers_cached_in_inference_mode_can_be_saved_for_backward():
    layer, images = LOTEmbedding(references.gaussian(5)), torch.rand(1, 1, 4, 4)
    with torch.inference_mode():
        layer(images)
    layer(images.requires_grad_()).square().sum().backward()


def test_nothing_is_cached_during_capture(cache, kernel, emulate_capture):
    layer = LOTEmbedding(references.gaussian(5))
    with emulate_capture():
        layer(torch.rand(1, 1, 4, 4))
    assert not cache


def test_a_full_cache_keeps_its_entries(cache, monkeypatch):
    monkeypatch.setattr(pixels, "MAX_CACHED_GRIDS", 1)
    layer = LOTEmbedding(references.gaussian(5))
    for side in (4, 5):
        layer(torch.rand(1, 1, side, side))
    assert [tuple(grid) for grid, _ in cache] == [(4, 4)]
