"""`vacua evaluate`: measure a saved model's error and calibration on a test set."""

from argparse import Namespace
from typing import Any

from vacua.cli import inputs, terminal
from vacua.cli.decision_options import apply_decision_options
from vacua.cli.range_check import OutOfRangeCounter
from vacua.estimators import load
from vacua.report import summaries
from vacua.report.assessment import evaluate_model, strip_plot_data


def run_command(options: Namespace) -> dict[str, Any]:
    """Evaluate the model on the table that `options` names, and return the JSON result."""
    with terminal.show_progress("Reading") as report_progress:
        model = load(options.model)
        positive_index = apply_decision_options(model, options)
        rows = inputs.read_test_set(model, options)
        report_progress("Predicting", 0.3)
        evaluation = evaluate_model(model, rows.X, rows.y, positive_index, rows.factors)
        out_of_range = OutOfRangeCounter(model)
        out_of_range.add_rows(model.encoder_.parse_table(rows.X))
    return {
        "table": str(options.table),
        "test": strip_plot_data(evaluation),
        "notes": [*rows.warnings, *out_of_range.list_notes(), *summaries.list_warnings(evaluation)],
    }


def print_result(result: dict[str, Any]) -> None:
    """Print the `result` of `run_command`."""
    terminal.print_line(f"Read {result['table']}", "bold")
    terminal.print_evaluation(result["test"])
    terminal.print_notes(result["notes"])
