import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader
from torchvision import datasets
from torchvision.transforms import v2

from tests.backgrounds import BACKGROUNDS
from torch_lot import LDA, LOTEmbedding, references
from torch_lot.transforms import Embed, RemoveBackground


def test_clean_digits_are_unchanged(mnist):
    assert torch.equal(RemoveBackground()(mnist[0]), mnist[0] / 255)


@pytest.fixture(scope="module")
def score(mnist):
    """The accuracy on 1,000 digits of a head that has seen only clean ones."""
    layer = LOTEmbedding(references.gaussian(70))
    head = LDA(140, 10).fit(layer(mnist[0][:3000]), mnist[1][:3000])
    return lambda images: (head(layer(images)).argmax(1) == mnist[1][4000:]).float().mean()


@pytest.mark.parametrize("name", BACKGROUNDS)
def test_a_clean_model_keeps_its_accuracy_on_any_background(name, mnist, score):
    clean = mnist[0][4000:] / 255
    spoiled = BACKGROUNDS[name](clean)
    assert score(spoiled) < score(clean) - 0.1
    assert score(RemoveBackground()(spoiled)) > score(clean) - 0.03


@given(st.floats(-1000, 1000), st.sampled_from([-50, -1, 0.01, 3]), st.integers(1, 3))
def test_an_object_on_any_level_comes_back_with_its_contrast(level, contrast, dim):
    inner = torch.rand(2, 1, *[5] * dim, dtype=torch.float64)
    objects = torch.nn.functional.pad(inner, [4] * 2 * dim)
    found = RemoveBackground(dim=dim)(level + contrast * objects)
    torch.testing.assert_close(found, abs(contrast) * objects)


@pytest.mark.parametrize(("invert", "kept"), [(True, [0.1, 0]), (False, [0, 0.4])])
def test_a_given_polarity_is_obeyed(invert, kept):
    image = torch.full((1, 9, 9), 0.5)
    image[0, 4, 3:5] = torch.tensor([0.4, 0.9])
    assert RemoveBackground(invert)(image)[0, 4, 3:5].tolist() == pytest.approx(kept)


def test_ink_on_nothing_is_found(mnist):
    digit = mnist[0][0]
    image = v2.functional.to_pil_image(torch.cat([0 * digit, digit]))
    torch.testing.assert_close(RemoveBackground()(image), digit / 255)


def test_a_picture_does_not_depend_on_its_batch_mates(mnist):
    mixed = torch.cat([spoil(mnist[0][:2] / 255) for spoil in BACKGROUNDS.values()])
    alone = torch.stack([RemoveBackground()(image) for image in mixed])
    torch.testing.assert_close(RemoveBackground()(mixed), alone)


def test_the_layer_is_a_data_sets_transform(mnist, mnist_root):
    layer = LOTEmbedding(references.gaussian(20), learnable=True)
    steps = v2.Compose([v2.RandomInvert(1), RemoveBackground(), Embed(layer)])
    digits = torch.utils.data.Subset(datasets.MNIST(mnist_root, transform=steps), range(6))
    ((features, _),) = DataLoader(digits, 6, num_workers=1)
    torch.testing.assert_close(features, layer(mnist[0][:6]), atol=1e-3, rtol=0)
    assert steps(mnist[0][0], torch.tensor(7))[1] == 7
    cloud = torch.randn(30, 2)
    assert torch.equal(Embed(layer)(cloud), layer(cloud[None])[0])


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        (torch.ones(5, 5), "channel axis"),
        (torch.full((1, 5, 5), torch.nan), "not finite"),
    ],
)
def test_a_bad_image_is_refused(image, cause):
    with pytest.raises(ValueError, match=cause):
        RemoveBackground()(image)
