"""Compare deviance and pinball loss with boosted trees', on tables of counts and amounts.

    python benchmarks/likelihoods.py DIRECTORY ... [--tables NAME ...] [--split 0]

vacua has its default settings. LightGBM and CatBoost are trained on the table's own deviance, and
LightGBM also on each quantile. Both stop early on a fifth of the training rows.
"""

import argparse
import warnings
from pathlib import Path

import catboost
import lightgbm
import numpy as np
import pandas as pd
from sklearn.metrics import mean_pinball_loss, mean_tweedie_deviance
from suite import Table, compute_geometric_mean, count_training_rows, read_tables

from vacua import KernelLearningRegressor

# The Tweedie power of each table: 1 for counts, and 1.5 for amounts.
POWERS = {
    "recreation_trips": 1.0,
    "bikeshare": 1.0,
    "rand_medexp": 1.5,
    "forest_fires": 1.5,
    "aus_claim_amount": 1.5,
    "insurance_charges": 1.5,
    "cps88_wages": 1.5,
}
QUANTILES = 0.1, 0.5, 0.95
TREE_COUNT = 2000
LEARNING_RATE = 0.05
STOPPING_ROUNDS = 50


def encode_categories(table: Table) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the training and the test inputs of `table`, with its text columns as categories."""
    X = pd.concat([table.X, table.X_test])
    for name in X.select_dtypes(exclude="number"):
        X[name] = X[name].astype(str).fillna("").astype("category")
    return X[: len(table.X)], X[len(table.X) :]


def predict_lightgbm(table: Table, **options) -> np.ndarray:
    """Return the test predictions of LightGBM with these `options`."""
    X, X_test = encode_categories(table)
    y = table.y[:, 0]
    n = count_training_rows(len(y))
    model = lightgbm.LGBMRegressor(
        n_estimators=TREE_COUNT, learning_rate=LEARNING_RATE, verbose=-1, **options
    )
    early_stopping = lightgbm.early_stopping(STOPPING_ROUNDS, verbose=False)
    model.fit(X[:n], y[:n], eval_X=X[n:], eval_y=y[n:], callbacks=[early_stopping])
    return model.predict(X_test)


def predict_catboost(table: Table, power: float) -> np.ndarray:
    """Return the test predictions of CatBoost under the Tweedie loss of this `power`."""
    X, X_test = encode_categories(table)
    mean = table.y.mean()
    y = table.y[:, 0] / mean  # CatBoost starts from a mean of 1
    n = count_training_rows(len(y))
    model = catboost.CatBoostRegressor(
        iterations=TREE_COUNT,
        learning_rate=LEARNING_RATE,
        loss_function="Poisson" if power == 1 else f"Tweedie:variance_power={power}",
        cat_features=list(X.select_dtypes("category")),
        verbose=False,
        allow_writing_files=False,
    )
    model.fit(X[:n], y[:n], eval_set=(X[n:], y[n:]), early_stopping_rounds=STOPPING_ROUNDS)
    return mean * model.predict(X_test, prediction_type="Exponent")


def compare_losses(table: Table) -> dict[str, float]:
    """Return vacua's losses on `table`, each over that of its best peer."""
    power = POWERS[table.name]
    y = table.y_test[:, 0]
    model = KernelLearningRegressor().fit(table.X, table.y[:, 0])
    objective = {"objective": "tweedie", "tweedie_variance_power": power}
    peer_means = [
        predict_lightgbm(table, **({"objective": "poisson"} if power == 1 else objective)),
        predict_catboost(table, power),
    ]
    best_deviance = min(mean_tweedie_deviance(y, means, power=power) for means in peer_means)
    means = model.predict(table.X_test)
    deviance = mean_tweedie_deviance(y, means, power=power) if means.min() > 0 else np.inf
    ratios = {"deviance": deviance / best_deviance}
    predicted_quantiles = model.predict_quantiles(table.X_test, QUANTILES).T
    for alpha, quantiles in zip(QUANTILES, predicted_quantiles, strict=True):
        peer_quantiles = predict_lightgbm(table, objective="quantile", alpha=alpha)
        peer_loss = mean_pinball_loss(y, peer_quantiles, alpha=alpha)
        ratios[f"pinball {alpha}"] = mean_pinball_loss(y, quantiles, alpha=alpha) / peer_loss
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("directories", nargs="+", type=Path)
    parser.add_argument("--tables", nargs="+", choices=POWERS, default=list(POWERS))
    parser.add_argument("--split", type=int, default=0, help="a seed to reshuffle the rows by")
    options = parser.parse_args()
    warnings.simplefilter("ignore")

    ratios = {}
    for directory in options.directories:
        index = pd.read_csv(directory / "index.csv")
        names = [name for name in index.name if name in options.tables]
        for table in read_tables(directory, names, options.split) if names else ():
            ratios[table.name] = compare_losses(table)
            print(table.name, pd.Series(ratios[table.name]).round(3).to_dict(), flush=True)
    results = pd.DataFrame(ratios).T
    results.loc["geometric mean"] = compute_geometric_mean(results)
    print(results.to_string(float_format="{:.3f}".format))


if __name__ == "__main__":
    main()
