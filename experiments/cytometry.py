"""Which channels tell leukaemia from normal blood, and how well."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from sklearn.linear_model import RidgeClassifierCV
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from experiments.common import arguments, clouds, save
from torch_lot import plot
from torch_lot.sklearn import LOTTransformer


def main(argv: Sequence[str] | None = None) -> float:
    """Print the cross-validated accuracy, and draw the channels."""
    options = arguments(__doc__, argv, clouds="cytometry_aml", folds=5)
    samples, labels = clouds(options.root, options.clouds)
    names = [f"channel {k + 1}" for k in range(samples[0].shape[1])]
    tables = [pd.DataFrame(points.numpy(), columns=names) for points in samples]
    with np.load(options.root / f"{options.clouds}.npz") as file:
        y = file["classes"][labels.numpy()] if "classes" in file else labels.numpy()
    pipeline = make_pipeline(LOTTransformer(), StandardScaler(), RidgeClassifierCV())
    accuracy = cross_val_score(pipeline, tables, y, cv=options.folds).mean()
    print(f"Cross-validated accuracy: {accuracy:.1%}")
    lot = LOTTransformer().fit(tables)
    save(plot.separation(lot.inverse_transform(lot.transform(tables)), y), options.out, "columns")
    return accuracy


if __name__ == "__main__":
    main()
