"""Read a directory of benchmark tables, split each table, and compute its error metrics."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import log_loss, roc_auc_score

EXCLUDED_BY_DEFAULT = ("flights", "khan")


@dataclass(frozen=True)
class Table:
    """The training and test rows of one benchmark table.

    In regression, `class_count` is 0 and the targets have shape (rows, targets). In classification
    the targets are class indices of shape (rows,), and a prediction has shape (rows, classes).
    """

    name: str
    class_count: int
    X: pd.DataFrame
    y: np.ndarray
    X_test: pd.DataFrame
    y_test: np.ndarray

    @property
    def is_classification(self) -> bool:
        """Whether the targets are class indices."""
        return self.class_count > 0

    def compute_losses(self, prediction: np.ndarray) -> np.ndarray:
        """Return each test row's Brier score, or the standardized squared error of `prediction`."""
        if self.is_classification:
            indicators = np.eye(self.class_count)[self.y_test]
            return ((prediction - indicators) ** 2).sum(axis=1)
        residuals = prediction.reshape(self.y_test.shape) - self.y_test
        return ((residuals / self.y.std(axis=0)) ** 2).mean(axis=1)

    def compute_error(self, prediction: np.ndarray) -> float:
        """Return the square root of the mean loss of `prediction` on the test rows."""
        return float(np.sqrt(self.compute_losses(prediction).mean()))

    def compute_tabarena_error(self, prediction: np.ndarray) -> float:
        """Return TabArena's metric of `prediction`: RMSE, 1 − AUC if binary, or else log loss."""
        if self.class_count == 2:
            return 1 - roc_auc_score(self.y_test, prediction[:, 1])
        if self.is_classification:
            return log_loss(self.y_test, prediction, labels=range(self.class_count))
        return self.compute_error(prediction)


def count_training_rows(row_count: int) -> int:
    """Return how many of `row_count` rows are in the training part of an 80/20 split."""
    return row_count * 4 // 5


def compute_geometric_mean(ratios):
    """Return the geometric mean of an array of `ratios`, or that of each column of a frame."""
    return np.exp(np.log(ratios).mean())


def read_tables(directory: Path, names: list[str] | None = None, split: int = 0) -> Iterator[Table]:
    """Yield the tables that `directory`/index.csv lists.

    Args:
        directory: Holds index.csv and one NAME.csv.gz for each table.
        names: The tables to read. By default, all but `EXCLUDED_BY_DEFAULT`.
        split: If above 0, the seed with which the rows are shuffled before the split.
    """
    index = pd.read_csv(directory / "index.csv", index_col="name")
    if not names:
        names = [name for name in index.index if name not in EXCLUDED_BY_DEFAULT]
    for name in names:
        frame = pd.read_csv(directory / f"{name}.csv.gz", keep_default_na=False, na_values=[""])
        time_column = index.loc[name].get("time")
        if isinstance(time_column, str):
            frame[time_column] = pd.to_datetime(frame[time_column])
        if split:
            frame = frame.sample(frac=1, random_state=split, ignore_index=True)

        target_columns = index.target[name].split(";")
        X = frame.drop(columns=target_columns)
        if index.task[name] == "classification":
            labels, y = np.unique(frame[target_columns[0]].to_numpy(), return_inverse=True)
            class_count = len(labels)
        else:
            y = frame[target_columns].to_numpy(float)
            class_count = 0
        yield split_table(name, class_count, X, y)


def split_table(name: str, class_count: int, X: pd.DataFrame, y: np.ndarray) -> Table:
    """Return a `Table` that trains on the first 80% of the rows of `X` and `y`."""
    n = count_training_rows(len(y))
    return Table(name=name, class_count=class_count, X=X[:n], y=y[:n], X_test=X[n:], y_test=y[n:])
