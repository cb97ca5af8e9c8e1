"""Measure the error's dependence on the seed: the highest over the lowest, for each table.

python benchmarks/seeds.py DIRECTORY [TABLE ...] [--seeds 4] [--split 0]
"""

import argparse
from pathlib import Path

from peers import run_vacua
from suite import read_tables


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("tables", nargs="*")
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--split", type=int, default=0, help="a seed to reshuffle the rows by")
    options = parser.parse_args()
    for table in read_tables(options.directory, options.tables, options.split):
        errors = [table.compute_error(run_vacua(table, seed)) for seed in range(options.seeds)]
        formatted_errors = " ".join(f"{error:.4f}" for error in errors)
        print(f"{table.name:20} {max(errors) / min(errors):.3f}  {formatted_errors}", flush=True)


if __name__ == "__main__":
    main()
