"""Measure each part of the default estimator: the error without it, over the error with it.

python benchmarks/ablation.py DIRECTORY [TABLE ...] [--rows 4000] [--ablations "no codes" ...]
"""

import argparse
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import pandas as pd
from peers import run_vacua
from suite import compute_geometric_mean, read_tables

from vacua.learning.config import TrainingConfig

DEFAULT_CONFIG = TrainingConfig()


def disable_components(*names):
    """Return the default config without the kernel components in `names`."""
    components = tuple(name for name in DEFAULT_CONFIG.components if name not in names)
    return TrainingConfig(components=components)


def disable_features(*names):
    """Return the default config without the feature types in `names`."""
    features = tuple(name for name in DEFAULT_CONFIG.features if name not in names)
    return TrainingConfig(features=features)


ABLATIONS = {
    "default": DEFAULT_CONFIG,
    "one member": TrainingConfig(max_members=1),
    "no plain form": TrainingConfig(families=("flexible",)),
    "no flexible form": TrainingConfig(families=("plain",)),
    "no products": disable_components("product", "additive"),
    "no fine": disable_components("fine"),
    "no scan": disable_components("scanned"),
    "no warps": TrainingConfig(uses_warps=False),
    "evidence": TrainingConfig(criterion="evidence"),
    "no link": TrainingConfig(tries_link=False),
    "no levels": TrainingConfig(adjusts_targets=False),
} | {f"no {name}": disable_features(name) for name in DEFAULT_CONFIG.features}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("tables", nargs="*")
    parser.add_argument("--rows", type=int, default=4000, help="training rows to use, at most")
    parser.add_argument("--ablations", nargs="+", choices=ABLATIONS, default=list(ABLATIONS))
    options = parser.parse_args()

    errors = defaultdict(dict)
    for full_table in read_tables(options.directory, options.tables):
        table = replace(full_table, X=full_table.X[: options.rows], y=full_table.y[: options.rows])
        for name in dict.fromkeys(["default", *options.ablations]):
            prediction = run_vacua(table, training_config=ABLATIONS[name])
            errors[name][table.name] = table.compute_error(prediction)

    ablated_errors = pd.DataFrame(errors)
    default_errors = ablated_errors.pop("default")
    ratios = ablated_errors.div(default_errors, axis=0)
    ratios.loc["geometric mean"] = compute_geometric_mean(ratios)
    print(ratios.to_string(float_format="{:.3f}".format))


if __name__ == "__main__":
    main()
