"""The argument parser: every command with its options and help text."""

from argparse import ArgumentParser, _ActionsContainer, _SubParsersAction
from pathlib import Path
from typing import NoReturn

from vacua.cli import option_types
from vacua.io.strings import make_printable

DEMO_NAMES = ("diabetes", "wine", "cancer", "digits")
LOSS_NAMES = ("auto", "squared_error", "poisson", "gamma", "tweedie")
_TABLE_HELP = "a CSV, TSV, .gz, Parquet or xlsx file with a header row"
_OVERRIDE_SCOPE = "for this run, instead of the model's own"


class _OneLineErrorParser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"vacua: error: {make_printable(message)}. See {self.prog} --help.\n")


def build_parser() -> ArgumentParser:
    """Return the parser of the whole command line. It stores the command's name as `command`."""
    parser = _OneLineErrorParser(
        prog="vacua",
        description="Regression and classification for tables, with prediction intervals, feature "
        "importance, feature effects and length scales.",
        epilog="Try: vacua demo. For a command's options: vacua COMMAND --help.",
    )
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", title="commands")
    _add_fit_command(commands)
    _add_predict_command(commands)
    _add_evaluate_command(commands)
    _add_report_command(commands)
    _add_export_command(commands)
    _add_suggest_command(commands)
    _add_propose_command(commands)
    _add_scales_command(commands)
    _add_demo_command(commands)
    return parser


def _add_command(
    commands: _SubParsersAction, name: str, *, summary: str, details: str, usage: str
) -> ArgumentParser:
    parser = commands.add_parser(
        name,
        prog=f"vacua {name}",
        help=summary,
        usage=f"vacua {name} {usage} [options]",
        description=f"{summary[0].upper()}{summary[1:]}. {details}",
        allow_abbrev=False,
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser


def _add_fit_command(commands: _SubParsersAction) -> None:
    parser = _add_command(
        commands,
        "fit",
        summary="train a model on a table, and cross-validate it",
        details="It is evaluated on rows held out of training, and compared with a linear model, "
        "a fixed kernel and, for counts and amounts, a GLM. The saved model is fitted on all rows, "
        "and contains their values.",
        usage="TABLE --target COLUMN --out MODEL",
    )
    _add_output_option(parser, "model.vacua", "where to save the model")
    parser.add_argument("--report", type=Path, metavar="FILE", help="also write the HTML report")
    _add_training_table_options(parser)
    _add_validation_options(parser)
    _add_decision_options(parser, "saved with the model")
    group = parser.add_argument_group("training")
    group.add_argument(
        "--loss",
        choices=LOSS_NAMES,
        default="auto",
        metavar="NAME",
        help="for regression: auto (the default), squared_error, poisson for counts, gamma for "
        "positive amounts, or tweedie for amounts with zeros",
    )
    group.add_argument(
        "--weight", metavar="COLUMN", help="each row's weight, in the fit and in the metrics"
    )
    group.add_argument(
        "--exposure",
        metavar="COLUMN",
        help="the time or size over which each row's target is a total, such as years insured",
    )
    _add_column_list_option(
        group,
        "--increasing",
        "the prediction never falls as this column rises; of two classes, it is the probability "
        "of --positive, or else of the second in sorted order",
    )
    _add_column_list_option(group, "--decreasing", "the prediction never rises as this column does")
    group.add_argument(
        "--time-budget",
        type=option_types.parse_seconds,
        metavar="SECONDS",
        help="shorten training so as to finish in about this time",
    )
    group.add_argument(
        "--metric",
        type=option_types.parse_metric,
        default="auto",
        help="the kernel's distance metric: auto, scalar, diagonal, full, or a rank",
    )
    _add_seed_option(group)


def _add_validation_options(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("validation")
    test_size = group.add_mutually_exclusive_group()
    test_size.add_argument(
        "--holdout",
        type=option_types.parse_holdout,
        metavar="FRACTION",
        help="test once, on this fraction of the rows; 0 skips the test",
    )
    test_size.add_argument(
        "--folds",
        type=option_types.parse_fold_count,
        metavar="K",
        help="cross-validate by K more fits (default: use the model's internal folds)",
    )
    group.add_argument(
        "--out-of-fold",
        type=Path,
        metavar="FILE",
        help="write each row's prediction by a model that was not trained on it",
    )
    split_key = group.add_mutually_exclusive_group()
    split_key.add_argument(
        "--group", metavar="COLUMN", help="hold out whole groups, such as patients"
    )
    split_key.add_argument(
        "--time", metavar="COLUMN", help="hold out the latest rows of a time series"
    )


def _add_predict_command(commands: _SubParsersAction) -> None:
    parser = _add_command(
        commands,
        "predict",
        summary="add predictions to the rows of a table",
        details="The output keeps the rows' order and columns. It adds 'prediction', a prediction "
        "interval or class probabilities, and the out-of-distribution flag 'far_from_training'. "
        "The table may be larger than memory.",
        usage="MODEL TABLE --out predictions.csv",
    )
    _add_model_argument(parser)
    _add_table_argument(parser)
    _add_output_option(parser, "predictions.csv", "a .csv, .tsv, .csv.gz or .parquet file to write")
    parser.add_argument(
        "--level",
        type=option_types.parse_level,
        default=0.9,
        help="the nominal coverage of the prediction intervals (default: 0.9)",
    )
    parser.add_argument(
        "--quantiles",
        type=option_types.parse_quantiles,
        default=[],
        metavar="P,P,...",
        help="add these quantiles of the target, such as 0.1,0.5,0.9",
    )
    _add_factor_option(parser, "exposure")
    parser.add_argument(
        "--explain",
        action="store_true",
        help="add each row's three main reason codes, with their SHAP values",
    )
    _add_file_options(parser, has_target=False)
    _add_decision_options(parser, _OVERRIDE_SCOPE)


def _add_evaluate_command(commands: _SubParsersAction) -> None:
    parser = _add_command(
        commands,
        "evaluate",
        summary="measure a model's error and calibration on a test set",
        details="Use rows that have the target, and that the model was not fitted on.",
        usage="MODEL TABLE",
    )
    _add_model_argument(parser)
    _add_table_argument(parser)
    _add_test_set_options(parser)


def _add_report_command(commands: _SubParsersAction) -> None:
    parser = _add_command(
        commands,
        "report",
        summary="explain a model in one HTML page",
        details="It shows accuracy, calibration, feature importance, feature effects, interactions "
        "and SHAP values, and works offline. The metrics are those of vacua fit, or of --table.",
        usage="MODEL --out report.html",
    )
    _add_model_argument(parser)
    _add_output_option(parser, "report.html", "where to write the page")
    parser.add_argument("--table", type=Path, help="evaluate the model on this test set")
    _add_test_set_options(parser)


def _add_export_command(commands: _SubParsersAction) -> None:
    parser = _add_command(
        commands,
        "export",
        summary="compress a model for deployment, as a model file or as ONNX",
        details="The result is small and fast, and holds no training row.",
        usage="MODEL --out scoring.vacua",
    )
    _add_model_argument(parser)
    _add_output_option(parser, "scoring.vacua", "where to write it; the suffix .onnx selects ONNX")
    parser.add_argument(
        "--centers",
        type=option_types.parse_count,
        metavar="N",
        help="the number of centers (default: the fewest that lose under 1%%)",
    )
    parser.add_argument(
        "--level",
        type=option_types.parse_level,
        default=0.9,
        help="the nominal coverage of an ONNX graph's prediction intervals (default: 0.9)",
    )


def _add_suggest_command(commands: _SubParsersAction) -> None:
    parser = _add_command(
        commands,
        "suggest",
        summary="choose the next experiments by Bayesian optimization",
        details="The rows are chosen from a table of candidates as one batch, so that they do not "
        "all try the same thing.",
        usage="MODEL CANDIDATES --count 4 --goal max",
    )
    _add_model_argument(parser)
    parser.add_argument("candidates", type=Path, metavar="CANDIDATES", help=_TABLE_HELP)
    _add_batch_options(parser)


def _add_propose_command(commands: _SubParsersAction) -> None:
    parser = _add_command(
        commands,
        "propose",
        summary="design the next experiments within the ranges of their factors",
        details="The rows are chosen as one batch by Bayesian optimization. SPACE has a line for "
        'each column, such as celsius = {min = 20, max = 80} or solvent = ["water", "ethanol"].',
        usage="MODEL SPACE --count 4 --goal max",
    )
    _add_model_argument(parser)
    parser.add_argument("space", type=Path, metavar="SPACE", help="a TOML file of the factors")
    _add_batch_options(parser)


def _add_batch_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--count",
        type=option_types.parse_count,
        default=4,
        metavar="N",
        help="the number of rows to choose (default: 4)",
    )
    parser.add_argument(
        "--goal",
        action="append",
        default=[],
        metavar="[COLUMN=]GOAL",
        help="max (the default), min, a number to match, or explore; repeat it for each objective",
    )
    parser.add_argument("--target", metavar="COLUMN", help="the target of a goal that names none")
    for flag, side in ("--at-least", "a lower"), ("--at-most", "an upper"):
        help_text = f"{side} bound on a target; may be repeated"
        parser.add_argument(
            flag, action="append", default=[], metavar="COLUMN=NUMBER", help=help_text
        )
    parser.add_argument(
        "--pending", type=Path, metavar="FILE", help="the runs whose results are not known yet"
    )
    parser.add_argument(
        "--out", "-o", type=Path, metavar="FILE", help="also write the chosen rows to this file"
    )
    _add_plot_option(parser, "the Pareto front of several objectives")
    _add_file_options(parser, has_target=False)


def _add_plot_option(parser: ArgumentParser, subject: str) -> None:
    help_text = f"draw {subject} in a .png, .svg or .pdf file"
    parser.add_argument("--plot", type=option_types.parse_image, metavar="FILE", help=help_text)


def _add_scales_command(commands: _SubParsersAction) -> None:
    parser = _add_command(
        commands,
        "scales",
        summary="list the length scales at which the target varies",
        details="Each is a local minimum of the kernel learning objective J, in the columns' own "
        "units.",
        usage="TABLE --target COLUMN",
    )
    _add_seed_option(parser)
    parser.add_argument("--group", metavar="COLUMN", help="hold out whole groups, such as batches")
    _add_plot_option(parser, "J against the length scale")
    _add_training_table_options(parser)


def _add_demo_command(commands: _SubParsersAction) -> None:
    parser = _add_command(
        commands,
        "demo",
        summary="run vacua fit on a real data set that scikit-learn ships",
        details="It needs no network, and writes nothing unless given --out.",
        usage="[NAME]",
    )
    parser.add_argument(
        "name", nargs="?", choices=DEMO_NAMES, default=DEMO_NAMES[0], help="the data set"
    )
    parser.add_argument(
        "--out", "-o", type=Path, metavar="DIRECTORY", help="keep the table, model and report here"
    )


def _add_model_argument(parser: ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="a file from vacua fit")


def _add_table_argument(parser: ArgumentParser) -> None:
    parser.add_argument("table", type=Path, metavar="TABLE", help=_TABLE_HELP)


def _add_output_option(parser: ArgumentParser, default: str, description: str) -> None:
    help_text = f"{description} (default: {default})"
    parser.add_argument("--out", "-o", type=Path, default=default, metavar="FILE", help=help_text)


def _add_seed_option(group: _ActionsContainer) -> None:
    group.add_argument(
        "--seed", type=option_types.parse_seed, default=0, help="the random seed (default: 0)"
    )


def _add_column_list_option(
    group: _ActionsContainer, flag: str, help_text: str, required: bool = False
) -> None:
    group.add_argument(
        flag, action="append", default=[], metavar="COLUMN", help=help_text, required=required
    )


def _add_factor_option(parser: ArgumentParser, role: str) -> None:
    help_text = f"each row's {role} (default: the column that was fitted, if any)"
    parser.add_argument(f"--{role}", metavar="COLUMN", help=help_text)


def _add_training_table_options(parser: ArgumentParser) -> None:
    _add_table_argument(parser)
    _add_column_list_option(
        parser, "--target", "the column to predict; repeat it for several", required=True
    )
    group = parser.add_argument_group(
        "overriding what is inferred (repeat an option for each column)"
    )
    group.add_argument(
        "--task", choices=("regression", "classification"), help="predict numbers, or classes"
    )
    _add_column_list_option(group, "--number", "read as numbers; other cells are missing values")
    _add_column_list_option(group, "--date", "read as dates; other cells are missing values")
    _add_column_list_option(group, "--text", "read as categories")
    _add_column_list_option(group, "--drop", "exclude from the inputs")
    letter_case = group.add_mutually_exclusive_group()
    letter_case.add_argument(
        "--match-case", action="store_true", help="treat 'a' and 'A' as two categories"
    )
    letter_case.add_argument(
        "--ignore-case", dest="match_case", action="store_false", help="treat 'a' and 'A' as one"
    )
    parser.set_defaults(
        group=None, time=None, weight=None, exposure=None, loss="auto", match_case=None
    )
    _add_file_options(parser, has_target=True)


def _add_test_set_options(parser: ArgumentParser) -> None:
    _add_column_list_option(
        parser, "--target", "the true values (default: the column that was fitted)"
    )
    _add_factor_option(parser, "weight")
    _add_factor_option(parser, "exposure")
    _add_file_options(parser, has_target=True)
    _add_decision_options(parser, _OVERRIDE_SCOPE)


def _add_file_options(parser: ArgumentParser, has_target: bool) -> None:
    group = parser.add_argument_group("reading the file")
    group.add_argument(
        "--sheet", metavar="NAME", help="the sheet of a workbook (default: the one that matches)"
    )
    group.add_argument(
        "--encoding", default="utf-8", metavar="NAME", help="such as cp1252 (default: utf-8)"
    )
    group.add_argument(
        "--decimal", choices=("point", "comma"), help="the decimal mark, where 1,234 is ambiguous"
    )
    for first_field in ("day", "month"):
        group.add_argument(
            f"--{first_field}-first",
            dest="date_order",
            action="store_const",
            const=first_field,
            help=f"01/02/2024 starts with the {first_field}",
        )
    group.add_argument(
        "--first-year",
        type=option_types.parse_year,
        metavar="YEAR",
        help="two-digit years lie in the hundred years from this one on",
    )
    group.add_argument(
        "--clock", choices=("h:mm", "m:ss"), help="what 58:30 is, beside times such as 1:02:10"
    )
    group.add_argument(
        "--quotes",
        choices=("literal", "paired"),
        help='whether " is part of the text, or encloses cells that may span lines',
    )
    group.add_argument(
        "--missing",
        action="append",
        default=[],
        metavar="TEXT",
        help="another spelling of a missing value, such as 999; may be repeated",
    )
    parser.set_defaults(skip_missing_target=False)
    if has_target:
        group.add_argument(
            "--skip-missing-target", action="store_true", help="skip rows whose target is missing"
        )


def _add_decision_options(parser: ArgumentParser, scope: str) -> None:
    group = parser.add_argument_group(f"decision threshold for classification ({scope})")
    group.add_argument("--positive", metavar="CLASS", help="the positive class, such as buyers")
    for error_type in ("positive", "negative"):
        group.add_argument(
            f"--false-{error_type}-cost",
            type=option_types.parse_cost,
            metavar="COST",
            help=f"the cost of a false {error_type}; the two costs set the threshold (default: 1)",
        )
    group.add_argument(
        "--threshold",
        type=option_types.parse_probability,
        metavar="P",
        help="predict the positive class where its probability is at least P",
    )
