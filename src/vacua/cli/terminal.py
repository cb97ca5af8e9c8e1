"""Terminal output: progress bars, lines, tables, evaluations and notes.

Text from the user's data is never interpreted as Rich markup or as control characters. Rich is
imported on first use, so that a command that prints only plain lines does not wait for it.
"""

import sys
import textwrap
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from vacua.io.strings import make_printable
from vacua.report import decision_tables, summaries

if TYPE_CHECKING:
    from rich.console import Console

type ProgressCallback = Callable[[str, float], None]

_MAX_CONFUSION_CLASSES = 10
_COLUMN_GAP = 2
_REDIRECTED_WIDTH = 200  # in characters, when standard output is not a terminal


@contextmanager
def show_progress(initial_stage: str) -> Generator[ProgressCallback]:
    """Show a progress bar that starts at `initial_stage`, if standard error is a terminal.

    Yields:
        A callback that takes the name of the current stage and the fraction completed.
    """
    if not sys.stderr.isatty():  # a disabled Rich progress bar can still print a blank line
        yield lambda stage, fraction: None
        return
    from rich.console import Console
    from rich.progress import (
        BarColumn,
        Progress,
        TaskProgressColumn,
        TextColumn,
        TimeRemainingColumn,
    )

    with Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        TextColumn("left"),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
        speed_estimate_period=600,
    ) as progress_bar:
        task = progress_bar.add_task(initial_stage, total=1)
        yield lambda stage, fraction: progress_bar.update(
            task, description=stage, completed=fraction
        )


def _create_console() -> Console:
    from rich.console import Console

    return Console(width=None if sys.stdout.isatty() else _REDIRECTED_WIDTH)


def print_line(text: str = "", style: str = "") -> None:
    """Print `text`, in the Rich `style` if standard output is a terminal."""
    text = make_printable(text)
    if style and sys.stdout.isatty():
        _create_console().print(
            text, style=style, markup=False, emoji=False, highlight=False, soft_wrap=True
        )
    else:
        sys.stdout.write(text + "\n")


def print_heading(text: str) -> None:
    """Print `text` in bold, after an empty line."""
    print_line()
    print_line(text, "bold")


def print_table(
    rows: Sequence[Sequence[str]], header: Sequence[str] = (), is_numeric: bool = False
) -> None:
    """Print `rows` in columns under an optional `header`, or nothing if there are no rows.

    If `is_numeric`, every column but the first is aligned to the right.
    """
    if not rows:
        return
    from rich.table import Table
    from rich.text import Text

    console = _create_console()
    header = _wrap_header(header, rows, console.width)
    table = Table(
        box=None, show_header=bool(header), padding=(0, 0, 0, _COLUMN_GAP), header_style="dim"
    )
    for j in range(len(rows[0])):
        title = Text(header[j] if header else "")
        table.add_column(title, justify="right" if is_numeric and j else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(make_printable(cell)) for cell in row))
    with console.capture() as capture:
        console.print(table)
    sys.stdout.write("".join(line.rstrip() + "\n" for line in capture.get().splitlines()))


def _wrap_header(header: Sequence[str], rows: Sequence[Sequence[str]], max_width: int) -> list[str]:
    """Wrap the titles of a table that is too wide, so that Rich need not wrap its values."""
    cell_widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    columns = list(zip(header, cell_widths, strict=False))
    if sum(max(len(title), width) + _COLUMN_GAP for title, width in columns) <= max_width:
        return list(header)
    return [textwrap.fill(title, max(width, 1), break_long_words=False) for title, width in columns]


def print_evaluation(evaluation: Mapping[str, Any]) -> None:
    """Print the metrics, calibration and decision analysis of each target in `evaluation`."""
    for target in evaluation["targets"]:
        print_heading(
            f"Evaluation of {target['name']} on {summaries.describe_test_set(evaluation)}"
        )
        print_line(f"  {summaries.describe_main_metric(target)}")
        metric_table = summaries.build_metric_table(target)
        print_table(metric_table.rows, metric_table.header, is_numeric=True)
        print_line(f"  {summaries.describe_baseline_comparison(target)}")
        print_line(f"  {summaries.describe_calibration(target)}")
        if "confusion" in target:
            _print_titled_table(
                decision_tables.build_confusion_table(target, _MAX_CONFUSION_CLASSES)
            )
            print_line(f"  {summaries.describe_decision_rule(target['rule'])}")
        if target.get("thresholds"):
            _print_titled_table(decision_tables.build_threshold_table(target))
            if any(point["in_use"] for point in target["thresholds"]):
                print_line("  * is the threshold in use.")


def _print_titled_table(table: summaries.TextTable) -> None:
    print_heading(table.title)
    print_table(table.rows, table.header, is_numeric=True)


def print_notes(notes: Sequence[str]) -> None:
    """Print each of `notes` on a line of its own, after an empty line."""
    if notes:
        print_line()
    for note in notes:
        print_line(f"Note: {note}", "yellow")
