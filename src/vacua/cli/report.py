"""`vacua report`: write the HTML report on a saved model."""

from argparse import Namespace
from typing import Any

from vacua.cli import inputs, terminal
from vacua.cli.decision_options import apply_decision_options, has_decision_options
from vacua.estimators import load
from vacua.report.page import write_report


def run_command(options: Namespace) -> dict[str, Any]:
    """Write the report on the model that `options` names, and return the JSON result."""
    inputs.require_safe_outputs([options.out], [options.model, options.table])
    if has_decision_options(options) and not options.table:
        raise ValueError("--positive, --threshold and costs need --table, to be evaluated on.")
    with terminal.show_progress("Reading") as report_progress:
        model = load(options.model)
        positive_index = apply_decision_options(model, options)
        test_set: dict[str, Any] = {}
        reading_warnings = []
        if options.table:
            X, y, (weights, exposures), _, reading_warnings = inputs.read_test_set(model, options)
            test_set = {"X": X, "y": y, "sample_weight": weights, "exposure": exposures}
        write_report(
            model, options.out, progress=report_progress, positive=positive_index, **test_set
        )
    return {"report": str(options.out), "notes": reading_warnings}


def print_result(result: dict[str, Any]) -> None:
    """Print the `result` of `run_command`."""
    terminal.print_line(f"Wrote {result['report']}.")
    terminal.print_notes(result["notes"])
