"""The fitted encoder, which turns a table into a feature matrix in two steps.

`parse_table` gives the raw rows: a float for each cell, and then the columns derived from text.
`compute_features` expands raw rows into features. `encoder_fitting.fit_encoder` makes an encoder.

Each feature is computed from one input column by a rule, with one numeric argument:

| Rule | Feature | Argument |
| --- | --- | --- |
| value, code | the number, the date in days, or the category code | |
| missing | whether the number or date is missing | |
| category | whether the cell is one category | its code |
| table, vector | a lookup of the category code | the index in `lookup_tables` |
| weekday | the day of the week, from 0 for Monday | 7, its period |
| day of month | the days since the start of the month or, if negative, until the next | |
| day of year, week of month | a calendar code | |
| sin, cos | a periodic function of the value | the period |
| amount, words | a column derived from text | its index in the raw rows |
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from vacua.backends.threads import compute_chunk_slices
from vacua.preprocessing.columns import MISSING_CODE, UNSEEN_CODE, Column, ColumnValues
from vacua.preprocessing.imputation import Imputer
from vacua.preprocessing.schema import Schema, Table, select_columns
from vacua.preprocessing.text import Amount, Vocabulary

CODE_RULES = ("code", "day of year", "week of month")  # their features are category codes

# Features are computed in blocks of rows that fit in the CPU cache.
_BLOCK_CELLS = 2**17
_MIN_BLOCK_ROWS = 128


class _FeatureGroup(NamedTuple):
    """The features of one rule, with the raw column and the argument of each."""

    feature_indices: np.ndarray
    raw_indices: np.ndarray
    arguments: np.ndarray


class _ConcatenatedTables(NamedTuple):
    """All lookup tables in one array. Table k has the entry values[offsets[k] + code]."""

    values: np.ndarray
    offsets: np.ndarray


@dataclass(frozen=True)
class Encoder:
    """An immutable map from the input columns to the features.

    Attributes:
        columns: The input columns, as in `Schema`.
        has_column_names: Whether input columns are matched by name, as in `Schema`.
        names: The name of each feature.
        source_columns: The index of each feature's input column.
        rules: The rule of each feature. The module's docstring lists them.
        rule_arguments: The argument of each feature's rule.
        fill_values: The value of each feature where its rule gives NaN.
        lookup_tables: Arrays with an entry for each category code, the two negative codes last.
        amounts: One for each frequent unit of a text column whose cells start with a number.
        vocabularies: One for each column of free text.
        imputer: The model that fills in missing numbers, if there is one.
        has_integer_labels: As in `Schema`.
    """

    columns: list[Column]
    has_column_names: bool
    names: list[str]
    source_columns: np.ndarray
    rules: list[str]
    rule_arguments: np.ndarray
    fill_values: np.ndarray
    lookup_tables: list[np.ndarray] = field(default_factory=list)
    amounts: list[Amount] = field(default_factory=list)
    vocabularies: list[Vocabulary] = field(default_factory=list)
    imputer: Imputer | None = None
    has_integer_labels: bool = False

    @cached_property
    def schema(self) -> Schema:
        """The schema of the input columns."""
        return Schema(self.columns, self.has_column_names, self.has_integer_labels)

    @property
    def text_mask(self) -> np.ndarray:
        """A boolean for each input column: whether it is parsed into category codes."""
        return self.schema.text_mask

    @property
    def raw_source_columns(self) -> np.ndarray:
        """The index of the input column that each column of the raw rows comes from."""
        indices = [*range(len(self.columns)), *(amount.column for amount in self.amounts)]
        for vocabulary in self.vocabularies:
            indices += [vocabulary.column] * vocabulary.axes.shape[1]
        return np.array(indices)

    def transform(self, X: Any, model_name: str = "the model") -> np.ndarray:
        """Return the features (rows, features) of X. `parse_table` describes the parameters."""
        return self.compute_features(self.parse_table(X, model_name))

    def align_columns(self, table: Table, model_name: str) -> Table:
        """Return the input columns of `table` in order. `model_name` is for error messages."""
        return self.schema.align_columns(table, model_name)

    def parse_table(self, X: Any, model_name: str = "the model") -> np.ndarray:
        """Parse X into raw rows.

        Args:
            X: Any table that `Schema.parse_table` accepts.
            model_name: The model's name in error messages.

        Returns:
            An array with a column for each input column, then one for each of `amounts`,
            and then one for each axis of each vocabulary.
        """
        table = self.schema.prepare_table(X, model_name)
        raw = self.schema.parse_prepared_table(table)
        return self._append_text_columns(raw, lambda j: select_columns(table, [j])[j])

    def append_derived_columns(self, raw: np.ndarray) -> np.ndarray:
        """Return rows as `parse_table` gives them, from `raw` as `Schema.parse_table` gives them.

        Texts are recovered from their codes, so an unseen text counts as missing.
        """

        def decode_texts(j: int) -> np.ndarray:
            texts_by_code = np.array([*self.columns[j].categories, None, None], object)
            return texts_by_code[raw[:, j].astype(int)]

        return self._append_text_columns(raw, decode_texts)

    def _append_text_columns(
        self, raw: np.ndarray, get_texts: Callable[[int], ColumnValues]
    ) -> np.ndarray:
        """Append the amounts and the text coordinates. `get_texts(j)` is input column j."""
        if not (self.amounts or self.vocabularies):
            return raw
        blocks = [raw]
        for amount in self.amounts:
            blocks.append(amount.parse_values(get_texts(amount.column))[:, None])
        for vocabulary in self.vocabularies:
            j = vocabulary.column
            blocks.append(vocabulary(get_texts(j), raw[:, j]))
        return np.concatenate(blocks, axis=1)

    def compute_features(self, raw: np.ndarray) -> np.ndarray:
        """Return the features (rows, features) of the rows `raw` that `parse_table` gives."""
        feature_count = len(self.source_columns)
        features = np.empty((len(raw), feature_count))
        block_rows = max(_BLOCK_CELLS // feature_count, _MIN_BLOCK_ROWS)
        for rows in compute_chunk_slices(len(raw), block_rows):
            self._compute_block(raw[rows], out=features[rows])
        return features

    def _compute_block(self, raw: np.ndarray, out: np.ndarray) -> None:
        imputed = self.imputer.fill_missing(raw) if self.imputer else raw
        # The default mode would buffer `out`.
        imputed.take(self.source_columns, axis=1, out=out, mode="clip")
        for rule, group in self._feature_groups.items():
            out[:, group.feature_indices] = self._apply_rule(rule, raw, group)
        np.copyto(out, self.fill_values, where=np.isnan(out))

    def compute_feature_derivatives(self, raw: np.ndarray) -> np.ndarray:
        """Return each feature's derivative in its input column at the rows `raw`.

        The result has shape (rows, features), and is 0 for a feature that is not continuous.
        """
        is_identity = np.array(self.rules) == "value"
        derivatives = np.tile(is_identity, (len(raw), 1)).astype(float)
        for rule, derivative_rule, sign in (("sin", "cos", 1), ("cos", "sin", -1)):
            group = self._feature_groups.get(rule)
            if group is not None:
                waves = np.nan_to_num(self._apply_rule(derivative_rule, raw, group))
                derivatives[:, group.feature_indices] = sign * 2 * np.pi / group.arguments * waves
        return derivatives

    @cached_property
    def _feature_groups(self) -> dict[str, _FeatureGroup]:
        """The features of each rule that does more than copy its input column."""
        rules = np.array(self.rules)
        groups = {}
        for rule in set(self.rules) - {"value", "code"}:
            feature_indices = np.flatnonzero(rules == rule)
            raw_indices = self.source_columns[feature_indices]
            arguments = self.rule_arguments[feature_indices]
            if rule in ("amount", "words"):
                raw_indices = arguments.astype(int)
            elif rule in ("table", "vector"):
                arguments = self._concatenated_tables.offsets[arguments.astype(int)]
            groups[rule] = _FeatureGroup(feature_indices, raw_indices, arguments)
        return groups

    @cached_property
    def _concatenated_tables(self) -> _ConcatenatedTables:
        starts = np.cumsum([0, *map(len, self.lookup_tables)])
        segments = []
        for table in self.lookup_tables:
            segments += [table[UNSEEN_CODE:], table[:UNSEEN_CODE]]  # the negative codes first
        return _ConcatenatedTables(np.concatenate(segments), offsets=starts - UNSEEN_CODE)

    def _apply_rule(self, rule: str, raw: np.ndarray, group: _FeatureGroup) -> np.ndarray:
        x = raw.take(group.raw_indices, axis=1)
        arguments = group.arguments
        match rule:
            case "missing":
                return np.isnan(x)
            case "category":
                return np.where(x < MISSING_CODE, np.nan, x == arguments)
            case "table" | "vector":
                return self._concatenated_tables.values.take(x.astype(int) + arguments)
            case "weekday":
                return (np.floor(x) + 3) % 7  # 1970-01-01 was a Thursday
            case "day of month":
                return compute_days_of_month(x)
            case "day of year" | "week of month":
                return _compute_calendar_codes(rule, x)
            case "sin":
                return np.sin(2 * np.pi * (x % arguments) / arguments)
            case "cos":
                return np.cos(2 * np.pi * (x % arguments) / arguments)
        return x


def compute_days_of_month(days: np.ndarray) -> np.ndarray:
    """Return 0 for each month's first day and −1 for its last, from `days` since 1970."""
    dates = np.floor(np.nan_to_num(days)).astype("datetime64[D]")
    nearest_months = (dates + np.timedelta64(15, "D")).astype("datetime64[M]")
    return np.where(np.isnan(days), np.nan, (dates - nearest_months).astype(int))


def _compute_calendar_codes(rule: str, days: np.ndarray) -> np.ndarray:
    """Return one code for every 25 December, or one for every fourth Thursday of November."""
    dates = np.floor(np.nan_to_num(days)).astype("datetime64[D]")
    months = dates.astype("datetime64[M]")
    code_in_month = (dates - months).astype(int)
    if rule == "week of month":
        code_in_month = code_in_month // 7 * 7 + dates.astype(int) % 7
    codes = months.astype(int) % 12 * 35 + code_in_month
    return np.where(np.isnan(days), MISSING_CODE, codes)
