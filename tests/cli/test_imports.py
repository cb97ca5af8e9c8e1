"""Commands must not import slow modules that they do not need."""

import importlib.util
import subprocess
import sys

import pytest
from commands import make_classification_table

SCRIPT = """
import sys
from vacua.cli import main
try:
    sys.exit(main(sys.argv[1:]))
finally:
    print(*sys.modules, file=sys.stderr)
"""
UNNEEDED_BY_FIT = ("matplotlib", "jinja2", "vacua.theory", "vacua.landscape.search")
# The estimators derive from scikit-learn's, which import scipy.linalg and scipy.sparse.
UNNEEDED_BY_PREDICT = (
    *UNNEEDED_BY_FIT,
    "rich",
    "scipy.optimize",
    "scipy.spatial",
    "scipy.special",
    "scipy.stats",
    "vacua.ensemble.fitting",
    "vacua.explain.shapley",
    "vacua.landscape",
    "vacua.report.baselines",
    "vacua.report.feature_effects",
    "vacua.storage.format1",
)


def find_imported_modules(module_names, *arguments):
    """Return those of `module_names` that `vacua` imports in a new process with these arguments."""
    assert all(map(importlib.util.find_spec, module_names))
    command = [sys.executable, "-c", SCRIPT, *map(str, arguments)]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
    assert "vacua.cli.arguments" in imported
    return set(module_names) & set(imported)


def test_help_imports_no_numerical_library():
    assert not find_imported_modules(["numpy", "pandas", "rich"], "fit", "--help")


@pytest.mark.parametrize("target", ["x", "bought"])
def test_fit_and_predict_import_no_unneeded_module(tmp_path, target):
    table = make_classification_table(60, 0)
    table_path = tmp_path / "t.csv"
    model_path = tmp_path / "m"
    table.to_csv(table_path, index=False)
    fit_arguments = "fit", table_path, "--target", target, "--out", model_path
    assert not find_imported_modules(UNNEEDED_BY_FIT, *fit_arguments)

    # A missing value and an unseen category must not need more modules either.
    table.assign(x=table["x"].shift(), bought="Maybe").to_csv(table_path, index=False)
    predict_arguments = "predict", model_path, table_path, "--out", tmp_path / "p.csv"
    assert not find_imported_modules(UNNEEDED_BY_PREDICT, *predict_arguments)
