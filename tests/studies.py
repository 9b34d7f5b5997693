"""A made-up study, in which only the spread of the faintest column tells samples apart."""

import numpy as np
import pandas as pd


def study(count, seed=0):
    """A table for each sample, and a table of their labels."""
    random = np.random.default_rng(seed)
    ages = np.arange(count) % 2 * 40 + random.uniform(20, 30, count)
    tables = [
        pd.DataFrame(
            {
                "FSC": random.normal(1e6, 1e4, 100 + k),
                "CD3": random.normal(0, age / 1e4, 100 + k),
                "CD4": random.exponential(size=100 + k),
            }
        )
        for k, age in enumerate(ages)
    ]
    names = [f"{k:03}" for k in range(count)]
    return tables, pd.DataFrame(
        {"file": names, "group": np.where(ages > 45, "old", "young"), "age": ages}
    )


def save_study(root, count, seed=0):
    tables, labels = study(count, seed)
    root.mkdir(parents=True)
    for name, table in zip(labels["file"], tables, strict=True):
        table.to_csv(root / f"{name}.csv", index=False)
    return labels


def long_table(tables, labels):
    parts = zip(tables, labels["file"], labels["group"], strict=True)
    return pd.concat([table.assign(who=name, group=group) for table, name, group in parts])
