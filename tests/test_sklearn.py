import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from scipy import sparse
from sklearn.datasets import load_digits
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from tests.studies import long_table, study
from torch_lot import LOTEmbedding, Measures, references
from torch_lot.sklearn import LOTTransformer, arrays


def test_every_form_of_images_gives_the_layers_embedding():
    images = load_digits().images[:5, ::-1]
    expected = LOTEmbedding(references.gaussian(70))(torch.tensor(images.copy())[:, None]).numpy()
    for X, shape in (
        (images, None),
        (images[:, None], None),
        (images.reshape(5, 64), (8, 8)),
        (list(images), (8, 8)),
    ):
        np.testing.assert_array_equal(LOTTransformer(image_shape=shape).fit_transform(X), expected)


def test_a_grid_search_over_references():
    X, y = load_digits(return_X_y=True)
    pipeline = make_pipeline(
        LOTTransformer(size=16, image_shape=(8, 8)), StandardScaler(), RidgeClassifier()
    )
    grid = [{"lottransformer__reference": ["grid", "kmeans"]}]
    grid.append({"lottransformer__reference": ["barycenter"], "lottransformer__per_class": [1]})
    search = GridSearchCV(pipeline, grid, cv=2, error_score="raise").fit(X[:400], y[:400])
    assert search.cv_results_["mean_test_score"].min() > 0.7
    assert len(search.best_estimator_[0].get_feature_names_out()) in (32, 320)


def test_ragged_clouds_in_a_pipeline():
    random = np.random.default_rng(0)
    X = [random.normal(size=(40 + k, 3)) * (1 + k % 2) for k in range(30)]
    assert (
        cross_val_score(
            make_pipeline(LOTTransformer(size=8), RidgeClassifier()), X, [0, 1] * 15
        ).mean()
        > 0.9
    )


@pytest.mark.parametrize(
    ("X", "advice"),
    [
        (np.ones((4, 50, 2)), r"image_shape.*list\(X\)"),
        (list(np.ones((4, 8, 8))), "image_shape.*Measures"),
        (np.ones((4, 8, 8, 3)), "channels first"),
    ],
)
def test_an_ambiguous_input_is_refused(X, advice):
    with pytest.raises(ValueError, match=advice):
        LOTTransformer().fit(X)


@pytest.mark.parametrize("state", [None, np.int64(1), np.random.RandomState(0)])
def test_any_random_state_will_do(state):
    assert LOTTransformer("kmeans", 4, random_state=state).fit_transform(
        np.ones((3, 8, 8))
    ).shape == (3, 8)


def accuracy(X, y, **options):
    pipeline = make_pipeline(LOTTransformer(size=8, **options), StandardScaler(), RidgeClassifier())
    return cross_val_score(pipeline, X, y, cv=3, error_score="raise").mean()


def test_the_columns_of_tables_are_scaled_so_their_units_do_not_matter():
    tables, labels = study(30)
    assert (
        accuracy(tables, labels["group"])
        == 1
        > accuracy(tables, labels["group"], scale_columns=False)
    )
    converted = [table * [1e-3, 1e6, 1] + 5 for table in tables]
    found = [LOTTransformer(size=8).fit_transform(each) for each in (tables, converted)]
    np.testing.assert_allclose(*found, atol=0.01)


def test_columns_are_matched_by_name_in_pandas_and_polars():
    tables, _ = study(6)
    lot = LOTTransformer(size=8).fit(tables)
    turned = [table.iloc[:, ::-1] for table in tables]
    for each in (turned, [pl.DataFrame(table.to_dict("list")) for table in turned]):
        np.testing.assert_array_equal(lot.transform(each), lot.transform(tables))
    with pytest.raises(ValueError, match="Sample 1 has a column 'id'"):
        lot.transform([tables[0], tables[1].assign(id=3)])
    with pytest.raises(ValueError, match="Sample 0 has no column 'FSC'"):
        lot.transform([tables[0].iloc[:, 1:]])
    with pytest.warns(UserWarning, match="does not have valid feature names"):
        lot.transform([tables[0].to_numpy()])


def test_a_frame_of_flat_images_is_matched_by_name_too():
    X = load_digits(as_frame=True).data[:5]
    lot = LOTTransformer(size=8, image_shape=(8, 8)).fit(X)
    np.testing.assert_array_equal(lot.transform(X.iloc[:, ::-1]), lot.transform(X))
    with pytest.raises(ValueError, match="column 'id'"):
        lot.transform(X.assign(id=1))


def test_features_are_named_after_the_columns():
    tables, _ = study(6)
    lot = LOTTransformer(size=2, log_mass=True).set_output(transform="pandas").fit(tables)
    assert (list(lot.feature_names_in_), lot.n_features_in_) == (["FSC", "CD3", "CD4"], 3)
    moved = lot.transform([tables[0].assign(CD3=tables[0]["CD3"] + 0.01)]) - lot.transform(
        tables[:1]
    )
    assert list(moved) == ["FSC_0", "CD3_0", "CD4_0", "FSC_1", "CD3_1", "CD4_1", "log_mass"]
    assert list(moved.columns[moved.abs().iloc[0] > 0.01]) == ["CD3_0", "CD3_1"]
    with pytest.raises(ValueError, match="not equal to feature_names_in_"):
        lot.get_feature_names_out(["a", "b", "c"])


def test_a_long_table_gives_a_row_for_each_sample_in_order_of_appearance():
    tables, labels = study(6)
    long = long_table(tables[::-1], labels[::-1]).drop(columns="group")
    lot = LOTTransformer(size=8, sample_column="who").set_output(transform="pandas")
    found = lot.fit_transform(long)
    assert list(found.index) == list(labels["file"][::-1])
    np.testing.assert_array_equal(found, LOTTransformer(size=8).fit_transform(tables[::-1]))
    with pytest.raises(ValueError, match="another order"):
        lot.fit(long, labels.set_index("file")["group"])


@pytest.fixture
def counted():
    """Counts on one support, whose classes favour its two ends."""
    random, y = np.random.default_rng(0), np.arange(18) % 2
    support = random.normal(size=(40, 3))
    return random.poisson(np.exp(np.outer(2 * y - 1, support[:, 0]))), support, y


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support")
def test_every_form_of_weighted_clouds_gives_the_layers_embedding(counted, monkeypatch):
    monkeypatch.setattr(arrays, "CHUNK", 200)
    (counts, support, y), reference = counted, references.gaussian(8, 3)
    measures = Measures(torch.tensor(support).expand(18, -1, -1), torch.tensor(counts))
    tables = [pd.DataFrame(support, columns=list("xyz")).assign(n=row) for row in counts]
    on_support, tensor = {"support": support}, torch.tensor(counts)
    for X, options in (
        (measures, {}),
        ([(support, row) for row in counts], {}),
        (tables, {"weight_column": "n", "scale_columns": False}),
        (counts, on_support),
        (sparse.csr_matrix(counts), on_support),
        (sparse.coo_array(counts), on_support),
        (tensor.to_sparse(), on_support),
        (tensor.to_sparse_csr(), on_support),
    ):
        found = LOTTransformer(reference, **options).fit_transform(X)
        np.testing.assert_allclose(found, LOTEmbedding(reference)(measures), atol=2e-3)
        assert isinstance(X, torch.Tensor) or accuracy(X, y, **options) > 0.9


def test_a_bad_row_of_counts_is_named(counted, monkeypatch):
    monkeypatch.setattr(arrays, "CHUNK", 200)
    counts, support, _ = counted
    lot = LOTTransformer(size=8, support=support).fit(counts)
    counts[15] = 0
    with pytest.raises(ValueError, match="Sample 15 is empty"):
        lot.transform(sparse.csr_array(counts))


def test_the_inverse_gives_back_what_the_reference_can_hold():
    tables = [table[:20] for table in study(4)[0]]
    lot = LOTTransformer(size=20, blur=0).fit(tables)
    for back, table in zip(lot.inverse_transform(lot.transform(tables)), tables, strict=True):
        back, table = (each.sort_values("FSC", ignore_index=True) for each in (back, table))
        pd.testing.assert_frame_equal(back, table, atol=1e-6)
    counts, support = np.array([[1, 0, 3], [2, 2, 0]]), np.array([[0.0], [1], [5]])
    lot = LOTTransformer(size=4, blur=0, support=support).fit(counts)
    np.testing.assert_allclose(lot.inverse_transform(lot.transform(counts)).toarray(), counts / 4)


def test_flat_images_come_back_flat(mnist):
    X = mnist[0][:3].flatten(1).numpy()
    lot = LOTTransformer(size=200, image_shape=(28, 28)).fit(X)
    back = lot.inverse_transform(lot.transform(X))
    assert min(np.corrcoef(*pair)[0, 1] for pair in zip(back, X, strict=True)) > 0.85


def test_ink_is_embedded_as_the_clean_picture_is(mnist):
    clean, lot = mnist[0][:5, 0].numpy(), LOTTransformer(size=8, remove_background=True)
    expected = LOTTransformer(size=8).fit_transform(clean)
    np.testing.assert_allclose(lot.fit_transform(255 - clean), expected, atol=1e-4)
    with pytest.raises(ValueError, match="remove_background is for images"):
        lot.fit([np.ones((5, 2))])


def test_the_inverse_takes_features_by_name():
    tables, _ = study(4)
    lot = LOTTransformer(size=3).set_output(transform="pandas")
    features = lot.fit_transform(tables)
    assert lot.inverse_transform(features.iloc[:, ::-1])[0].equals(
        lot.inverse_transform(features)[0]
    )
