"""Measure how accurately and how fast `find_vacua` recovers the three scales of Example 1.3.

python benchmarks/landscape.py {line,plane,atoms,cost,large} [--seeds N]
"""

import argparse
import time
from collections.abc import Iterable

import numpy as np
from timing import get_peak_bytes

from vacua import Problem, datasets, find_vacua
from vacua.landscape import Vacuum

# The population's vacua at λ = 0.1, coarsest first.
REFERENCE_SIGMAS = np.array([1.97, 1800, 1.5e6])
DIRECTIONS = np.array([[1, 0], [1, 2], [-1, 1]]) / np.sqrt([[1], [5], [2]])


def compute_leading_eigenpairs(vacua: Iterable[Vacuum]) -> tuple[np.ndarray, np.ndarray]:
    """Return the largest eigenvalue of each of `vacua` and its eigenvector, coarsest first."""
    coarsest_first = sorted(vacua, key=lambda vacuum: vacuum.sigma.trace())
    decompositions = [np.linalg.eigh(vacuum.sigma) for vacuum in coarsest_first]
    eigenvalues = [decomposition.eigenvalues[-1] for decomposition in decompositions]
    eigenvectors = [decomposition.eigenvectors[:, -1] for decomposition in decompositions]
    return np.array(eigenvalues), np.array(eigenvectors)


def compute_worst_factor(eigenvalues: np.ndarray) -> float:
    """Return the largest ratio of `eigenvalues` to or from the reference, or inf unless three."""
    if len(eigenvalues) != 3:
        return np.inf
    return float(np.exp(np.abs(np.log(eigenvalues / REFERENCE_SIGMAS)).max()))


def get_wall_and_cpu_time() -> np.ndarray:
    """Return the current wall time and CPU time, in seconds."""
    return np.array([time.perf_counter(), time.process_time()])


def time_search(n: int, seed: int) -> tuple[Problem, np.ndarray]:
    """Return the problem with n rows and nine noise columns, and its search's wall and CPU time."""
    X, y = datasets.multi_scale(n, noise_columns=9, random_state=seed)
    problem = Problem(X, y)
    start_times = get_wall_and_cpu_time()
    vacua = find_vacua(problem, seed)
    seconds = get_wall_and_cpu_time() - start_times
    eigenvalues, _ = compute_leading_eigenpairs(vacua)
    print(
        f"n = {n:,}, seed {seed}: {len(vacua)} vacua, worst factor "
        f"{compute_worst_factor(eigenvalues):.2f}, {seconds[0]:.1f} s ({seconds[1]:.1f} s of CPU)"
    )
    return problem, seconds


def measure_line_recovery(seed_count: int) -> None:
    """Print how often one column gives exactly the three scales, in three units of X."""
    for unit in (1, 1e-6, 1e6):
        factors = []
        for seed in range(seed_count):
            X, y = datasets.multi_scale(600, random_state=seed)
            vacua = find_vacua(Problem(X * unit, y), seed)
            interior_vacua = [vacuum for vacuum in vacua if vacuum.kind == "interior"]
            eigenvalues, _ = compute_leading_eigenpairs(interior_vacua)
            factors.append(compute_worst_factor(eigenvalues * unit**2))
        success_count = sum(factor < 2 for factor in factors)
        print(
            f"X × {unit:g}: {success_count} of {seed_count} seeds; worst factor {max(factors):.2f}"
        )


def measure_plane_recovery(seed_count: int) -> None:
    """Match each oriented cluster to the vacuum of its scale with the closest direction."""
    errors = []
    extra_vacua_count = 0
    for seed in range(seed_count):
        X, y = datasets.oriented_clusters(600, directions=DIRECTIONS, random_state=seed)
        eigenvalues, eigenvectors = compute_leading_eigenpairs(find_vacua(Problem(X, y), seed))
        factors = np.exp(np.abs(np.log(eigenvalues / REFERENCE_SIGMAS[:, None])))
        angles = np.degrees(np.arccos(np.minimum(np.abs(DIRECTIONS @ eigenvectors.T), 1)))
        matches = range(3), np.where(factors < 2, angles, np.inf).argmin(axis=1)
        errors.append((factors[matches].max(), angles[matches].max()))
        if len(eigenvalues) > 3:
            extra_vacua_count += 1
    success_count = sum(factor < 2 and angle < 10 for factor, angle in errors)
    worst_factor, worst_angle = np.max(errors, axis=0)
    print(
        f"{success_count} of {seed_count} seeds; "
        f"worst factor {worst_factor:.2f}, worst angle {worst_angle:.1f}°"
    )
    print(f"  seeds with more than three vacua: {extra_vacua_count}")


def print_two_atom_vacua(_seed_count: int) -> None:
    """Print the vacua of two points with opposite targets, and with equal ones."""
    for y in ([1, -1], [1, 1]):
        print(f"y = {y}: {find_vacua(Problem([0, 1], y))}")


def measure_cost_in_gradients(seed_count: int) -> None:
    """Print the time of a search on 2,000 rows as a multiple of the time of one gradient."""
    for seed in range(min(seed_count, 3)):
        problem, search_seconds = time_search(2000, seed)
        start_times = get_wall_and_cpu_time()
        for sigma in np.geomspace(0.1, 10, 10):
            problem.gradient(sigma)
        gradient_seconds = (get_wall_and_cpu_time() - start_times) / 10
        wall_ratio, cpu_ratio = search_seconds / gradient_seconds
        print(
            f"  as {wall_ratio:.0f} gradients by wall time and {cpu_ratio:.0f} by CPU time; "
            "the target is 500"
        )


def measure_large_search(_seed_count: int) -> None:
    """Print the time and peak memory of a search on 50,000 rows."""
    time_search(50_000, 0)
    print(f"  peak memory {get_peak_bytes() / 1e9:.2f} GB of 2")


PARTS = {
    "line": measure_line_recovery,
    "plane": measure_plane_recovery,
    "atoms": print_two_atom_vacua,
    "cost": measure_cost_in_gradients,
    "large": measure_large_search,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--seeds", type=int, default=10, help="cost uses at most 3")
    arguments = parser.parse_args()
    PARTS[arguments.part](arguments.seeds)
