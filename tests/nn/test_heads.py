import errno
import os
import tempfile

import pytest
import torch
from sklearn.covariance import ledoit_wolf
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import Ridge as TheirRidge
from sklearn.linear_model import RidgeCV

from tests.oracles import run_python
from torch_lot import LDA, Ridge, Standardize
from torch_lot.nn.moments import rows, spectrum
from torch_lot.nn.moments.store import Store


@pytest.fixture
def data():
    labels = torch.tensor([0] * 30 + [1] * 20 + [2] * 10)
    mixing = torch.randn(8, 8, dtype=torch.float64)
    return torch.randn(60, 8, dtype=torch.float64) @ mixing + 2 * mixing[labels] + 50, labels


def test_plain_lda_matches_scikit_learn(data):
    ours = LDA(8, 3, shrinkage=0).fit(*data)
    theirs = LinearDiscriminantAnalysis("eigen").fit(*data)
    torch.testing.assert_close(
        ours(data[0]).softmax(1), torch.tensor(theirs.predict_proba(data[0]))
    )
    expected = torch.tensor(theirs.transform(data[0]))
    torch.testing.assert_close(ours.transform(data[0]).abs(), (expected - expected.mean(0)).abs())


def test_the_default_shrinkage_is_ledoit_and_wolfs(data):
    features, labels = data
    residuals = features - torch.stack([features[labels == k].mean(0) for k in range(3)])[labels]
    share = ledoit_wolf(residuals / residuals.std(0, correction=0), assume_centered=True)[1]
    assert 0.01 < share < 0.99
    torch.testing.assert_close(
        LDA(8, 3).double().fit(*data).weight, LDA(8, 3, share).double().fit(*data).weight
    )


def test_one_sample_a_class_gives_the_nearest_mean():
    means, queries = torch.randn(4, 9), torch.randn(50, 9)
    found = LDA(9, 4).fit(means, torch.arange(4))(queries).argmax(1)
    assert torch.equal(found, torch.cdist(queries, means).argmin(1))


def test_a_class_without_samples_is_never_predicted_and_changes_nothing(data):
    features, labels = data
    found = LDA(8, 5).fit(features, 2 * labels)(features).softmax(1)
    torch.testing.assert_close(found[:, ::2], LDA(8, 3).fit(*data)(features).softmax(1))
    with pytest.raises(ValueError, match="below num_classes=2"):
        LDA(8, 2).fit(*data)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(rows, "BLOCK", 100)
    monkeypatch.setattr(spectrum, "STRIP", 3)


@pytest.mark.parametrize("shrinkage", ["auto", 0.3, 0])
def test_more_features_than_samples_give_the_textbook_discriminant(shrinkage, small_blocks):
    labels = torch.arange(45) % 3
    features = torch.randn(45, 60).double().cumsum(1) + torch.randn(3, 60)[labels]
    means = torch.stack([features[labels == k].mean(0) for k in range(3)])
    deviations = (features - means[labels]).std(0, correction=0)
    residuals = (features - means[labels]) / deviations
    share = ledoit_wolf(residuals, assume_centered=True)[1] if shrinkage == "auto" else shrinkage
    covariance = (1 - share) * residuals.T.cov(correction=0) + share * torch.eye(60).double()
    expected = (means - means.mean(0)) / deviations @ covariance.pinverse(1e-10) / deviations
    head = LDA(60, 3, shrinkage).fit(features, labels)
    torch.testing.assert_close(head.weight, expected)
    white = deviations[:, None] * head.axes
    torch.testing.assert_close(white.T @ covariance @ white, torch.eye(2).double())


def test_a_very_wide_head_never_makes_its_covariance():
    labels = torch.arange(30) % 2
    features = torch.randn(30, 2**17) + labels[:, None]
    assert torch.equal(LDA(2**17, 2).fit(features, labels)(features).argmax(1), labels)


@pytest.mark.parametrize("width", [8, 90])
def test_ridge_matches_scikit_learn_and_chooses_by_leaving_one_out(width, small_blocks):
    features = torch.randn(50, width).double().cumsum(1) + 9
    targets = features[:, :2] + torch.randn(50, 2) * torch.tensor([0.3, 2.0]) + 100
    expected = TheirRidge(2.5).fit(features, targets).predict(features)
    found = Ridge(width, 2, 2.5).fit(features, targets)(features)
    torch.testing.assert_close(found, torch.tensor(expected))
    head = Ridge(width, 2).fit(features, targets)
    near = (head.alphas[:, None] * 10 ** (torch.arange(-3, 4).double() / 3)).flatten()
    theirs = RidgeCV(near.numpy(), alpha_per_target=True).fit(features, targets)
    torch.testing.assert_close(head(features), torch.tensor(theirs.predict(features)))


@pytest.mark.parametrize("make", [lambda: LDA(8, 3), lambda: Ridge(8), lambda: Standardize(8)])
def test_batches_from_a_generator_fit_as_one_tensor_does(make, data):
    batches = zip(*(each.split(7) for each in data), strict=True)
    torch.testing.assert_close(make().fit_batches(batches)(data[0]), make().fit(*data)(data[0]))


@pytest.mark.parametrize("budget", [0, 500, 10**6])
def test_a_store_gives_its_rows_back_from_memory_or_disk(budget, data):
    store = Store(budget)
    for batch in zip(*(each.split(7) for each in data), strict=True):
        store.append(*batch)
    assert len(store._memory) <= budget
    for chosen in (slice(5, 33), torch.randperm(60)[:9]):
        torch.testing.assert_close(store.read(chosen), tuple(each[chosen] for each in data))


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_is_named(data, monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **given: open("/dev/full", "wb", **given))  # noqa: SIM115
    with pytest.raises(OSError, match="TMPDIR") as caught:
        Store(0).append(*data)
    assert (caught.value.errno, caught.value.filename) == (errno.ENOSPC, tempfile.gettempdir())


SHARED = """
import sys, torch
from torch import distributed, multiprocessing
from torch_lot import LDA, Ridge, Standardize

def work(rank):
    distributed.init_process_group("gloo", "file://" + sys.argv[1], rank=rank, world_size=3)
    for width in (6, 70):
        torch.manual_seed(0)
        x, y = torch.randn(40, width).double().cumsum(1), torch.arange(40) // 14
        own = [[], [(x[:9], y[:9])], [(x[9:], y[9:])]][rank]
        for make in (Standardize, Ridge, lambda width: LDA(width, 3)):
            shared = make(width).double().fit_batches(own, distributed=True)
            torch.testing.assert_close(shared(x), make(width).fit(x, y)(x))
    print("agreed")

if __name__ == "__main__":
    multiprocessing.spawn(work, nprocs=3)
"""


@pytest.mark.slow
def test_uneven_shares_in_three_processes_fit_as_the_whole_does(tmp_path):
    (script := tmp_path / "shared.py").write_text(SHARED)
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    assert run_python(script, tmp_path / "meeting", env=env).count("agreed") == 3


def test_standardising_spares_constant_features(data):
    features = torch.cat([data[0], torch.full((60, 1), 3.0)], 1).float()
    result = Standardize(9).fit(features)(features)
    torch.testing.assert_close(result.std(0, correction=0), torch.tensor([1.0] * 8 + [0.0]))
    assert result.mean(0).abs().max() < 1e-5


def test_standardising_keeps_float64_far_from_zero_also_through_a_state_dict():
    features = 1.7e9 + torch.randn(300, 3, dtype=torch.float64)
    fitted, loaded = Standardize(3).fit(features), Standardize(3)
    loaded.load_state_dict(fitted.state_dict())
    expected = (features - features.mean(0)) / features.std(0, correction=0)
    for module in (fitted, loaded):
        torch.testing.assert_close(module(features), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_features_that_are_all_constant_become_zeros(dtype):
    features = torch.full((700, 3), 0.1, dtype=dtype)
    assert not Standardize(3).fit(features)(features).any()
    scores = LDA(3, 2).fit(features, torch.arange(700) % 2)(features)
    torch.testing.assert_close(scores.softmax(1), torch.full_like(scores, 0.5))
