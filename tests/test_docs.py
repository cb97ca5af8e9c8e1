"""The manual's examples run, and its table of results names functions and tests that exist."""

import pkgutil
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE_PATTERN = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
# The number of numbered statements in each section of the paper.
STATEMENT_COUNTS = {1: 4, 2: 12, 3: 16, 4: 17, 5: 9, 6: 15, 7: 8}


def read_text(path):
    return path.read_text(encoding="utf-8")


def read_result_rows():
    """Return the cells of each statement's row in results.md."""
    lines = read_text(ROOT / "docs/results.md").splitlines()
    return [line.strip("| ").split(" | ") for line in lines if re.match(r"\| \w* ?\d", line)]


PAGES_WITH_EXAMPLES = [page for page in PAGES if EXAMPLE_PATTERN.search(read_text(page))]


@pytest.mark.parametrize("page", PAGES_WITH_EXAMPLES, ids=lambda page: page.name)
@pytest.mark.usefixtures("short_training")
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "Agg")
    text = read_text(page)
    namespace = {"__name__": "__main__"}
    for example in EXAMPLE_PATTERN.finditer(text):
        # Leading newlines make a traceback's line numbers match those of the page.
        padding = "\n" * text.count("\n", 0, example.start(1))
        exec(compile(padding + example[1], str(page), "exec"), namespace)


def test_results_table_lists_every_numbered_statement():
    matches = [re.fullmatch(r"\w+ (\d\.\d+)", row[0]) for row in read_result_rows()]
    actual = [match[1] for match in matches if match]
    expected = [
        f"{section}.{number}"
        for section, count in STATEMENT_COUNTS.items()
        for number in range(1, count + 1)
    ]
    assert actual == expected


def test_results_table_names_existing_functions():
    for statement, _, functions_cell, tests_cell in read_result_rows():
        function_names = re.findall(r"`([\w.]+)`", functions_cell)
        assert function_names or functions_cell.startswith("Nothing to compute"), statement
        assert not function_names or "`test_" in tests_cell, statement
        for name in function_names:
            pkgutil.resolve_name(f"vacua.{name}")


@pytest.mark.parametrize("page", ["results.md", "corrections.md"])
def test_cited_tests_exist(page):
    test_sources = "".join(map(read_text, (ROOT / "tests").rglob("test_*.py")))
    defined_names = set(re.findall(r"^def (test_\w+)", test_sources, re.MULTILINE))
    cited_names = set(re.findall(r"`(test_\w+)`", read_text(ROOT / "docs" / page)))
    assert cited_names
    assert not cited_names - defined_names
