"""Compare vacua's error and time with those of xRFM, LightGBM and CatBoost on real tables.

    pip install ".[benchmark]"
    python benchmarks/accuracy.py DIRECTORY [TABLE ...] [--peers xrfm lightgbm catboost] [--split 0]

DIRECTORY holds `index.csv` (name, task, target) and one NAME.csv.gz for each table. Times cover fit
and predict together. A ratio below 1 favors vacua, except for `sooner`, which is its speedup. If
DIRECTORY has a `peers.csv` (table, peer, error), it supplies the errors of the peers that are not
run, and only the peers that it lists for a table are run on that table.
"""

import argparse
import time
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import numpy as np
import pandas as pd
from peers import run_catboost, run_lightgbm, run_vacua, run_xrfm, warm_up_vacua
from suite import Table, compute_geometric_mean, read_tables
from timing import TimedResult, run_in_subprocess, time_call

PEERS = {"xrfm": run_xrfm, "lightgbm": run_lightgbm, "catboost": run_catboost}


def time_in_subprocess(run_peer, table: Table) -> TimedResult | None:
    """Time `run_peer(table)` in a new process. Return None if it is killed, as for its memory."""
    try:
        return run_in_subprocess(time_call, run_peer, table, clock=time.perf_counter)
    except BrokenProcessPool:
        return None


def compare_with_peers(
    table: Table, peer_names: list[str], recorded_errors: dict[str, float]
) -> dict[str, float]:
    """Return the errors, times and ratios of vacua and `peer_names` on `table`, by column name.

    `recorded_errors` supplies the errors of peers that are not run. The column `margin` is an error
    ratio of 1.03 plus two paired standard errors, against the best of the peers that are run.
    """
    prediction, seconds = time_call(run_vacua, table, clock=time.perf_counter)
    losses = table.compute_losses(prediction)
    error = np.sqrt(losses.mean())
    metrics = {
        "error": error,
        "second error": table.compute_tabarena_error(prediction),
        "seconds": seconds,
    }

    peer_errors = dict(recorded_errors)
    best_measured_error = np.inf
    for peer in peer_names:
        if recorded_errors and peer not in recorded_errors:
            continue
        peer_run = time_in_subprocess(PEERS[peer], table)
        if peer_run is None:
            print(f"{table.name}: {peer} was killed, most likely for lack of memory")
            continue
        peer_losses = table.compute_losses(peer_run.result)
        metrics[f"{peer} seconds"] = peer_run.seconds
        metrics[f"sooner than {peer}"] = peer_run.seconds / seconds
        peer_errors[peer] = np.sqrt(peer_losses.mean())
        if peer_errors[peer] < best_measured_error:
            best_measured_error = peer_errors[peer]
            # The relative standard error of a mean loss is twice that of its square root.
            standard_error = (losses - peer_losses).std() / np.sqrt(len(losses))
            metrics["margin"] = 1.03 + standard_error / peer_losses.mean()

    for peer, peer_error in peer_errors.items():
        metrics[f"error / {peer}"] = error / peer_error
    if peer_errors:
        metrics["error / best"] = error / min(peer_errors.values())
    return metrics


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("directory", type=Path)
    parser.add_argument("tables", nargs="*", help="by default, all but flights and khan")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--split", type=int, default=0, help="a seed to reshuffle the rows by")
    parser.add_argument("--out", type=Path, help="write the results to this CSV file too")
    options = parser.parse_args()

    records_path = options.directory / "peers.csv"
    if records_path.exists() and not options.split:
        records = pd.read_csv(records_path)
    else:
        records = pd.DataFrame(columns=["table", "peer", "error"])

    warm_up_vacua()
    metrics_by_table = {}
    for table in read_tables(options.directory, options.tables, options.split):
        table_records = records[records.table == table.name]
        recorded_errors = dict(zip(table_records.peer, table_records.error, strict=True))
        metrics = compare_with_peers(table, options.peers, recorded_errors)
        if "second_error" in records and table.is_classification:
            best_error = table_records.second_error.min()
            metrics["second error / best"] = metrics["second error"] / best_error
        metrics_by_table[table.name] = metrics
        summary = " ".join(f"{name} {value:.4g};" for name, value in metrics.items())
        print(table.name, summary, flush=True)

    results = pd.DataFrame(metrics_by_table).T
    results.loc["geometric mean"] = compute_geometric_mean(results)
    print(results.to_string(float_format="{:.3f}".format))
    if options.out:
        results.to_csv(options.out)


if __name__ == "__main__":
    main()
