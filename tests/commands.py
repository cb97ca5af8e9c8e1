"""Helpers that run the command line in this process, and synthetic tables to run it on."""

import contextlib
import io
import json
from typing import NamedTuple

import numpy as np
import pandas as pd

from vacua.cli import main


class CompletedCommand(NamedTuple):
    status: int
    stdout: str
    stderr: str


def run_cli(*arguments):
    """Run `vacua` with these arguments, and return its exit status and output."""
    stdout = io.StringIO()
    stderr = io.StringIO()
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as system_exit:
            status = system_exit.code
    return CompletedCommand(status, stdout.getvalue(), stderr.getvalue())


def run_cli_json(*arguments):
    """Run `vacua` with these arguments and --json, assert success, and return the result."""
    completed = run_cli(*arguments, "--json")
    assert (completed.status, completed.stderr) == (0, "")
    return json.loads(completed.stdout)


def make_regression_table(n, seed):
    """Return n rows in which "yield" depends on "dose" and "site", and not on "id" or "noise"."""
    rng = np.random.default_rng(seed)
    dose = rng.uniform(0, 6000, n).round(1)
    site = rng.choice(["north", "South"], n)
    return pd.DataFrame(
        {
            "id": [f"{i:05}" for i in range(n)],
            "dose": dose,
            "site": site,
            "noise": rng.normal(size=n).round(2),
            "yield": (np.sin(dose / 500) + (site == "north") + rng.normal(0, 0.1, n)).round(4),
        }
    )


def make_classification_table(n, seed):
    """Return n rows in which "bought" depends on "x". The minority class looks like a formula."""
    x, noise = np.random.default_rng(seed).normal(size=(2, n))
    bought = np.where(x + noise > 1.3, "=Yes", "No")
    return pd.DataFrame({"id": [f"c{i}" for i in range(n)], "x": x.round(5), "bought": bought})
