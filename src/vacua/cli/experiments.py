"""What `vacua suggest` and `vacua propose` share: their goals, pending runs and output."""

from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import pandas as pd

from vacua.cli import inputs, outputs, terminal
from vacua.estimators import load
from vacua.io.strings import format_list, make_printable, quote_text
from vacua.io.writing import require_writable_format
from vacua.report.formatting import format_number
from vacua.report.inspection import get_target_names, is_classifier

_GOAL_VERBS = {"max": "maximize", "min": "minimize", "explore": "explore"}
_MAX_PRINTED_COLUMNS = 8


@dataclass(frozen=True)
class BatchRequest:
    """A loaded `model` and the options for its next batch.

    Attributes:
        model: The regressor.
        goals: Each target's goal, by its name.
        constraints: The [lower, upper] of each bounded target, by its name.
        pending: The pending runs, or None.
        notes: The warnings from reading them.
    """

    model: Any
    goals: dict[str, str | float]
    constraints: dict[str, list[float | None]]
    pending: pd.DataFrame | None
    notes: list[str]

    @classmethod
    def from_options(cls, options: Namespace, input_path: Path) -> Self:
        """Check the outputs of a command that also reads `input_path`, and read the request."""
        input_paths = [options.model, options.pending, input_path]
        inputs.require_safe_outputs([options.out, options.plot], input_paths)
        if options.out:
            require_writable_format(options.out)
        model = load(options.model)
        if is_classifier(model):
            raise ValueError(
                f"{options.model} is a classifier, and {options.command} needs a regressor."
            )
        names = get_target_names(model)
        goals = dict(
            _parse_setting(text, names, options.target) for text in options.goal or ["max"]
        )
        if len(goals) < len(options.goal):
            raise ValueError("--goal is given twice for one target.")
        if options.plot and len(goals) < 2:
            raise ValueError("--plot draws a Pareto front, which needs --goal for two targets.")

        constraints: dict[str, list[float | None]] = {}
        for side, texts in enumerate([options.at_least, options.at_most]):
            for text in texts:
                name, bound = _parse_setting(text, names, options.target)
                if isinstance(bound, str):
                    raise ValueError(f"A bound must be COLUMN=NUMBER, not {quote_text(text)}.")
                constraints.setdefault(name, [None, None])[side] = bound

        if not options.pending:
            return cls(model, goals, constraints, pending=None, notes=[])
        source, batches = inputs.create_input_reader(model, options).stream_batches(options.pending)
        pending = pd.concat([batch.X for batch in batches])
        return cls(model, goals, constraints, pending, source.warnings)

    @property
    def arguments(self) -> dict[str, Any]:
        """The `goal` and the `constraints`, with the names that the targets have in Python."""
        names = dict(zip(get_target_names(self.model), self.model._output_names, strict=True))
        return {
            "goal": {names[name]: goal for name, goal in self.goals.items()},
            "constraints": {names[name]: bounds for name, bounds in self.constraints.items()},
        }

    def predict_batch(self, X: pd.DataFrame) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """Return the prediction columns of the output file for `X`, and each row's JSON values.

        The latter have every target with a goal or a bound, and the first at the top level too.
        """
        names = get_target_names(self.model)
        description = self.model.describe_rows(X)
        predictions = description.prediction.reshape(len(X), -1)
        intervals = description.interval.reshape(len(X), -1, 2)
        records = []
        for row_predictions, row_intervals in zip(predictions, intervals, strict=True):
            outcomes = {}
            for name in self.goals | self.constraints:
                j = names.index(name)
                lower, upper = row_intervals[j].tolist()
                outcomes[name] = dict(
                    prediction=float(row_predictions[j]), lower=lower, upper=upper
                )
            records.append({**next(iter(outcomes.values())), "outcomes": outcomes})
        return outputs.build_regression_columns(predictions, intervals, names), records

    def write_plot(self, path: Path, X: pd.DataFrame) -> None:
        """Write the Pareto front, with the batch `X`, to the image at `path`."""
        from vacua.cli.plots import write_figure  # here, because Matplotlib is slow to import
        from vacua.report.pareto_plot import plot_pareto_front

        with write_figure(path) as figure:
            plot_pareto_front(self.model, **self.arguments, batch=X, figure=figure)

    def build_result(self, options: Namespace, notes: Sequence[str] = ()) -> dict[str, Any]:
        """Return the JSON values that both commands have, with further `notes`."""
        target, goal = next(iter(self.goals.items()))
        return {
            "target": target,
            "goal": goal,
            "goals": self.goals,
            "constraints": self.constraints,
            "out": options.out and str(options.out),
            "plot": options.plot and str(options.plot),
            "notes": [*notes, *self.notes],
        }


def _parse_setting(
    text: str, target_names: list[str], default_name: str | None
) -> tuple[str, str | float]:
    """Return the target and the value of `text`, which is COLUMN=VALUE or VALUE."""
    prefix, _, value = text.rpartition("=")
    name = prefix or default_name
    if name is None:
        if len(target_names) > 1:
            raise ValueError(
                f"The model predicts {format_list(target_names)}. Name one of them with --target, "
                f"or as in {quote_text(f'{target_names[0]}={value}')}."
            )
        name = target_names[0]
    if name not in target_names:
        raise ValueError(f"The model predicts {format_list(target_names)}, not {quote_text(name)}.")
    with suppress(ValueError):
        return name, float(value)
    return name, value


def print_batch(
    result: dict[str, Any], subject: str, rows: Sequence[dict[str, Any]], row_numbers: Sequence[int]
) -> None:
    """Print a command's `result`: a title that starts with `subject`, and the batch's `rows`."""
    aims = [
        f"{_GOAL_VERBS[goal]} {name}" if goal in _GOAL_VERBS else f"bring {name} to {goal:g}"
        for name, goal in result["goals"].items()
    ]
    title = f"{subject}, to {' and '.join(aims)}"
    for name, (lower, upper) in result["constraints"].items():
        title += f", with {name} ≥ {lower:g}" if lower is not None else ""
        title += f", with {name} ≤ {upper:g}" if upper is not None else ""
    terminal.print_line(title, "bold")

    column_names = list(rows[0]["cells"])[:_MAX_PRINTED_COLUMNS]
    header = ["row", *(make_printable(name, 20) for name in column_names)]
    for name in rows[0]["outcomes"]:
        header.append(f"{make_printable(name, 20)} (90% interval)")
    table = []
    for row_number, row in zip(row_numbers, rows, strict=True):
        cells = [_format_cell(row["cells"][name]) for name in column_names]
        predictions = [
            "{} ({} to {})".format(*map(format_number, outcome.values()))
            for outcome in row["outcomes"].values()
        ]
        table.append([str(row_number), *cells, *predictions])
    terminal.print_table(table, header, is_numeric=True)
    terminal.print_notes(result["notes"])
    for path in filter(None, [result["out"], result["plot"]]):
        terminal.print_line(f"Wrote {path}.")


def _format_cell(value: Any) -> str:
    return format_number(value, 4) if isinstance(value, float) else make_printable(value, 20)
