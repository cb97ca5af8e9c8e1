"""`vacua demo`: run `vacua fit` on a data set that scikit-learn ships."""

import tempfile
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from sklearn import datasets

from vacua.cli import fit, terminal
from vacua.cli.arguments import build_parser
from vacua.cli.fit_summary import print_model_summary
from vacua.io.atomic import replace_atomically


class _DemoDataset(NamedTuple):
    load: Callable[..., Any]
    target: str
    task: str
    row_description: str


_DATASETS = {
    "diabetes": _DemoDataset(
        load=partial(datasets.load_diabetes, scaled=False),
        target="progression",
        task="regression",
        row_description="diabetes patients, and how far the disease had progressed a year later "
        "(Efron et al.)",
    ),
    "wine": _DemoDataset(
        load=datasets.load_wine,
        target="cultivar",
        task="classification",
        row_description="Italian wines and their chemistry (Forina et al.)",
    ),
    "cancer": _DemoDataset(
        load=datasets.load_breast_cancer,
        target="diagnosis",
        task="classification",
        row_description="breast biopsies and the shapes of their cell nuclei "
        "(Wolberg, Street and Mangasarian)",
    ),
    "digits": _DemoDataset(
        load=datasets.load_digits,
        target="digit",
        task="classification",
        row_description="handwritten digits, 8 by 8 pixels (Alpaydin and Kaynak)",
    ),
}
_DIABETES_COLUMN_NAMES = {
    "bp": "blood_pressure",
    "s1": "cholesterol",
    "s2": "ldl",
    "s3": "hdl",
    "s4": "cholesterol_to_hdl",
    "s5": "log_triglycerides",
    "s6": "glucose",
}


def load_demo_table(name: str) -> pd.DataFrame:
    """Return the data set `name` as a frame whose last column is the target."""
    dataset = _DATASETS[name]
    bunch = dataset.load(as_frame=True)
    table = bunch.data.rename(columns=_DIABETES_COLUMN_NAMES)
    has_labels = "target_names" in bunch
    table[dataset.target] = bunch.target_names[bunch.target] if has_labels else bunch.target
    return table


def run_command(options: Namespace) -> dict[str, Any]:
    """Fit the data set that `options` names, and return the result of `vacua fit`."""
    dataset = _DATASETS[options.name]
    with tempfile.TemporaryDirectory() as temporary_directory:
        output_directory = options.out or Path(temporary_directory)
        output_directory.mkdir(parents=True, exist_ok=True)
        table_path = output_directory / f"{options.name}.csv"
        _write_demo_table(options.name, table_path)

        arguments = ["fit", "--target", dataset.target, "--task", dataset.task]
        arguments.append(f"--out={table_path.with_suffix('.vacua')}")
        if options.out:
            arguments.append(f"--report={table_path.with_suffix('.html')}")
        result = fit.run_command(build_parser().parse_args([*arguments, "--", str(table_path)]))
    result["about"] = dataset.row_description
    if not options.out:
        result |= {"table": None, "model": None}
    return result


def _write_demo_table(name: str, path: Path) -> None:
    content = load_demo_table(name).to_csv(index=False, lineterminator="\n").encode()
    if path.exists() and path.read_bytes() != content:
        raise ValueError(f"{path} holds other data. Choose another directory for --out.")
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def print_result(result: dict[str, Any]) -> None:
    """Print the `result` of `run_command`, and the commands to try next."""
    terminal.print_line(f"{result['rows']:,} {result['about']}", "bold")
    print_model_summary(result)
    terminal.print_notes(result["notes"])
    terminal.print_line()
    if result["model"]:
        terminal.print_line(f"Wrote {result['table']}, {result['model']} and {result['report']}.")
    else:
        terminal.print_line("For its HTML report: vacua demo --out demo")
    terminal.print_line("For your own table: vacua fit TABLE --target COLUMN --report report.html")
