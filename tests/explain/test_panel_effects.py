"""Feature effects on a panel of many cities, whose sizes span orders of magnitude."""

import numpy as np
import pandas as pd

from vacua import KernelLearningRegressor
from vacua.report.feature_effects import EffectDescriber


def test_effects_match_the_model_along_dates_and_list_extreme_cities(short_training, monkeypatch):
    rng = np.random.default_rng(0)
    month, city = np.indices((18, 70)).reshape(2, -1)
    dates = pd.date_range("2020-01-01", periods=18, freq="MS")
    X = pd.DataFrame({"city": [f"city {k:02}" for k in city], "date": dates[month]})
    log_sizes = np.append(rng.normal(size=68).clip(-2, 2), [-3.5, 3.5])
    y = np.exp(log_sizes[city] + 0.3 * np.sin(month) + rng.normal(0, 0.03, len(X)))
    is_kept = (city < 68) | (month % 6 > 0)  # the two extreme cities are the rarest
    model = KernelLearningRegressor(loss="gamma", random_state=0).fit(X[is_kept], y[is_kept])

    cities = model.effect("city").set_index("value").effect
    assert (len(cities), cities.idxmin(), cities.idxmax()) == (50, "city 68", "city 69")
    sentence = EffectDescriber(model, (0,)).describe_column("city").sentence
    assert sentence.endswith("is 'city 69' than when it is 'city 68'.")

    changes = np.diff(model.predict(X).reshape(18, 70), axis=0)
    row_counts = is_kept.reshape(18, 70).astype(int)
    expected = np.average(changes, axis=1, weights=row_counts[1:] + row_counts[:-1]).cumsum()
    monkeypatch.setattr(
        "vacua.explain.ale._MAX_PERTURBED_ROWS", 600
    )  # a quarter of each step's rows
    effects = model.effect("date").effect.to_numpy()
    assert np.abs(effects[1:] - effects[0] - expected).max() < 0.08 * np.ptp(expected)
