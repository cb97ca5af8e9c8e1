"""Compare the error on 30 and 60 training rows with that of scikit-learn's Gaussian process.

python benchmarks/few_rows.py DIRECTORY [DIRECTORY ...] [--splits 0 1 2]
"""

import argparse
import warnings
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from calibration import predict_gaussian_process_interval, truncate_table
from peers import run_vacua
from suite import read_tables


def compute_error_ratio(table):
    """Return vacua's error on `table`, over that of the Gaussian process."""
    lower, upper = predict_gaussian_process_interval(table)
    process_error = table.compute_error((lower + upper) / 2)
    return table.compute_error(run_vacua(table)) / process_error


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", nargs="+", type=Path)
    parser.add_argument("--splits", nargs="+", type=int, default=[0])
    options = parser.parse_args()
    warnings.simplefilter("ignore")

    records = []
    for directory, split in product(options.directories, options.splits):
        for table in read_tables(directory, split=split):
            if table.is_classification:
                continue
            for row_count in (30, 60):
                ratio = compute_error_ratio(truncate_table(table, row_count, shuffle_target=False))
                records.append({"table": table.name, "rows": row_count, "log": np.log(ratio)})
    log_ratios = pd.DataFrame(records).pivot_table("log", index="table", columns="rows")
    log_ratios.loc["geometric mean"] = log_ratios.mean()
    print(np.exp(log_ratios).to_string(float_format="{:.3f}".format))


if __name__ == "__main__":
    main()
