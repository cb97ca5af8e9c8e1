"""The periods of a target along a column, from its periodogram."""

import math
from collections.abc import Sequence

import numpy as np
import scipy  # loads each submodule on first use

MIN_DISTINCT_VALUES = 24  # of a column that is searched for periods
_MAX_PERIODS = 2
# Frequencies are in cycles over the column's range.
_MIN_FREQUENCY = 3.5
_MAX_FREQUENCY = 2**15
_OVERSAMPLING = 8
# By so many nats a peak must be less likely than the highest peak of noise. Times are evenly
# spaced. Unevenly spaced columns need more evidence, since a table has many more of them.
_EVEN_SPACING_NATS = 4.5
_UNEVEN_SPACING_NATS = 9.0
_MIN_VARIANCE_FRACTION = 0.02  # of the target, which a period must explain
# A periodogram on coarse grids is certain to show this fraction of a peak's power. It is computed
# first, to rule out most columns, unless the fine grid is so small that this would save nothing.
_COARSE_POWER_FRACTION = 0.3
_SMALL_GRID_STEPS = 1000
_PHASE_BLOCK_COUNT = 4  # blocks of rows along the column, each of which must show the cycle
_MIN_BLOCK_AMPLITUDE = 0.4  # relative to the mean over the blocks


def find_periods(x: np.ndarray, y: np.ndarray, known_periods: Sequence[float] = ()) -> list[float]:
    """Find up to two periods with which y repeats along x.

    Args:
        x: The values (rows,) of a column, without NaN. The outer 0.5% at each end are ignored.
        y: The target (rows,).
        known_periods: Periods that are removed from y before the search.

    Returns:
        The periods in the unit of x, the strongest first.
    """
    sorted_x = np.sort(x)
    first = round(0.005 * (len(x) - 1))
    last = round(0.995 * (len(x) - 1))
    low = sorted_x[first]
    high = sorted_x[last]
    distinct_x = np.unique(sorted_x[first : last + 1] - low)
    if len(distinct_x) < MIN_DISTINCT_VALUES:
        return []
    is_inside = (low <= x) & (x <= high)
    x = x[is_inside] - low
    y = _remove_quartic_trend(2 * x / distinct_x[-1] - 1, y[is_inside])
    y_low, y_high = np.quantile(y, [0.01, 0.99])
    y = y.clip(y_low, y_high)
    y -= y.sum() / len(y)
    standard_deviation = np.sqrt(y @ y / len(y))
    if standard_deviation == 0:
        return []
    y /= standard_deviation
    original_y = y
    for period in known_periods:
        y = _remove_period(x, y, period)
    periods: list[float] = []
    while len(periods) < _MAX_PERIODS:
        period = _find_strongest_period(x, y, distinct_x)
        # Removing a period spreads a single shock over all its cycles, so both must show it.
        if not period or not all(_has_constant_phase(x, z, period) for z in (y, original_y)):
            break
        y = _remove_period(x, y, period)
        periods.append(period)
    return periods


def _are_near_integers(x: np.ndarray, tolerance: float) -> bool:
    """Return whether every x is an integer, up to the relative `tolerance`."""
    integers = x.round()
    return bool((np.abs(x - integers) <= tolerance * integers + 1e-8).all())


def _remove_quartic_trend(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the residuals of a polynomial of degree 4 in x, which lies in [−1, 1]."""
    powers = np.ones((5, len(x)))
    for k in range(1, len(powers)):
        np.multiply(powers[k - 1], x, out=powers[k])
    coefficients = np.linalg.lstsq(powers @ powers.T, powers @ y)[0]
    return y - coefficients @ powers


def _has_constant_phase(x: np.ndarray, y: np.ndarray, period: float) -> bool:
    """Return whether the cycle keeps its phase all along x, which a point mass in x does not."""
    amplitudes = []
    for rows in np.array_split(np.argsort(x, kind="stable"), _PHASE_BLOCK_COUNT):
        wave = np.exp(2j * np.pi * x[rows] / period)
        amplitudes.append((y[rows] - y[rows].mean()) @ wave)
    fractions = (np.array(amplitudes) / sum(amplitudes)).real
    return bool(fractions.min() > _MIN_BLOCK_AMPLITUDE / _PHASE_BLOCK_COUNT)


def _remove_period(x: np.ndarray, y: np.ndarray, period: float) -> np.ndarray:
    """Return the residuals of y after a ridge regression on the harmonics of `period`."""
    fundamental = np.exp(2j * np.pi * x / period)
    harmonic_count = min(len(x) // 16, 12) + 1
    harmonics = np.broadcast_to(fundamental[:, None], (len(x), harmonic_count)).cumprod(axis=1)
    design = harmonics.view(float)  # the cosine and the sine of each harmonic
    normal_matrix = design.T @ design + 0.01 * np.eye(design.shape[1])
    return y - design @ np.linalg.solve(normal_matrix, y @ design)


def _compute_periodogram(
    x: np.ndarray, y: np.ndarray, x_range: float, step: float, oversampling: int
) -> tuple[np.ndarray, float]:
    """Return the power of y with x rounded to multiples of `step`, and the frequency resolution."""
    size = scipy.fft.next_fast_len(int(oversampling * x_range / step), real=True)
    sums = np.bincount(np.rint(x / step).astype(int), y).astype(np.float32)
    power = np.abs(scipy.fft.rfft(sums, size)).astype(float) ** 2
    return power, x_range / step / size


def _find_strongest_period(x: np.ndarray, y: np.ndarray, distinct_x: np.ndarray) -> float | None:
    """Return the period of the highest peak, or None if it is not significant.

    x starts at 0, and y had unit variance before any period was removed.
    """
    x_range = float(distinct_x[-1])
    step = float(np.diff(distinct_x).min())
    is_evenly_spaced = x_range / step < 2 * _MAX_FREQUENCY and _are_near_integers(
        distinct_x / step, tolerance=1e-5
    )
    nyquist_frequency = x_range / step / 2 if is_evenly_spaced else len(distinct_x) / 2
    max_frequency = min(nyquist_frequency, 2 * len(distinct_x), _MAX_FREQUENCY)
    if not is_evenly_spaced:
        step = x_range / max_frequency / 8  # a grid that is much finer than the shortest period
    min_power = _MIN_VARIANCE_FRACTION * len(y) ** 2 / 2

    if x_range / step > _SMALL_GRID_STEPS:
        coarse_step = max(step, x_range / max_frequency / 4)
        power, resolution = _compute_periodogram(x, y, x_range, coarse_step, oversampling=2)
        band = power[int(_MIN_FREQUENCY / resolution) : int(max_frequency / resolution) + 2]
        if band.max() < _COARSE_POWER_FRACTION * min_power:
            return None

    power, resolution = _compute_periodogram(x, y, x_range, step, _OVERSAMPLING)
    first = math.ceil(_MIN_FREQUENCY / resolution)
    last = int(max_frequency / resolution + 1e-6)
    peak = first + int(power[first : last + 1].argmax())
    margin_nats = _EVEN_SPACING_NATS if is_evenly_spaced else _UNEVEN_SPACING_NATS
    min_nats = np.log(max_frequency) + margin_nats
    if power[peak] < min_power or not _is_significant_peak(power, peak, resolution, min_nats):
        return None

    frequency = _interpolate_peak_frequency(power, peak, resolution)
    grid_period = step * round(x_range / frequency / step)
    if is_evenly_spaced and abs(x_range / grid_period - frequency) < 0.15:
        return float(grid_period)
    return float(x_range / frequency)


def _is_significant_peak(power: np.ndarray, peak: int, resolution: float, min_nats: float) -> bool:
    """Return whether power[peak] is a local maximum, and `min_nats` above the local noise level.

    Slow changes raise all low frequencies, so the noise level comes from nearby frequencies.
    """
    local_power = power[: math.ceil(1.5 * peak + 6 / resolution)]
    frequencies = np.arange(len(local_power)) * resolution
    distances = np.abs(frequencies - frequencies[peak])
    start = peak // 2 + 1
    background = local_power[start:][distances[start:] > 1]
    noise_level = np.median(background) / np.log(2)  # the mean of an exponential distribution
    independent_count = len(background) / _OVERSAMPLING
    ratio = 2 * power[peak] / (noise_level + 1e-300) / independent_count
    nats = independent_count / 2 * np.log1p(ratio)
    if nats < min_nats:
        return False
    return bool(power[peak] >= local_power[(distances < 2) & (frequencies > 2)].max())


def _interpolate_peak_frequency(power: np.ndarray, peak: int, resolution: float) -> float:
    """Return the frequency at the vertex of a parabola through the log power around `peak`."""
    frequency = peak * resolution
    if peak + 1 < len(power):
        left, center, right = np.log(power[peak - 1 : peak + 2] + 1e-300)
        frequency += resolution * (left - right) / (left + right - 2 * center) / 2
    return frequency
