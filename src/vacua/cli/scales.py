"""`vacua scales`: list the length scales at which a table's target varies."""

from argparse import Namespace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from vacua.cli import inputs, terminal
from vacua.io.reading import TrainingTable
from vacua.io.strings import format_count, format_list, make_printable, quote_text
from vacua.landscape import Scale, TableScales, table_scales
from vacua.preprocessing.duplicates import find_duplicate_groups
from vacua.preprocessing.encoder_fitting import MAX_INDICATORS, fit_encoder
from vacua.preprocessing.schema import Schema
from vacua.report.formatting import format_length_scale, format_number, format_percent

# A scale lists a feature whose fraction of it exceeds a limit, which is lower for the leading ones.
_LEADING_FEATURE_COUNT = 3
_MIN_LEADING_FRACTION = 0.005
_MIN_OTHER_FRACTION = 0.03


class _SearchRows(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    feature_names: list[str]
    groups: np.ndarray | None


def run_command(options: Namespace) -> dict[str, Any]:
    """Search the table that `options` names for length scales, and return the JSON result."""
    inputs.require_safe_outputs([options.plot], [options.table])
    with terminal.show_progress("Reading") as report_progress:
        table = inputs.read_training_table(options)
        rows = _encode_search_rows(table.X, _standardize_targets(table), table.groups, options.seed)
        report_progress("Searching for length scales", 0.1)
        search = table_scales(
            rows.X, rows.y, rows.feature_names, random_state=options.seed, groups=rows.groups
        )
        scales = [_serialize_scale(scale, search.names) for scale in search.scales]
        if options.plot:
            _write_plot(options.plot, search)
    return {
        "table": str(options.table),
        "rows": len(table.y),
        "targets": list(table.y),
        "lam": search.problem.lam,
        "scales": scales,
        "plot": options.plot and str(options.plot),
        "notes": table.warnings,
    }


def _write_plot(path: Path, search: TableScales) -> None:
    """Draw J along the ray of each scale, or along the isotropic ray if there is none."""
    from vacua.cli.plots import write_figure  # here, because Matplotlib is slow to import
    from vacua.report.landscape_plots import plot_scales

    # A scale that was found in residuals has its own J, and so its own panel.
    panels = [(scale.vacuum.problem, [scale.vacuum]) for scale in search.scales]
    panels = panels or [(search.problem, [])]
    with write_figure(path) as figure:
        figure.set_size_inches(7, 3.2 * len(panels))
        for position, (problem, vacua) in enumerate(panels, 1):
            plot_scales(problem, vacua, figure.add_subplot(len(panels), 1, position), search.names)


def _standardize_targets(table: TrainingTable) -> np.ndarray:
    """Return the targets, or an indicator for each class, with mean 0 and variance 1."""
    targets = pd.get_dummies(table.y) if table.task == "classification" else table.y
    y = targets.to_numpy(float)
    deviations = y.std(axis=0)
    if not deviations.all():
        name = table.y.columns[int(deviations.argmin())]
        raise ValueError(f"The target {quote_text(name)} is constant.")
    return (y - y.mean(axis=0)) / deviations


def _encode_search_rows(
    frame: pd.DataFrame, y: np.ndarray, groups: np.ndarray | None, seed: int
) -> _SearchRows:
    """Encode the rows to search.

    A column of many categories gets a target encoding. That would leak the targets of held-out
    rows, even across folds, so a quarter of the rows or `groups` fit the encoding and are not
    searched.
    """
    schema = Schema.from_table(frame)
    raw_rows = schema.parse_table(frame)
    encoding_mask = search_mask = np.ones(len(y), bool)
    if any(len(column.categories) > MAX_INDICATORS for column in schema.columns):
        group_ids = find_duplicate_groups(raw_rows, y) if groups is None else groups
        shuffled_ids = np.random.default_rng(seed).permutation(group_ids.max() + 1)
        encoding_mask = shuffled_ids[group_ids] % 4 == 0
        search_mask = ~encoding_mask
    row_count = int(encoding_mask.sum())
    encoder = fit_encoder(
        schema, raw_rows[encoding_mask], y[encoding_mask], np.ones(row_count), np.arange(row_count)
    ).encoder
    X = encoder.compute_features(raw_rows[search_mask])
    return _SearchRows(
        X, y[search_mask], encoder.names, None if groups is None else groups[search_mask]
    )


def _serialize_scale(scale: Scale, feature_names: list[str]) -> dict[str, Any]:
    """Return a scale as JSON values, with only its main features."""
    main_features = []
    for rank, j in enumerate(np.argsort(-scale.shares, kind="stable").tolist()):
        is_leading = rank < _LEADING_FEATURE_COUNT
        min_fraction = _MIN_LEADING_FRACTION if is_leading else _MIN_OTHER_FRACTION
        if np.isfinite(scale.column_lengths[j]) and scale.shares[j] > min_fraction:
            main_features.append(j)
    return {
        "gain": scale.gain,
        "lam": scale.lam,
        "explained": float(scale.explained),
        "kind": scale.vacuum.kind,
        "J": float(scale.vacuum.value),
        "columns": [
            {
                "name": feature_names[j],
                "length": float(scale.column_lengths[j]),
                "range": [
                    float(end) if end < np.inf else None for end in scale.column_length_ranges[j]
                ],
                "share": float(scale.shares[j]),
            }
            for j in main_features
        ],
        "directions": scale.directions[:, main_features].tolist(),
    }


def print_result(result: dict[str, Any]) -> None:
    """Print the `result` of `run_command`."""
    targets = format_list(result["targets"])
    terminal.print_line(
        f"Read {format_count(result['rows'], 'row')} from {result['table']}", "bold"
    )
    if result["scales"]:
        scales = format_count(len(result["scales"]), "scale")
        terminal.print_line(f"Found {scales} for {targets}, validated on held-out rows.")
        terminal.print_line(
            "A length scale is how far a column moves, in its own units, before the target changes."
        )
    else:
        terminal.print_line(f"Found no scale at which {targets} varies more than by chance.")
    for number, scale in enumerate(result["scales"], 1):
        _print_scale(number, scale)
    terminal.print_notes(result["notes"])
    if result["plot"]:
        terminal.print_line(f"Wrote {result['plot']}.")


def _print_scale(number: int, scale: dict[str, Any]) -> None:
    terminal.print_heading(
        f"Scale {number} explains {format_percent(scale['gain'])} of the held-out variance "
        f"(lambda = {scale['lam']:.2g})"
    )
    names = [make_printable(column["name"], 40) for column in scale["columns"]]
    rows = [
        (
            name,
            format_length_scale(column["length"]),
            _format_range(*column["range"]),
            format_percent(column["share"]),
        )
        for name, column in zip(names, scale["columns"], strict=True)
    ]
    terminal.print_table(
        rows, ("column", "length scale", "95% confidence interval", "share"), is_numeric=True
    )
    if len(scale["directions"]) == 1 and len(names) > 1:
        formula = _format_direction(scale["directions"][0], names)
        terminal.print_line(f"  It has one direction: {formula}")


def _format_range(lower: float, upper: float | None) -> str:
    if upper is None:
        return f"{format_number(lower, 2)} or more"
    return f"{format_number(lower, 2)} to {format_number(upper, 2)}" if upper else ""


def _format_direction(direction: list[float], names: list[str]) -> str:
    """Return a direction as a formula, scaled so that its first coefficient is 1."""
    coefficients = [weight / direction[0] for weight in direction]
    formula = names[0]
    for coefficient, name in zip(coefficients[1:], names[1:], strict=True):
        sign = "+" if coefficient > 0 else "-"
        formula += f" {sign} {format_number(abs(coefficient), 2)} * {name}"
    return formula
