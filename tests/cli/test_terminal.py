"""Output that only a terminal gets: the progress bar, and tables that fit its width."""

import contextlib
import io

from vacua.cli import terminal


def test_progress_bar_is_drawn_on_terminal(monkeypatch):
    stderr = io.StringIO()
    stderr.isatty = lambda: True
    monkeypatch.setenv("TERM", "xterm")
    with contextlib.redirect_stderr(stderr), terminal.show_progress("Reading") as report_progress:
        report_progress("Fitting [all]", 0.5)
    assert all(text in stderr.getvalue() for text in ("Fitting [all]", "50%", "left"))


def test_narrow_terminal_wraps_header_and_not_values(monkeypatch):
    stdout = io.StringIO()
    stdout.isatty = lambda: True
    monkeypatch.setenv("COLUMNS", "40")
    header = ["", "95% confidence interval", "class frequencies"]
    with contextlib.redirect_stdout(stdout):
        terminal.print_table([["Brier", "0.037 to 0.118", "0.480"]], header, is_numeric=True)
    assert stdout.getvalue().splitlines()[-1].split() == ["Brier", "0.037", "to", "0.118", "0.480"]
