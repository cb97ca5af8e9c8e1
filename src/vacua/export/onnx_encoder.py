"""The encoder, the imputer and the draws of missing values, as parts of an ONNX graph."""

import numpy as np
import pandas as pd

from vacua.export.onnx_graph import (
    ML_DOMAIN,
    Graph,
    Tensor,
    find_rows,
    interpolate,
    join_columns,
    replace_rows,
    where,
)
from vacua.preprocessing.columns import MISSING_CODE, UNSEEN_CODE
from vacua.preprocessing.encoder import Encoder
from vacua.preprocessing.imputation import Imputer
from vacua.preprocessing.missing_values import MissingValueMarginalizer

_DAYS_BEFORE_1970 = 719_468.0  # from 1 March of the year 0
_DAYS_PER_400_YEARS = 146_097.0


def add_raw_rows(graph: Graph, encoder: Encoder) -> Tensor:
    """Add an input for each column, and return the raw rows, as `Encoder.parse_table` does.

    Raises:
        ValueError: If features are derived from the text of a column.
    """
    for kind, derived in (("free text", encoder.vocabularies), ("amounts", encoder.amounts)):
        if derived:
            raise ValueError(
                f"ONNX cannot express column {encoder.columns[derived[0].column].name!r}, which is "
                f"read as {kind}. Fit the model without it, or convert it to numbers first."
            )
    columns = []
    for column in encoder.columns:
        values = graph.add_input(column.name, is_text=column.kind == "text")
        if column.kind == "text":
            codes = dict.fromkeys(["", *column.cell_format.missing], MISSING_CODE)
            codes |= {text: code for code, text in enumerate(column.categories)}
            values = values.apply(
                "LabelEncoder",
                domain=ML_DOMAIN,
                keys_strings=list(codes),
                values_int64s=list(codes.values()),
                default_int64=UNSEEN_CODE,
            ).to_float()
        elif column.kind == "empty":
            values = values * np.nan
        elif column.kind == "number":
            for sentinel in pd.to_numeric(list(column.cell_format.missing), errors="coerce"):
                values = where(values.apply("Equal", float(sentinel)), np.nan, values)
        columns.append(values.apply("Unsqueeze", [1]))
    return join_columns(columns)


def compute_features(encoder: Encoder, raw: Tensor) -> Tensor:
    """Return the features of the `raw` rows, as `Encoder.compute_features` does."""
    imputed = raw
    if encoder.imputer:
        imputed = _fill_missing(encoder.imputer, raw, len(encoder.columns))
    rules = np.array(encoder.rules)
    blocks, feature_indices = [], []
    for rule in dict.fromkeys(encoder.rules):
        indices = np.flatnonzero(rules == rule)
        x = (imputed if rule == "value" else raw).take(encoder.source_columns[indices])
        blocks.append(_apply_rule(encoder, rule, x, encoder.rule_arguments[indices]))
        feature_indices.append(indices)
    features = join_columns(blocks, feature_indices)
    return where(features.apply("IsNaN"), encoder.fill_values, features)


def look_up_cells(marginalizer: MissingValueMarginalizer, raw: Tensor, table: np.ndarray) -> Tensor:
    """Return the entry of the (2, columns) `table` for each missing or unseen cell, and else 0."""
    is_categorical = marginalizer.is_categorical
    missing_entries, unseen_entries = table.astype(float)
    is_missing = raw.apply("IsNaN") | raw.apply("Equal", float(MISSING_CODE)) & is_categorical
    is_unseen = raw.apply("Equal", float(UNSEEN_CODE)) & is_categorical
    return where(is_unseen, unseen_entries, where(is_missing, missing_entries, 0.0))


def complete_rows(
    marginalizer: MissingValueMarginalizer, imputer: Imputer | None, raw: Tensor, mask: Tensor
) -> Tensor:
    """Return `raw` with each draw in the cells of `mask`, as (draws, rows, columns)."""
    draws = marginalizer.draws[:, None]
    completed = where(mask, draws, raw)
    if not imputer:
        return completed
    means, covariances = _infer_factors(imputer, raw)
    loadings = imputer.loadings
    variances = (covariances @ loadings.T * loadings.T).sum(1, False) + imputer.noise_variances
    columns = zip(imputer.columns, imputer.knots, imputer.scores, strict=True)
    draw_scores = np.stack([np.interp(draws[..., j], *table) for j, *table in columns], axis=-1)
    scores = means @ loadings.T + draw_scores * variances.apply("Sqrt")
    return _impute_cells(imputer, completed, mask, scores, draws.shape[-1])


def _apply_rule(encoder: Encoder, rule: str, x: Tensor, arguments: np.ndarray) -> Tensor:
    match rule:
        case "value" | "code":
            return x
        case "missing":
            return x.apply("IsNaN").to_float()
        case "category":
            return where(x < float(MISSING_CODE), np.nan, x.apply("Equal", arguments).to_float())
        case "table" | "vector":  # rolled, so that the negative codes come first
            tables = [np.roll(encoder.lookup_tables[int(k)], -UNSEEN_CODE) for k in arguments]
            offsets = np.cumsum([0, *map(len, tables[:-1])]) - UNSEEN_CODE
            return x.graph.add_constant(np.concatenate(tables, dtype=float)).take(
                x.to_index() + offsets
            )
        case "weekday":
            return (x.apply("Floor") + 3.0) % 7.0
        case "day of month":
            return _split_dates(x.apply("Floor") + 15.0)[1] - 15.0
        case "day of year" | "week of month":
            return _compute_calendar_codes(rule, x.apply("Floor"))
        case "sin" | "cos":
            phase = np.pi / 2 if rule == "cos" else 0.0
            return (x % arguments * (2 * np.pi / arguments) + phase).apply("Sin")
    raise ValueError(f"ONNX cannot express features of the rule {rule!r}.")


def _split_dates(days: Tensor) -> tuple[Tensor, Tensor]:
    """Return the month and the day in it, both from 0, of whole `days` since 1970.

    The years of this calculation start in March, so that a leap day is the last.
    """
    day_of_era = (days + _DAYS_BEFORE_1970) % _DAYS_PER_400_YEARS
    leap_days = day_of_era // 1460.0 - day_of_era // 36_524.0 + day_of_era // 146_096.0
    year = (day_of_era - leap_days) // 365.0
    day_of_year = day_of_era - (365.0 * year + year // 4.0 - year // 100.0)
    month = (5.0 * day_of_year + 2.0) // 153.0
    return (month + 2.0) % 12.0, day_of_year - (153.0 * month + 2.0) // 5.0


def _compute_calendar_codes(rule: str, days: Tensor) -> Tensor:
    month, code_in_month = _split_dates(days)
    if rule == "week of month":
        code_in_month = code_in_month // 7.0 * 7.0 + days % 7.0
    return where(days.apply("IsNaN"), float(MISSING_CODE), month * 35.0 + code_in_month)


def _fill_missing(imputer: Imputer, raw: Tensor, column_count: int) -> Tensor:
    """Return `raw` as `Imputer.fill_missing` does."""
    rows = find_rows(raw.take(imputer.columns).apply("IsNaN"))
    incomplete = raw.take(rows, axis=0)
    means, _ = _infer_factors(imputer, incomplete)
    scores = means @ imputer.loadings.T
    filled = _impute_cells(imputer, incomplete, incomplete.apply("IsNaN"), scores, column_count)
    return replace_rows(raw, rows, filled)


def _impute_cells(
    imputer: Imputer, raw: Tensor, mask: Tensor, scores: Tensor, column_count: int
) -> Tensor:
    """Return `raw` with the values at normal `scores` in the imputer's cells of `mask`."""
    positions = np.full(column_count, -1)
    positions[imputer.columns] = np.arange(len(imputer.columns))
    values = interpolate(scores, imputer.scores, imputer.knots).take(positions)
    return where(mask & (positions >= 0), values, raw)


def _infer_factors(imputer: Imputer, raw: Tensor) -> tuple[Tensor, Tensor]:
    """Return the factors' posterior means (rows, rank) and covariances (rows, rank, rank)."""
    loadings, noise_variances = imputer.loadings, imputer.noise_variances
    rank = loadings.shape[1]
    values = raw.take(imputer.columns)
    is_missing = values.apply("IsNaN")
    scores = interpolate(where(is_missing, 0.0, values), imputer.knots, imputer.scores)
    precisions = where(is_missing, 0.0, 1 / noise_variances)
    outer_products = (loadings[:, :, None] * loadings[:, None]).reshape(len(loadings), -1)
    matrices = (precisions @ outer_products).apply("Reshape", [-1, rank, rank]) + np.eye(rank)
    # ONNX has no inverse. The sweep operator on every index leaves the negative of one.
    for k, unit in enumerate(np.eye(rank)):
        row = matrices.take([k], axis=1)
        shifted = row - unit
        update = shifted.apply("Transpose", perm=[0, 2, 1]) * (shifted / row.take([k]))
        matrices = matrices - update - 2 * np.diag(unit)
    covariances = matrices.apply("Neg")
    projections = (scores * precisions @ loadings).apply("Unsqueeze", [1])
    return (covariances * projections).sum(2, keepdims=False), covariances
