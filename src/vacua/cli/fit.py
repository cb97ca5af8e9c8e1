"""`vacua fit`: read a table, train a model, evaluate it on held-out rows, and save it."""

import time
import warnings
from argparse import Namespace
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from vacua.cli import fit_summary, inputs, splits, terminal, validation
from vacua.cli.decision_options import build_decision_parameters
from vacua.cli.internal_folds import validate_on_internal_folds
from vacua.cli.validation import ValidationPredictions
from vacua.ensemble.outliers import OutlierWarning
from vacua.estimators import KernelLearningClassifier, KernelLearningRegressor, save
from vacua.estimators.decision_rule import DecisionRule
from vacua.io.reading import TrainingTable, open_table
from vacua.io.strings import format_count
from vacua.io.writing import require_writable_format
from vacua.report import inspection, summaries
from vacua.report.class_assessment import ClassSetup
from vacua.report.training_overlap import hash_input_rows

# The fraction of a fit's time that goes to training. The rest is for its solve and explanation.
_TRAINING_TIME_FRACTION = 0.7


class _FitRunner:
    """Runs a sequence of fits, and divides the progress bar and the time budget among them."""

    def __init__(
        self,
        table: TrainingTable,
        options: Namespace,
        deadline: float | None,
        report_progress: terminal.ProgressCallback,
    ) -> None:
        self.table = table
        self.options = options
        self.monotonic_cst: dict[str, int] | None = None
        self.y = inputs.prepare_targets(table)
        self.completed_fraction = 0.0
        self._deadline = deadline
        self._report_progress = report_progress

    def fit_rows(
        self, title: str, work_fraction: float, rows: np.ndarray | slice, **parameters: Any
    ) -> Any:
        """Fit an estimator, and return it.

        Args:
            title: The prefix of the progress bar's stages.
            work_fraction: This fit's fraction of the whole sequence.
            rows: The rows of the table to train on.
            **parameters: More parameters of the estimator.
        """
        weights, exposures = self.table.factors.select_rows(rows)
        fit_arguments: dict[str, Any] = {"sample_weight": weights}
        if self.table.task == "classification":
            estimator_class = KernelLearningClassifier
        else:
            estimator_class = KernelLearningRegressor
            parameters["loss"] = self.options.loss
            fit_arguments["exposure"] = exposures
        model = estimator_class(
            metric=self.options.metric,
            time_budget=self._compute_time_budget(work_fraction),
            random_state=self.options.seed,
            monotonic_cst=self.monotonic_cst,
            **parameters,
        )
        groups = None if self.table.groups is None else self.table.groups[rows]
        if groups is not None and not np.ptp(groups):  # there are two, and the other is held out
            groups = None
        start_fraction = self.completed_fraction
        self.completed_fraction += work_fraction

        def report_stage(stage: str, fraction: float) -> None:
            self._report_progress(f"{title}: {stage}", start_fraction + work_fraction * fraction)

        X = self.table.X.iloc[rows]
        # The command's own note lists the outliers, by their row numbers in the file.
        with warnings.catch_warnings(action="ignore", category=OutlierWarning):
            return model.fit(
                X, self.y.iloc[rows], groups=groups, progress=report_stage, **fit_arguments
            )

    def _compute_time_budget(self, work_fraction: float) -> float | None:
        if self._deadline is None:
            return None
        remaining_seconds = max(self._deadline - time.monotonic(), 0.01)
        training_seconds = _TRAINING_TIME_FRACTION * remaining_seconds
        return training_seconds * work_fraction / (1 - self.completed_fraction)


class _FitResult(NamedTuple):
    model: Any
    evaluation: dict[str, Any] | None
    predictions: ValidationPredictions | None


def run_command(options: Namespace) -> dict[str, Any]:
    """Fit, evaluate and save a model as `options` says, and return the JSON result."""
    start_time = time.monotonic()
    deadline = start_time + options.time_budget if options.time_budget else None
    _check_output_options(options)
    with terminal.show_progress("Reading") as report_progress:
        table = inputs.read_training_table(options)
        runner = _FitRunner(table, options, deadline, report_progress)
        classes, decision_parameters = _configure_classes(runner)
        runner.monotonic_cst = _build_monotonic_constraints(options, classes)
        model, evaluation, predictions = _fit_and_evaluate(runner, classes, decision_parameters)
        _save_model(model, table, evaluation, options)

        if options.out_of_fold and predictions:
            source = open_table(options.table, options.target, inputs.build_file_options(options))
            validation.write_predictions(options.out_of_fold, source, table, predictions, classes)
        if options.report:
            # Imported here, so that a run without --report does not wait for Matplotlib.
            from vacua.report.page import write_report

            report_progress("Writing the report", 0.99)
            write_report(model, options.report)
        summary = fit_summary.summarize_fit(model, table, evaluation)

    notes = [*table.warnings, *fit_summary.describe_outliers(summary)]
    if evaluation:
        notes += fit_summary.describe_untested_forecast(summary)
        notes += summaries.list_warnings(evaluation)
    return {
        "table": str(options.table),
        **summary,
        "model": str(options.out),
        "report": options.report and str(options.report),
        "out_of_fold": options.out_of_fold and str(options.out_of_fold),
        "seconds": round(time.monotonic() - start_time, 2),
        "notes": notes,
    }


def _check_output_options(options: Namespace) -> None:
    inputs.require_safe_outputs([options.out, options.report, options.out_of_fold], [options.table])
    if options.out_of_fold:
        require_writable_format(options.out_of_fold)
        if options.holdout == 0:
            raise ValueError("--out-of-fold needs the evaluation, which --holdout 0 skips.")


def _configure_classes(runner: _FitRunner) -> tuple[ClassSetup | None, dict[str, Any]]:
    """Return the classes as the model will have them, and its decision parameters."""
    if runner.table.task != "classification":
        return None, build_decision_parameters(runner.options, None)
    classes = np.sort(np.asarray(runner.y.unique()))
    parameters = build_decision_parameters(runner.options, classes)
    rule = DecisionRule.from_options(classes, **parameters)
    return ClassSetup([str(label) for label in classes], rule, rule.positive), parameters


def _build_monotonic_constraints(
    options: Namespace, classes: ClassSetup | None
) -> dict[str, int] | None:
    """Return `monotonic_cst`, which is about the second class even if the first is positive."""
    for name in set(options.increasing) & set(options.decreasing):
        raise ValueError(f"{name!r} cannot be both --increasing and --decreasing.")
    sign = -1 if classes and classes.rule.positive == 0 else 1
    return (
        dict.fromkeys(options.increasing, sign) | dict.fromkeys(options.decreasing, -sign) or None
    )


def _can_use_internal_folds(table: TrainingTable, options: Namespace) -> bool:
    split_options = options.folds, options.holdout, options.out_of_fold, options.group, options.time
    if any(option is not None for option in split_options) or table.factor_names:
        return False
    if options.increasing or options.decreasing:
        return False
    return options.metric == "auto" and not table.y.isna().any(axis=None)


def _fit_and_evaluate(
    runner: _FitRunner, classes: ClassSetup | None, decision_parameters: dict[str, Any]
) -> _FitResult:
    """Fit all rows. Evaluate on the model's internal folds if possible, and else by refitting."""
    table = runner.table
    options = runner.options
    use_internal_folds = _can_use_internal_folds(table, options)
    predictions = None
    if not use_internal_folds and options.holdout != 0:
        predictions = _validate_by_refitting(runner, classes)
    model = runner.fit_rows(
        "Fitting all rows", 1 - runner.completed_fraction, slice(None), **decision_parameters
    )

    if use_internal_folds:
        predictions = validate_on_internal_folds(table, model, classes, options.seed)
        if predictions:
            evaluation = validation.evaluate_predictions(model, table, predictions, classes)
            return _FitResult(model, evaluation | {"own_folds": True}, predictions)
        # The internal folds hold too few rows, so a new sequence of fits begins.
        runner.completed_fraction = 0.0
        predictions = _validate_by_refitting(runner, classes)
    if predictions is None:
        return _FitResult(model, None, None)
    evaluation = validation.evaluate_predictions(model, table, predictions, classes)
    return _FitResult(model, evaluation, predictions)


def _validate_by_refitting(
    runner: _FitRunner, classes: ClassSetup | None
) -> ValidationPredictions | None:
    """Cross-validate with one more fit for each fold. Return None if no fold is usable."""
    table = runner.table
    options = runner.options
    needs_all_rows = bool(options.out_of_fold)
    split = splits.choose_split(
        table,
        options.seed,
        holdout_fraction=options.holdout,
        fold_count=options.folds,
        use_all_folds=needs_all_rows,
        is_positive=validation.find_positive_rows(table, classes),
    )
    folds = validation.select_usable_folds(table, split.folds, options.loss)
    if not folds:
        if needs_all_rows:
            raise ValueError(f"--out-of-fold needs an evaluation. {table.warnings[-1]}")
        return None
    # Work is counted in training rows, and includes the fit of all rows.
    total_row_count = len(table.X) + sum(fold.train_mask.sum() for fold in folds)

    def fit_fold(fold_index: int, train_mask: np.ndarray) -> Any:
        title = f"Fold {fold_index + 1} of {len(folds)}" if len(folds) > 1 else "Validating"
        return runner.fit_rows(title, float(train_mask.sum() / total_row_count), train_mask)

    split = replace(split, folds=folds)
    return validation.cross_validate(table, split, fit_fold, classes, needs_all_rows)


def _save_model(
    model: Any, table: TrainingTable, evaluation: dict[str, Any] | None, options: Namespace
) -> None:
    """Save the model with the record that later commands read from its notes."""
    fit_record = {
        **inputs.build_reading_record(table, options),
        "targets": list(table.y),
        "give_aways": table.leaky_columns,
        "test": evaluation,
        "digest": hash_input_rows(model, model.encoder_.parse_table(table.X)),
    }
    inspection.set_fit_record(model, fit_record)
    inputs.store_cell_formats(model, table)
    save(model, options.out)


def print_result(result: dict[str, Any]) -> None:
    """Print the `result` of `run_command`."""
    terminal.print_line(
        f"Read {format_count(result['rows'], 'row')} from {result['table']}", "bold"
    )
    fit_summary.print_column_summary(result)
    terminal.print_line()
    fit_summary.print_model_summary(result)
    terminal.print_notes(result["notes"])
    terminal.print_line()
    terminal.print_line(
        f"Saved {result['model']}, fitted on all rows, in {result['seconds']:.1f} s."
    )
    terminal.print_line("It holds the training rows. vacua export makes a model to share.")
    for path in (result["out_of_fold"], result["report"]):
        if path:
            terminal.print_line(f"Wrote {path}.")
