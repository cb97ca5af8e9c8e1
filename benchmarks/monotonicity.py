"""Compare monotonic models with LightGBM under the same constraints, and look for violations.

    python benchmarks/monotonicity.py DIRECTORY [NAME ...]

The errors are ratios to that of constrained LightGBM. The violation is the largest step against a
constraint, in standard deviations of the prediction, as each constrained column of some test rows
runs over a grid that extends a whole range beyond each end.
"""

import argparse
import warnings
from functools import partial
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
from deployment import compute_test_error, get_predict_method, measure_cpu_seconds
from peers import list_text_columns
from suite import Table, read_tables

import vacua

CONSTRAINTS = {
    "insurance_charges": {"age": 1, "bmi": 1, "children": 1},
    "blood_transfusion": {"Recency": -1, "Frequency": 1},
    "fish_toxicity": {"MLOGP": 1, "SM1_Dz(Z)": 1},
    "online_shoppers": {"PageValues": 1, "ExitRates": -1, "BounceRates": -1},
    "miami_housing": {"TOT_LVG_AREA": 1, "LND_SQFOOT": 1, "structure_quality": 1},
}
ROW_COUNT = 40
GRID_SIZE = 100


def compute_lightgbm_error(table: Table, constraints: dict[str, int]) -> float:
    """Return the test error of LightGBM with its defaults and these `constraints`."""
    X = pd.concat([table.X, table.X_test]).astype(
        dict.fromkeys(list_text_columns(table.X), "category")
    )
    estimator = lightgbm.LGBMClassifier if table.is_classification else lightgbm.LGBMRegressor
    directions = [constraints.get(name, 0) for name in table.X]
    model = estimator(monotone_constraints=directions, verbose=-1, n_jobs=1)
    model.fit(X[: len(table.X)], table.y.ravel())
    return table.compute_error(get_predict_method(table, model)(X[len(table.X) :]))


def find_largest_violation(table: Table, model, constraints: dict[str, int]) -> float:
    """Return the largest standardized step against the `constraints`, or 0."""
    violation = 0.0
    for name, direction in constraints.items():
        low, high = table.X[name].min(), table.X[name].max()
        quantiles = table.X[name].quantile(np.linspace(0, 1, GRID_SIZE))
        grid = np.union1d(quantiles, np.linspace(2 * low - high, 2 * high - low, GRID_SIZE))
        X = table.X_test.iloc[np.arange(ROW_COUNT).repeat(len(grid))]
        outputs = get_predict_method(table, model)(X.assign(**{name: np.tile(grid, ROW_COUNT)}))
        curves = outputs.reshape(ROW_COUNT, len(grid), -1)[:, :, -1]
        violation = max(violation, np.max(-direction * np.diff(curves)) / curves.std())
    return violation


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("names", nargs="*", default=list(CONSTRAINTS))
    options = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    for table in read_tables(options.directory, options.names):
        constraints = CONSTRAINTS[table.name]
        is_classifier = table.is_classification
        estimator = (
            vacua.KernelLearningClassifier if is_classifier else vacua.KernelLearningRegressor
        )
        peer_error = compute_lightgbm_error(table, constraints)
        cells = []
        for label, option in (("unconstrained", None), ("monotonic", constraints)):
            model = estimator(monotonic_cst=option)
            _, seconds = measure_cpu_seconds(partial(model.fit, table.X, table.y.ravel()))
            cells.append(
                f"{label} {compute_test_error(table, model) / peer_error:.3f} in {seconds:.1f} s"
            )
        violation = find_largest_violation(table, model, constraints)
        print(f"{table.name}: {', '.join(cells)}, violation {violation:.0e}", flush=True)


if __name__ == "__main__":
    main()
