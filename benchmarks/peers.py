"""Run vacua and its peers: each `run_*` fits a table's training rows and predicts its test rows."""

import contextlib
import io
from dataclasses import replace

import catboost
import lightgbm
import numpy as np
import pandas as pd
import torch
import xrfm
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from suite import Table, count_training_rows

from vacua import KernelLearningClassifier, KernelLearningRegressor
from vacua.learning.config import TrainingConfig


def run_vacua(
    table: Table, seed: int = 0, training_config: TrainingConfig | None = None
) -> np.ndarray:
    """Return vacua's predictions for `table`, with this `seed` and optional `training_config`."""
    estimator = KernelLearningClassifier if table.is_classification else KernelLearningRegressor
    model = estimator(random_state=seed)
    if training_config is not None:
        model.training_config = training_config
    model.fit(table.X, table.y)
    if table.is_classification:
        return pad_probabilities(table, model.predict_proba(table.X_test), model.classes_)
    return model.predict(table.X_test)


def warm_up_vacua() -> None:
    """Load vacua's modules and compiled code before any timing, as the imports do for the peers."""
    X = np.random.default_rng(0).normal(size=(5000, 3))
    for rows in (X[:700], X):
        KernelLearningRegressor().fit(rows, np.sin(rows[:, 0])).predict(rows)
        KernelLearningClassifier().fit(rows, rows[:, 0] > 0).predict(rows)


def list_text_columns(X: pd.DataFrame) -> list[str]:
    """Return the names of the non-numeric columns of `X`, in order."""
    return list(X.columns.difference(X.select_dtypes("number").columns, sort=False))


def encode_dates(table: Table) -> Table:
    """Return `table` with each date replaced by a day number, a weekday and a day of the year."""

    def encode_frame(X: pd.DataFrame) -> pd.DataFrame:
        for name, dates in X.select_dtypes("datetime").items():
            columns = {
                name: (dates - pd.Timestamp(0)) / pd.Timedelta(days=1),
                f"{name} weekday": dates.dt.weekday,
                f"{name} day": dates.dt.dayofyear,
            }
            X = X.assign(**columns)
        return X

    return replace(table, X=encode_frame(table.X), X_test=encode_frame(table.X_test))


def encode_features(table: Table) -> tuple[np.ndarray, np.ndarray]:
    """Return the training and test rows of `table`: imputed, standardized and one-hot encoded."""
    table = encode_dates(table)
    imputer = SimpleImputer(strategy="median", add_indicator=True)
    one_hot_encoder = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    encoder = make_column_transformer(
        (one_hot_encoder, list_text_columns(table.X)),
        remainder=make_pipeline(imputer, StandardScaler()),
    )
    return encoder.fit_transform(table.X), encoder.transform(table.X_test)


def pad_probabilities(
    table: Table, probabilities: np.ndarray, class_indices: np.ndarray | None = None
) -> np.ndarray:
    """Return `probabilities` with a column of zeros for each class of `table` unseen in training.

    `class_indices` gives the class of each column of `probabilities`: by default 0, 1, and so on.
    """
    if class_indices is None:
        class_indices = np.arange(probabilities.shape[1])
    padded = np.zeros((len(probabilities), table.class_count))
    padded[:, class_indices] = probabilities
    return padded


def run_xrfm(table: Table) -> np.ndarray:
    """Return xRFM's predictions for `table`. The last fifth of the training rows validates."""
    X, X_test = (torch.tensor(rows, dtype=torch.float32) for rows in encode_features(table))
    y_mean = table.y.mean(axis=0)
    y_std = table.y.std(axis=0)
    if table.is_classification:
        y = torch.tensor(table.y)
    else:
        y = torch.tensor(np.float32((table.y - y_mean) / y_std))
    n = count_training_rows(len(X))
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        model = xrfm.xRFM(device="cpu", random_state=0)
        model.fit(X[:n], y[:n], X[n:], y[n:])
        if table.is_classification:
            return pad_probabilities(table, np.asarray(model.predict_proba(X_test)))
        return np.asarray(model.predict(X_test)) * y_std + y_mean


def run_lightgbm(table: Table) -> np.ndarray:
    """Return LightGBM's predictions for `table`, stopped early on a fifth of the training rows."""
    table = encode_dates(table)
    all_rows = pd.concat([table.X, table.X_test])
    for column in list_text_columns(table.X):
        dtype = pd.CategoricalDtype(table.X[column].dropna().unique())
        is_seen = all_rows[column].isin(dtype.categories)
        all_rows[column] = all_rows[column].where(is_seen).astype(dtype)
    X = all_rows[: len(table.X)]
    X_test = all_rows[len(table.X) :]
    n = count_training_rows(len(X))

    def fit_model(estimator, y):
        model = estimator(n_estimators=2000, learning_rate=0.05, verbose=-1)
        early_stopping = lightgbm.early_stopping(50, verbose=False)
        return model.fit(X[:n], y[:n], eval_X=X[n:], eval_y=y[n:], callbacks=[early_stopping])

    if table.is_classification:
        model = fit_model(lightgbm.LGBMClassifier, table.y)
        return pad_probabilities(table, model.predict_proba(X_test), model.classes_)
    predictions = [fit_model(lightgbm.LGBMRegressor, y).predict(X_test) for y in table.y.T]
    return np.column_stack(predictions)


def prepare_for_catboost(table: Table) -> tuple[Table, dict]:
    """Return `table` with numeric dates and no missing text, and CatBoost's options for it."""
    table = encode_dates(table)
    text_columns = list_text_columns(table.X)
    fill_values = dict.fromkeys(text_columns, "")
    table = replace(table, X=table.X.fillna(fill_values), X_test=table.X_test.fillna(fill_values))
    return table, {"cat_features": text_columns, "verbose": False, "allow_writing_files": False}


def run_catboost(table: Table) -> np.ndarray:
    """Return CatBoost's predictions for `table`, with default settings and one model per target."""
    table, options = prepare_for_catboost(table)
    if table.is_classification:
        model = catboost.CatBoostClassifier(**options).fit(table.X, table.y)
        return pad_probabilities(table, model.predict_proba(table.X_test), model.classes_)
    predictions = [
        catboost.CatBoostRegressor(**options).fit(table.X, y).predict(table.X_test)
        for y in table.y.T
    ]
    return np.column_stack(predictions)
