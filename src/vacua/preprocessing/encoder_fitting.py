"""Fitting of an encoder: the choice of features from a schema and the training rows."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from vacua.preprocessing.columns import MISSING_CODE, UNSEEN_CODE
from vacua.preprocessing.encoder import Encoder, compute_days_of_month
from vacua.preprocessing.factorization import find_factorization
from vacua.preprocessing.imputation import Imputer
from vacua.preprocessing.linear import compute_linear_residuals
from vacua.preprocessing.quantiles import compute_medians, compute_weighted_quantiles
from vacua.preprocessing.ranges import find_value_range
from vacua.preprocessing.schema import Schema
from vacua.preprocessing.splits import FOLD_COUNT
from vacua.preprocessing.target_encoding import (
    TableFitter,
    TargetEncoder,
    compute_principal_targets,
)
from vacua.preprocessing.text import Amount, Vocabulary, find_amount_units, is_free_text
from vacua.preprocessing.time import MIN_DISTINCT_VALUES, find_periods

MAX_INDICATORS = 32  # one-hot features of one column
_MIN_INDICATOR_WEIGHT = 5  # of a category, in a column with more than MAX_INDICATORS
_DAYS_PER_YEAR = 365.2425
_CALENDAR_PERIODS = {"day": 1.0, "year": _DAYS_PER_YEAR}
_MIN_MONTH_COUNT = 3  # from which a date has its day of the month
_PERIODIC_RULES = ("sin", "weekday")  # a column has one such feature for each of its periods
_MAX_SEARCH_ROWS = 20_000
_MAX_SEARCH_COLUMNS = 60
_MAX_MEDIAN_ROWS = 20_000


class EncodedTrainingRows(NamedTuple):
    """A fitted encoder, and the training rows as it encodes them.

    Attributes:
        encoder: The fitted encoder.
        raw: The rows as `encoder.parse_table` gives them.
        X: Their features (rows, features), cross-fitted with fold 0 held out.
        supervised_features: The indices of the features that are learned from the targets.
        fold_features: Those features (held-out folds − 1, rows, supervised features) for the other
            folds: `fold_features[k]` is cross-fitted with fold k + 1 held out.
    """

    encoder: Encoder
    raw: np.ndarray
    X: np.ndarray
    supervised_features: np.ndarray
    fold_features: np.ndarray


def fit_encoder(
    schema: Schema,
    raw: np.ndarray,
    y: np.ndarray,
    counts: np.ndarray,
    folds: np.ndarray,
    held_out_fold_count: int = 1,
    feature_kinds: tuple[str, ...] = (),
    has_replicates: bool = False,
) -> EncodedTrainingRows:
    """Fit a new encoder to training rows, which must be in random order.

    Args:
        schema: The input columns.
        raw: The rows (rows, columns), as `schema.parse_table` gives them.
        y: The standardized targets (rows, targets).
        counts: The number of measurements (rows,) that each row is the mean of.
        folds: The fold (rows,) of each row, taken modulo FOLD_COUNT.
        held_out_fold_count: How many folds are held out in turn, from fold 0 on.
        feature_kinds: The optional kinds of feature to make: any of "amounts", "codes", "cycles",
            "factors", "holidays", "imputation", "means", "rare means" and "words".
        has_replicates: Whether a count above 1 is of separate measurements, not of duplicates.

    Returns:
        The encoder, with the encoded training rows.
    """
    code_counts = [len(column.categories) + 2 for column in schema.columns]
    target_encoder = TargetEncoder(
        codes=_extract_codes(raw, schema.text_mask, code_counts),
        code_counts=code_counts,
        y=compute_principal_targets(y, counts),
        counts=counts,
        folds=folds % FOLD_COUNT,
        has_replicates=has_replicates,
    )
    builder = _EncoderBuilder(schema, raw, target_encoder, feature_kinds)
    builder.add_features()
    return builder.encode_training_rows(held_out_fold_count)


def _extract_codes(raw: np.ndarray, text_mask: np.ndarray, code_counts: list[int]) -> np.ndarray:
    """Return the text columns' codes, with the negative ones wrapped to the end of their range."""
    column_count = raw.shape[1] if text_mask.any() else 0
    codes = np.zeros((len(raw), column_count), np.intp, order="F")
    for j in np.flatnonzero(text_mask):
        codes[:, j] = raw[:, j]
        codes[codes[:, j] < 0, j] += code_counts[j]
    return codes


class _Feature(NamedTuple):
    name: str
    source_column: int
    rule: str
    argument: float = 0.0


@dataclass(frozen=True)
class _SupervisedFeatures:
    """The features of one input column that `fit_table` learns from the targets."""

    source_column: int
    fit_table: TableFitter
    features: list[_Feature]


class _EncoderBuilder:
    """Collects the features and the fitted parts of one encoder. See `fit_encoder`."""

    def __init__(
        self,
        schema: Schema,
        raw: np.ndarray,
        target_encoder: TargetEncoder,
        feature_kinds: tuple[str, ...],
    ) -> None:
        self.schema = schema
        self.raw = raw
        self.target_encoder = target_encoder
        self.feature_kinds = frozenset(feature_kinds)
        self.all_rows = np.ones(len(raw), bool)
        self.features: list[_Feature] = []
        self.supervised: list[_SupervisedFeatures] = []
        self.lookup_tables: list[np.ndarray] = []
        self.amounts: list[Amount] = []
        self.vocabularies: list[Vocabulary] = []
        self.raw_column_count = len(schema.columns)  # including those derived from text so far

    def add_features(self) -> None:
        """Choose the features of every input column."""
        if "amounts" in self.feature_kinds:
            self._add_amount_features()
        is_missing = np.isnan(self.raw)
        missing_counts = is_missing.sum(axis=0)
        for j, column in enumerate(self.schema.columns):
            if column.is_ordered:
                self._add_rank_features(j)
                continue
            if column.kind == "text":
                self._add_text_features(j)
                continue
            has_values = missing_counts[j] < len(self.raw)
            self.features.append(_Feature(column.name, j, "value"))
            if has_values and missing_counts[j] > 0:
                self.features.append(_Feature(f"{column.name} is missing", j, "missing"))
            if has_values and column.kind == "date":
                self._add_date_features(j, days=self.raw[~is_missing[:, j], j])
        if self.feature_kinds & {"factors", "cycles"}:
            self._search_residuals()

    def _add_amount_features(self) -> None:
        for j, column in enumerate(self.schema.columns):
            units = [] if column.is_ordered else find_amount_units(column.categories)
            for unit in units:
                name = f"{column.name} (amount{f' in {unit}' if unit and len(units) > 1 else ''})"
                self.features.append(_Feature(name, j, "amount", self.raw_column_count))
                self.amounts.append(Amount.from_texts(j, unit, column.categories))
                self.raw_column_count += 1

    def _add_rank_features(self, j: int) -> None:
        """Add the rank of an ordered category. A missing or a new one has the median rank."""
        column = self.schema.columns[j]
        codes = self.raw[:, j]
        median = np.median(codes[codes >= 0]) if (codes >= 0).any() else 0.0
        self.features.append(_Feature(column.name, j, "table", len(self.lookup_tables)))
        self.lookup_tables.append(np.append(np.arange(len(column.categories)), [median, median]))
        if (codes == MISSING_CODE).any():
            self.features.append(_Feature(f"{column.name} is missing", j, "category", MISSING_CODE))

    def _add_date_features(self, j: int, days: np.ndarray) -> None:
        """Add the calendar features that the range and the resolution of `days` support."""
        name = self.schema.columns[j].name
        value_range = find_value_range(days)
        day_range = value_range.high - value_range.low
        if day_range > 14 and np.diff(np.unique(days)).min() < 28:
            self.features.append(_Feature(f"{name} (weekday)", j, "weekday", 7.0))
        for label, period in _CALENDAR_PERIODS.items():
            if day_range > period and np.ptp(days % period) > 1e-6:
                self._add_periodic_features(j, label, period)
        if "holidays" not in self.feature_kinds or len(np.unique(days // 1)) <= day_range / 4:
            return
        if day_range > _MIN_MONTH_COUNT * _DAYS_PER_YEAR / 12:
            self.features.append(_Feature(f"{name} (day of month)", j, "day of month"))
        if day_range > 2 * _DAYS_PER_YEAR:
            for rule in ("day of year", "week of month"):
                self.features.append(_Feature(f"{name} ({rule})", j, rule))

    def _add_periodic_features(self, j: int, label: str, period: float) -> None:
        name = self.schema.columns[j].name
        for rule in ("sin", "cos"):
            self.features.append(_Feature(f"{name} ({rule} of {label})", j, rule, period))

    def _add_text_features(self, j: int) -> None:
        """Add a code or indicators, and then any target means and TF-IDF coordinates."""
        column = self.schema.columns[j]
        shifted_codes = self.raw[:, j].astype(int) - UNSEEN_CODE
        weights_by_code = np.bincount(shifted_codes, self.target_encoder.counts)
        codes = np.flatnonzero(weights_by_code) + UNSEEN_CODE
        uses_code = "codes" in self.feature_kinds and len(codes) > 2
        if uses_code:
            self.features.append(_Feature(column.name, j, "code"))
        else:
            self._add_indicators(j, codes, weights_by_code[weights_by_code > 0])
        if len(codes) > MAX_INDICATORS and (not uses_code or "rare means" in self.feature_kinds):
            self._add_lookup_features(j, "target mean", self.target_encoder.make_mean_fitter(j))
        elif uses_code and "means" in self.feature_kinds:
            fit_table = self.target_encoder.make_frequent_mean_fitter(j)
            if fit_table is not None:
                self._add_lookup_features(j, "target mean", fit_table, rule="vector")
        if "words" in self.feature_kinds and is_free_text(column.categories):
            self._add_word_features(j)

    def _add_indicators(self, j: int, codes: np.ndarray, weights: np.ndarray) -> None:
        """Add one-hot features for the most frequent `codes`, whose total counts are `weights`."""
        column = self.schema.columns[j]
        if len(codes) == 2:
            selected_codes = codes[1:]
        else:
            most_frequent = np.argsort(-weights, kind="stable")[:MAX_INDICATORS]
            if len(codes) > MAX_INDICATORS:
                frequent_count = (weights >= _MIN_INDICATOR_WEIGHT).sum()
                most_frequent = most_frequent[: max(frequent_count, 1)]
            selected_codes = np.sort(codes[most_frequent])
        suffixes = [*(f"={category}" for category in column.categories), " is missing"]
        for code in selected_codes:
            self.features.append(_Feature(column.name + suffixes[code], j, "category", code))

    def _add_lookup_features(
        self, j: int, label: str, fit_table: TableFitter, rule: str = "table"
    ) -> None:
        """Add a feature for each column of the table that `fit_table` fits to all rows."""
        column_name = self.schema.columns[j].name
        features = []
        for k, table in enumerate(fit_table(self.all_rows, self.all_rows).T):
            number = f" {k + 1}" if k else ""
            name = f"{column_name} ({label}{number})"
            features.append(_Feature(name, j, rule, len(self.lookup_tables)))
            self.lookup_tables.append(np.ascontiguousarray(table))
        self.features += features
        self.supervised.append(_SupervisedFeatures(j, fit_table, features))

    def _add_word_features(self, j: int) -> None:
        """Add the coordinates of free text: on the supervised axes, then on the singular ones."""
        column = self.schema.columns[j]
        vocabulary, tfidf = Vocabulary.from_texts(j, column.categories)
        # The missing and the unseen code get empty rows.
        tfidf.resize((self.target_encoder.code_counts[j], tfidf.shape[1]))
        fit_table = self.target_encoder.make_text_fitter(j, tfidf)
        supervised_axes = self.target_encoder.fit_text_axes(j, tfidf, self.all_rows)
        vocabulary = replace(
            vocabulary,
            axes=np.hstack([supervised_axes, vocabulary.axes]),
            training_coordinates=fit_table(self.all_rows, self.all_rows),
        )
        features = [
            _Feature(f"{column.name} (words {k + 1})", j, "words", self.raw_column_count + k)
            for k in range(vocabulary.axes.shape[1])
        ]
        self.raw_column_count += len(features)
        self.vocabularies.append(vocabulary)
        self.features += features
        supervised_features = features[: supervised_axes.shape[1]]
        self.supervised.append(_SupervisedFeatures(j, fit_table, supervised_features))

    def _search_residuals(self) -> None:
        """Search the residuals of a linear fit for periods and for interactions of categories."""
        target_encoder = self.target_encoder
        rows = np.flatnonzero(target_encoder.folds != 0)[:_MAX_SEARCH_ROWS]
        if len(rows) < MIN_DISTINCT_VALUES:
            return
        y = target_encoder.y[rows, 0]
        counts = target_encoder.counts[rows]
        numeric_columns = np.flatnonzero(~self.schema.text_mask)
        if len(numeric_columns) <= _MAX_SEARCH_COLUMNS:
            # Indexing the transpose keeps each column contiguous, here and for the codes below.
            numbers = self.raw.take(rows, axis=0).T.take(numeric_columns, axis=0).T
            y = compute_linear_residuals(numbers, y, counts)
            if "cycles" in self.feature_kinds:
                for j, x in zip(numeric_columns.tolist(), numbers.T, strict=True):
                    self._add_cycle_features(j, x, y)
        if "factors" not in self.feature_kinds:
            return
        codes = target_encoder.codes.T.take(rows, axis=1).T
        factorization = find_factorization(codes, target_encoder.code_counts, y, counts)
        if factorization is not None:
            fitters = target_encoder.make_factor_fitters(factorization)
            for j, fit_table in zip(factorization.columns, fitters, strict=True):
                self._add_lookup_features(j, "factor", fit_table)

    def _add_cycle_features(self, j: int, x: np.ndarray, y: np.ndarray) -> None:
        """Add the periods of y along the values x of column j, beyond those of the calendar."""
        is_present = ~np.isnan(x)
        if not is_present.any():
            return
        calendar_periods = sorted(
            feature.argument
            for feature in self.features
            if feature.source_column == j and feature.rule in _PERIODIC_RULES
        )
        x, y = x[is_present], y[is_present]
        if any(f.source_column == j and f.rule == "day of month" for f in self.features):
            # Months are uneven, so their effect would pass for several periods.
            codes = np.unique(compute_days_of_month(x), return_inverse=True)[1]
            y = y - (np.bincount(codes, y) / np.bincount(codes))[codes]
        for period in find_periods(x, y, calendar_periods):
            self._add_periodic_features(j, f"period {period:.4g}", period)

    def encode_training_rows(self, held_out_fold_count: int) -> EncodedTrainingRows:
        """Build the encoder from the features that were added, and apply it to the rows."""
        features = sorted(self.features, key=lambda feature: feature.source_column)
        unfilled_encoder = self._build_unfilled_encoder(features)
        raw = unfilled_encoder.append_derived_columns(self.raw)
        X = unfilled_encoder.compute_features(raw)
        is_indicator = np.array(unfilled_encoder.rules) == "category"
        fill_values = _compute_fill_values(X, self.target_encoder.counts, is_indicator)
        np.copyto(X, fill_values, where=np.isnan(X))

        indices = {feature: index for index, feature in enumerate(features)}
        supervised_indices = np.array(
            [indices[feature] for group in self.supervised for feature in group.features], int
        )
        fold_features = np.zeros((held_out_fold_count, len(X), len(supervised_indices)))
        if self.supervised:
            for fold in range(held_out_fold_count):
                fold_features[fold] = self._cross_fit_features(fold)
        X[:, supervised_indices] = fold_features[0]
        return EncodedTrainingRows(
            encoder=replace(unfilled_encoder, fill_values=fill_values),
            raw=raw,
            X=X,
            supervised_features=supervised_indices,
            fold_features=fold_features[1:],
        )

    def _build_unfilled_encoder(self, features: list[_Feature]) -> Encoder:
        """Return an encoder whose fill values are NaN, so that it leaves unknown features NaN."""
        rules = [feature.rule for feature in features]
        source_columns = np.array([feature.source_column for feature in features])
        imputer = None
        if "imputation" in self.feature_kinds:
            is_number = [column.kind == "number" for column in self.schema.columns]
            imputer = Imputer.from_rows(self.raw, np.flatnonzero(is_number))
        return Encoder(
            columns=self.schema.columns,
            has_column_names=self.schema.has_column_names,
            names=[feature.name for feature in features],
            source_columns=source_columns,
            rules=rules,
            rule_arguments=np.array([feature.argument for feature in features], float),
            fill_values=np.full(len(features), np.nan),
            lookup_tables=self.lookup_tables,
            amounts=self.amounts,
            vocabularies=self.vocabularies,
            imputer=imputer,
            has_integer_labels=self.schema.has_integer_labels,
        )

    def _cross_fit_features(self, held_out_fold: int) -> np.ndarray:
        """Return the supervised features (rows, features), with `held_out_fold` held out."""
        transposed_blocks = [
            self.target_encoder.cross_fit(group.source_column, group.fit_table, held_out_fold).T
            for group in self.supervised
        ]
        return np.vstack(transposed_blocks).T


def _compute_fill_values(X: np.ndarray, counts: np.ndarray, is_indicator: np.ndarray) -> np.ndarray:
    """Return the weighted frequency of each indicator, and the median of each other feature."""
    lower_median = np.array([0.5 - 1e-9])
    sample = slice(_MAX_MEDIAN_ROWS)
    fill_values = compute_weighted_quantiles(X[sample].T, counts[sample], lower_median)[:, 0]
    for j in np.flatnonzero(np.isnan(fill_values)):  # it has no value in the sample
        fill_values[j] = compute_medians(X[None, :, j])[0]
    fill_values[is_indicator] = counts @ X[:, is_indicator] / counts.sum()
    return fill_values
