"""Time whole commands with vacua's TF-IDF and fold assignment, and with scikit-learn's instead.

    python benchmarks/preprocessing_libraries.py [--repeats 3] [--fit-rows N …] [--predict-rows N …]

Each run is a new process, so the times include imports. The table gives the median wall and CPU
seconds, and the fraction of the library variant's time that vacua's own code saves. Needs Linux or
macOS.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from timing import Duration, compute_savings, get_child_cpu_seconds, measure_duration

from vacua.cli import main as run_cli
from vacua.preprocessing import splits, text
from vacua.preprocessing.splits import assign_folds

BASELINE = "vacua"
TARGET_BIN_COUNT = 10


def project_with_tfidf_vectorizer(vocabulary, texts):
    """Replace `Vocabulary._project_texts`, with the same result."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    vectorizer = TfidfVectorizer(
        analyzer=text.extract_terms, vocabulary=vocabulary.terms, sublinear_tf=True
    )
    vectorizer.idf_ = vocabulary.idf_weights
    return vectorizer.transform([*texts, ""]) @ vocabulary.axes


def run_splitter(splitter_type, unit_ids, labels, fold_count):
    splitter = splitter_type(min(fold_count, unit_ids.max() + 1), shuffle=True, random_state=0)
    list(splitter.split(unit_ids, labels, unit_ids))


# Other folds would lead to another fit, whose time differs by more than any splitter takes. So the
# next two functions run scikit-learn's splitter, and then return vacua's folds. Those take about
# 10 ms for 20,000 rows.


def assign_stratified_group_folds(unit_ids, y, fold_count, rng):
    """Add the cost of the nearest splitter to `assign_folds`. It needs the target in bins."""
    from sklearn.model_selection import StratifiedGroupKFold

    bins = pd.qcut(y[:, 0], TARGET_BIN_COUNT, labels=False, duplicates="drop")
    run_splitter(StratifiedGroupKFold, unit_ids, bins, fold_count)
    return assign_folds(unit_ids, y, fold_count, rng)


def assign_group_folds(unit_ids, y, fold_count, rng):
    """Add the cost of the fastest splitter that keeps units whole. It does not stratify."""
    from sklearn.model_selection import GroupKFold

    run_splitter(GroupKFold, unit_ids, None, fold_count)
    return assign_folds(unit_ids, y, fold_count, rng)


# By variant: the object, the attribute and the replacement. The commands import lazily, so they
# see the replacement.
PATCHES = {
    "TfidfVectorizer": (text.Vocabulary, "_project_texts", project_with_tfidf_vectorizer),
    "StratifiedGroupKFold": (splits, "assign_folds", assign_stratified_group_folds),
    "GroupKFold": (splits, "assign_folds", assign_group_folds),
}


def run_variant(variant, arguments):
    """Run one vacua command in this process, with the patch of `variant`."""
    if variant != BASELINE:
        target, attribute, replacement = PATCHES[variant]
        assert hasattr(target, attribute)
        setattr(target, attribute, replacement)
    return run_cli(arguments)


def time_command(variant, arguments):
    command = [sys.executable, __file__, "--variant", variant, *map(str, arguments)]
    run_command = partial(subprocess.run, command, check=True, stdout=subprocess.DEVNULL)
    _, duration = measure_duration(run_command, get_child_cpu_seconds)
    return duration


def compare_variants(label, variants, arguments, repeat_count):
    """Print a row for the baseline and for each of the `variants`, from interleaved runs."""
    time_command(BASELINE, arguments)  # fills the cache of compiled code
    timings = {variant: [] for variant in (BASELINE, *variants)}
    for _ in range(repeat_count):
        for variant, samples in timings.items():
            samples.append(time_command(variant, arguments))
    medians = {
        variant: Duration(
            wall_seconds=statistics.median(sample.wall_seconds for sample in samples),
            cpu_seconds=statistics.median(sample.cpu_seconds for sample in samples),
        )
        for variant, samples in timings.items()
    }
    for variant, median in medians.items():
        wall_saving, cpu_saving = compute_savings(medians[BASELINE], median)
        print(
            f"| {label} | {variant} | {median.wall_seconds:.2f} | {wall_saving:.0%} "
            f"| {median.cpu_seconds:.2f} | {cpu_saving:.0%} |",
            flush=True,
        )


def write_numeric_table(path, row_count):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(row_count, 8))).add_prefix("x")
    table["y"] = np.sin(table.x0 + table.x1) + table.x2 * table.x3 + rng.normal(0, 0.1, row_count)
    table.to_csv(path, index=False)


def write_text_table(path, row_count, seed):
    """Write texts of 12 words from a vocabulary of 300, with the sum of the words' effects."""
    word_effects = np.random.default_rng(0).normal(size=300)
    rng = np.random.default_rng(seed)
    word_indices = rng.integers(len(word_effects), size=(row_count, 12))
    notes = [" ".join(f"word{index}" for index in row) for row in word_indices]
    x = rng.normal(size=row_count)
    y = word_effects[word_indices].sum(axis=1) + x
    pd.DataFrame({"note": notes, "x": x, "y": y}).to_csv(path, index=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--fit-rows", type=int, nargs="*", default=[300, 20_000])
    parser.add_argument("--predict-rows", type=int, nargs="*", default=[1000])
    options = parser.parse_args()
    print("| Command | Variant | Wall s | Saving | CPU s | Saving |")
    print("| --- | --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as directory:
        table_path = Path(directory, "table.csv")
        model_path = Path(directory, "model.vacua")
        fit_arguments = ["fit", table_path, "--target", "y", "--out", model_path]
        predict_arguments = ["predict", model_path, table_path, "--out", Path(directory, "out.csv")]
        if options.predict_rows:
            write_text_table(table_path, row_count=500, seed=1)
            time_command(BASELINE, fit_arguments)
        for row_count in options.predict_rows:
            write_text_table(table_path, row_count, seed=2)
            label = f"predict, {row_count:,} texts"
            compare_variants(label, ["TfidfVectorizer"], predict_arguments, options.repeats)
        for row_count in options.fit_rows:
            write_numeric_table(table_path, row_count)
            variants = ["StratifiedGroupKFold", "GroupKFold"]
            compare_variants(f"fit, {row_count:,} rows", variants, fit_arguments, options.repeats)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--variant"]:
        sys.exit(run_variant(sys.argv[2], sys.argv[3:]))
    main()
