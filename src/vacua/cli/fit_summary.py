"""The summary of a table and its fitted model, as JSON values and as terminal text."""

from typing import Any

import numpy as np
import pandas as pd

from vacua.cli import terminal
from vacua.io.reading import TrainingTable
from vacua.io.row_factors import EXPOSURE, WEIGHT
from vacua.io.strings import format_count, format_list, format_option, make_printable, quote_text
from vacua.report import inspection, summaries
from vacua.report.assessment import strip_plot_data
from vacua.report.feature_effects import EffectDescriber, select_outputs
from vacua.report.formatting import describe_unlisted_columns, format_number, format_percent

_MAX_TABULATED_COLUMNS = 25  # with more, the columns are listed by kind
_MAX_LISTED_CATEGORIES = 3
_MAX_LISTED_IMPORTANCES = 10
_MAX_DESCRIBED_EFFECTS = 3
_MAX_LISTED_OUTLIERS = 10


def summarize_fit(
    model: Any, table: TrainingTable, evaluation: dict[str, Any] | None
) -> dict[str, Any]:
    """Return the part of the JSON result that describes `table`, `model` and its `evaluation`."""
    importances = inspection.get_selected_importances(model)
    outputs = select_outputs(model, inspection.get_evaluated_class_index(model, evaluation))
    describer = EffectDescriber(model, outputs, names_rare_categories=True)
    outliers = _list_outliers(model, table)
    return {
        "rows": len(table.X),
        "task": table.task,
        "targets": list(table.y),
        "loss_weights": None if inspection.is_classifier(model) else model.loss_weights_,
        "weight": table.factor_names.get(WEIGHT),
        "exposure": table.factor_names.get(EXPOSURE),
        "classes": inspection.get_class_labels(model),
        "rule": model.rule_.to_dict(model.classes_) if inspection.is_classifier(model) else None,
        "columns": [_summarize_column(table, name) for name in table.X],
        "left_out": table.excluded_columns,
        "give_aways": table.leaky_columns,
        "test": evaluation and strip_plot_data(evaluation),
        "importances": importances,
        "effects": {
            name: describer.describe_column(name).sentence
            for name in list(importances)[:_MAX_DESCRIBED_EFFECTS]
        },
        "directions": [
            inspection.format_formula(direction.terms)
            for direction in inspection.extract_directions(model)
        ],
        "short_directions": [
            inspection.format_formula(direction.main_terms)
            for direction in inspection.extract_readable_directions(model)
        ],
        "wild_rows": outliers[:_MAX_LISTED_OUTLIERS],
        "wild_row_count": len(outliers),
    }


def _list_outliers(model: Any, table: TrainingTable) -> list[dict[str, Any]]:
    """Return the file's row number and the targets of each row that the fit took for an outlier."""
    outliers = []
    for index in np.sort(getattr(model, "wild_rows_", [])):
        targets = table.y.iloc[index].items()
        values = {name: None if pd.isna(value) else float(value) for name, value in targets}
        outliers.append({"row": int(table.row_numbers[index]), "values": values})
    return outliers


def describe_outliers(summary: dict[str, Any]) -> list[str]:
    """Return a list with one note on the outliers in a `summary`, or [] if it has none."""
    outlier_count = summary["wild_row_count"]
    if not outlier_count:
        return []
    descriptions = []
    for outlier in summary["wild_rows"]:
        values = ["missing" if y is None else f"{y:.12g}" for y in outlier["values"].values()]
        descriptions.append(f"row {outlier['row']} ({', '.join(values)})")
    listing = ", ".join(descriptions)
    if outlier_count > len(descriptions):
        listing += f" and {outlier_count - len(descriptions):,} more"
    return [
        f"The target has outliers in {format_count(outlier_count, 'row')}: {listing}. The model "
        "is fitted without them. Correct any that are data errors, and fit again."
    ]


def describe_untested_forecast(summary: dict[str, Any]) -> list[str]:
    """Return a list with one note if the table in `summary` has dates and was split at random."""
    date_names = [column["name"] for column in summary["columns"] if column["kind"] == "date"]
    if not date_names or summary["test"]["split"] != "random":
        return []
    return [
        "The rows have dates, but were held out at random, which does not test a forecast. To "
        f"test on the latest rows, pass {format_option('time', date_names[0])}."
    ]


def _summarize_column(table: TrainingTable, name: str) -> dict[str, Any]:
    spec = table.specs[name]
    column = table.X[name]
    values = (column.dt.tz_localize(None) if spec.kind == "date" else column).to_numpy()
    observed = values[pd.notna(values)]
    summary = {"name": name, "kind": spec.kind, "missing": len(values) - len(observed)}
    if spec.kind == "text":
        by_frequency = pd.Series(observed).value_counts().index
        most_frequent = by_frequency[:_MAX_LISTED_CATEGORIES].tolist()
        return summary | {"categories": len(by_frequency), "commonest": most_frequent}
    extremes = np.array([observed.min(), observed.max()])
    if spec.kind == "date":
        extremes = extremes.astype("datetime64[D]").astype(str)
    minimum, maximum = extremes.tolist()
    return summary | {"min": minimum, "max": maximum, "unit": spec.cell_format.unit}


def _describe_column_values(column: dict[str, Any]) -> str:
    if column["kind"] == "text":
        examples = [make_printable(category, 20) for category in column["commonest"]]
        if column["categories"] > len(examples):
            examples.append("...")
        text = f"{column['categories']:,} categories: {', '.join(examples)}"
    else:
        if column["kind"] == "date":
            text = f"{column['min']} to {column['max']}"
        else:
            text = f"{format_number(column['min'], 4)} to {format_number(column['max'], 4)}"
        if column["unit"] == "%":
            text += " (100% is 1)"
        elif column["unit"]:
            text += f" ({column['unit']})"
    if column["missing"]:
        text += f"; {format_count(column['missing'], 'missing value')}"
    return text


def print_column_summary(summary: dict[str, Any]) -> None:
    """Print how each column in `summary` was read, and which were excluded."""
    columns = summary["columns"]
    if len(columns) <= _MAX_TABULATED_COLUMNS:
        rows = [
            (make_printable(column["name"], 40), column["kind"], _describe_column_values(column))
            for column in columns
        ]
        terminal.print_table(rows)
    else:
        for kind in ("number", "date", "text"):
            names = [column["name"] for column in columns if column["kind"] == kind]
            if names:
                terminal.print_line(f"  {kind} ({len(names):,}): {format_list(names, 60)}")

    names_by_reason: dict[str, list[str]] = {}
    for name, reason in summary["left_out"].items():
        names_by_reason.setdefault(reason, []).append(name)
    for reason, names in names_by_reason.items():
        terminal.print_line(f"  excluded ({reason}): {format_list(names, 12)}")


def print_model_summary(summary: dict[str, Any]) -> None:
    """Print the task, evaluation, feature importance, effects and projections in `summary`."""
    task = f"Task: {summary['task']} of {format_list(summary['targets'])}"
    if summary["classes"]:
        task += f", {len(summary['classes'])} classes"
    if summary["exposure"]:
        task += f", in proportion to {quote_text(summary['exposure'])}"
    terminal.print_line(task)
    _print_losses(summary["loss_weights"] or {})
    if summary["test"]:
        terminal.print_evaluation(summary["test"])
    elif summary["rule"]:
        terminal.print_line(summaries.describe_decision_rule(summary["rule"]))
    _print_importances(summary["importances"], column_count=len(summary["columns"]))
    heading = "Feature effects, for an exposure of 1" if summary["exposure"] else "Feature effects"
    _print_section(heading, list(summary["effects"].values()))
    _print_section("Linear projections", summary["short_directions"])


def _print_losses(loss_weights: dict[str, float]) -> None:
    """Print each loss's fraction of the ensemble, unless least squares is the only one."""
    if loss_weights.keys() - {"squared_error"}:
        items = [f"{name} ({format_percent(weight)})" for name, weight in loss_weights.items()]
        terminal.print_line(f"Loss: {', '.join(items)}")


def _print_importances(importances: dict[str, float], column_count: int) -> None:
    terminal.print_heading("Feature importance")
    rows = [
        (make_printable(name, 40), format_percent(importance))
        for name, importance in list(importances.items())[:_MAX_LISTED_IMPORTANCES]
    ]
    terminal.print_table(rows, is_numeric=True)
    footnote = describe_unlisted_columns(
        unlisted_importances=list(importances.values())[_MAX_LISTED_IMPORTANCES:],
        unselected_count=column_count - len(importances),
        has_selected_columns=bool(importances),
    )
    if footnote:
        terminal.print_line(f"  {footnote}")


def _print_section(heading: str, lines: list[str]) -> None:
    if lines:
        terminal.print_heading(heading)
    for line in lines:
        terminal.print_line(f"  {line}")
