"""The nearest-subspace head."""

import pytest
import torch
from torch.testing import assert_close

from torch_lot import NearestSubspace, SlicedEmbedding
from torch_lot.datasets.jitter import Jitter
from torch_lot.datasets.splits import ranks_in_class
from torch_lot.nn import subspace


def distances(x, samples, k):
    """Squared and over ``k``, by a dense solve."""
    gaps, eye = x - samples.mean(0), torch.eye(x.shape[1])
    return (gaps * torch.linalg.solve(samples.T.cov(correction=0) + k * eye, gaps.T).T).sum(1)


@pytest.mark.parametrize(("count", "width"), [(60, 4), (9, 30)])
def test_scores_have_their_closed_form_from_tensors_or_batches(count, width):
    x, labels = torch.randn(count, width).double() + 1e6, torch.arange(count) % 3
    queries, k = torch.randn(7, width).double() + 1e6, 0.01 * x.var(0, correction=0).sum()
    expected = [-8 * distances(queries, x[labels == c], k).log1p() for c in range(3)]
    batches = zip(x.split(4), labels.split(4), strict=True)
    for head in (
        NearestSubspace(width, 3, 0.01).fit(x.numpy(), labels.numpy()),
        NearestSubspace(width, 3, 0.01).fit_batches(batches),
    ):
        assert_close(head(queries), torch.stack(expected, 1))


def test_leaving_a_sample_out_is_fitting_without_it():
    x, k = torch.randn(5, 8).double(), torch.tensor([1e-3, 0.3]).double()
    variances, vectors = torch.linalg.eigh(x.T.cov(correction=0))
    span = subspace._Span(x.mean(0), variances[-4:], vectors.T[-4:])
    found = span.distances(x[:1], torch.tensor([True]), 5, k)
    assert_close(found[0], torch.cat([distances(x[:1], x[1:], each) for each in k]))


def test_one_sample_a_class_is_enough_and_an_absent_class_is_never_predicted():
    x, queries = torch.randn(3, 5), 100 * torch.randn(50, 5)
    head = NearestSubspace(5, 4).fit(x, torch.tensor([0, 1, 3]))
    assert_close(
        head(queries).argmax(1), torch.tensor([0, 1, 3])[torch.cdist(queries, x).argmin(1)]
    )


def test_the_softness_suits_itself_to_the_data(mnist):
    """Shifts have a large variance, which calls for a far smaller share of it than noise does."""
    jitter, labels = Jitter(canvas=48, shift=1.0), mnist[1][:1200]
    shifted = SlicedEmbedding(2, 12, 12)(jitter(mnist[0][:1200] / 255, jitter.draw(1200)))
    noisy = torch.randn(10, 40)[labels] + 2 * torch.randn(1200, 40)
    training = ranks_in_class(labels, torch.default_generator) < 30

    def accuracy(x, softness):
        head = NearestSubspace(x.shape[1], 10, softness).fit(x[training], labels[training])
        return (head(x).argmax(1) == labels)[~training].float().mean()

    for x, good, bad in ((shifted, 1e-5, 0.1), (noisy, 0.1, 1e-5)):
        assert accuracy(x, "auto") > accuracy(x, good) - 0.02 > accuracy(x, bad) + 0.1


def test_a_state_loads_into_any_twin_and_survives_half_precision():
    x, labels = torch.randn(30, 6), torch.arange(30) % 2
    head, other = NearestSubspace(6, 2).fit(x, labels), NearestSubspace(6, 2).fit(x[:4], labels[:4])
    for twin in (other, NearestSubspace(6, 2)):
        twin.load_state_dict(head.state_dict())
        assert_close(twin(x), head(x))
    assert_close(other.half()(x), head(x).half())
    with pytest.raises(ValueError, match="below num_classes=2"):
        head.fit(x, labels + 1)


def test_a_few_features_in_large_units_do_not_drown_the_rest():
    """The masses of signed signals follow their amplitudes, which say nothing here."""
    labels, times = torch.arange(100) % 2, torch.linspace(0, 6, 200)
    x = ((1 + labels[:, None]) * times + 0.1 * torch.randn(100, 1)).sin() * (
        1 + 3 * torch.rand(100, 1)
    )
    features = SlicedEmbedding(1, signed=True)(x[:, None])
    head = NearestSubspace(66, 2).fit(features[:2], labels[:2])
    assert (head(features).argmax(1) == labels).float().mean() > 0.95
