"""`vacua predict`: stream a table through a saved model, one batch of rows at a time."""

from argparse import Namespace
from typing import Any

import numpy as np
import pyarrow as pa

from vacua.cli import inputs, outputs, terminal
from vacua.cli.decision_options import apply_decision_options
from vacua.cli.range_check import OutOfRangeCounter
from vacua.estimators import load
from vacua.io.model_inputs import InputBatch
from vacua.io.row_factors import EXPOSURE
from vacua.io.sources import TableSource
from vacua.io.strings import format_count, format_list
from vacua.io.writing import require_writable_format, write_table
from vacua.report import summaries
from vacua.report.inspection import get_target_names, has_exposure, is_classifier
from vacua.report.training_overlap import OverlapCounter

_OUT_OF_DISTRIBUTION_COLUMN = "far_from_training"
_MAX_LISTED_COLUMNS = 8


class _BatchPredictor:
    """Appends the output columns to each batch, and keeps totals over the batches."""

    def __init__(
        self, model: Any, options: Namespace, report_progress: terminal.ProgressCallback
    ) -> None:
        if options.quantiles and is_classifier(model):
            raise ValueError(f"--quantiles is for regression, but {options.model} is a classifier.")
        self._model = model
        self._options = options
        self._report_progress = report_progress
        self._positive_index = apply_decision_options(model, options)
        self._fraction_read = 0.0
        self.overlap = OverlapCounter(model)
        self.out_of_range = OutOfRangeCounter(model)
        self.row_count = 0
        self.out_of_distribution_count = 0
        self.column_names: list[str] = []

    def predict_batch(self, source: TableSource, batch: InputBatch) -> pa.Table:
        """Return the cells of a `batch` from `source`, with the predictions for its inputs."""
        raw_rows = self._model.encoder_.parse_table(batch.X)
        columns: dict[str, Any] = self._predict_columns(batch, raw_rows)
        if self._options.explain:
            predicted_classes = columns["prediction"] if is_classifier(self._model) else None
            columns |= self._explain_batch(batch, predicted_classes)

        self.overlap.add_rows(raw_rows)
        self.out_of_range.add_rows(raw_rows)
        self.row_count += len(raw_rows)
        self.out_of_distribution_count += int(columns[_OUT_OF_DISTRIBUTION_COLUMN].sum())
        self.column_names = list(columns)
        self._fraction_read = batch.cells.fraction_read
        self._report_progress(f"Predicted {self.row_count:,} rows", self._fraction_read)
        return outputs.append_columns(source, batch.cells, columns)

    def _predict_columns(self, batch: InputBatch, raw_rows: np.ndarray) -> dict[str, np.ndarray]:
        model = self._model
        level, probabilities = self._options.level, self._options.quantiles
        # `describe_rows` would parse the rows a second time.
        if is_classifier(model):
            rows = model._describe_parsed_rows(raw_rows, level, None)
            columns = outputs.build_classification_columns(
                rows.prediction, rows.probabilities, model.classes_
            )
            return columns | {_OUT_OF_DISTRIBUTION_COLUMN: rows.far}

        exposures = batch.factors.exposures
        target_names = get_target_names(model)
        rows = model._describe_parsed_rows(raw_rows, level, None, exposures)
        columns = outputs.build_regression_columns(rows.prediction, rows.interval, target_names)
        if probabilities:
            quantiles = model.predict_quantiles(batch.X, probabilities, exposure=exposures)
            columns |= outputs.build_quantile_columns(quantiles, probabilities, target_names)
        return columns | {_OUT_OF_DISTRIBUTION_COLUMN: rows.far}

    def _explain_batch(
        self, batch: InputBatch, predicted_classes: np.ndarray | None
    ) -> dict[str, Any]:
        # Imported here, so that a run without --explain does not wait for it.
        from vacua.cli.reason_codes import build_reason_columns

        cells, X, factors = batch

        def report_explained_rows(explained_count: int) -> None:
            batch_fraction = cells.fraction_read - self._fraction_read
            fraction = self._fraction_read + batch_fraction * explained_count / max(len(X), 1)
            self._report_progress(f"Explained {self.row_count + explained_count:,} rows", fraction)

        return build_reason_columns(
            self._model,
            X,
            factors.get_exposures(len(X)),
            predicted_classes,
            self._positive_index,
            report_explained_rows,
        )


def run_command(options: Namespace) -> dict[str, Any]:
    """Write the predictions for the table that `options` names, and return the JSON result."""
    inputs.require_safe_outputs([options.out], [options.model, options.table])
    require_writable_format(options.out)
    with terminal.show_progress("Reading") as report_progress:
        model = load(options.model)
        predictor = _BatchPredictor(model, options, report_progress)
        factor_columns = inputs.resolve_factor_columns(model, {EXPOSURE: options.exposure})
        reader = inputs.create_input_reader(model, options, factor_columns)
        source, batches = reader.stream_batches(options.table)
        write_table(options.out, (predictor.predict_batch(source, batch) for batch in batches))

    notes = [*source.warnings, *predictor.out_of_range.list_notes()]
    if has_exposure(model) and not factor_columns:
        notes.append(
            "The model was fitted with an exposure, and the predictions are for an exposure of 1. "
            "--exposure COLUMN gives each row's own."
        )
    if predictor.overlap.exceeds_chance:
        notes.append(
            f"The training table had {predictor.overlap.match_count:,} of these rows. The model "
            "has memorized them, so their predictions look better than those of new rows will. For "
            "out-of-fold predictions, use vacua fit --out-of-fold FILE."
        )
    return {
        "predictions": str(options.out),
        "rows": predictor.row_count,
        "far_rows": predictor.out_of_distribution_count,
        "columns_added": predictor.column_names,
        "training_rows": predictor.overlap.match_count,
        "rule": model.rule_.to_dict(model.classes_) if is_classifier(model) else None,
        "notes": notes,
    }


def print_result(result: dict[str, Any]) -> None:
    """Print the `result` of `run_command`."""
    terminal.print_line(
        f"Wrote {format_count(result['rows'], 'row')} to {result['predictions']}, "
        f"with {format_list(result['columns_added'], _MAX_LISTED_COLUMNS)}."
    )
    if result["rule"]:
        terminal.print_line(summaries.describe_decision_rule(result["rule"]))
    if result["far_rows"]:
        terminal.print_line(
            "Out-of-distribution (far from the training data), so less reliable: "
            f"{format_count(result['far_rows'], 'row')}."
        )
    terminal.print_notes(result["notes"])
