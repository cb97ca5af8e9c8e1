"""Imputation, periods, factors and text features, each against a formula or a known truth."""

import numpy as np
import pandas as pd
import pytest
from dense import compute_rms
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import Ridge

from vacua.learning.config import DEFAULT_FEATURES
from vacua.preprocessing import text
from vacua.preprocessing.encoder_fitting import fit_encoder
from vacua.preprocessing.factorization import find_factorization
from vacua.preprocessing.imputation import Imputer
from vacua.preprocessing.schema import Schema
from vacua.preprocessing.time import find_periods

WORDS = ["red", "green", "old", "new", "tea", "wine", "cake", "fresh", "dry"]


def make_texts(count):
    rng = np.random.default_rng(0)
    return [" ".join(rng.choice(WORDS, 4)) for _ in range(count)]


def fit_default_encoder(frame, y, held_out_fold_count=1):
    schema = Schema.from_table(frame)
    return fit_encoder(
        schema,
        raw=schema.parse_table(frame),
        y=y[:, None] - 0.5,
        counts=np.ones(len(frame)),
        folds=np.arange(len(frame)) % 5,
        held_out_fold_count=held_out_fold_count,
        feature_kinds=DEFAULT_FEATURES,
    )


def test_imputation_matches_the_conditional_normal_distribution():
    rng = np.random.default_rng(0)
    covariance = 0.8 + 0.2 * np.eye(4)
    X = rng.multivariate_normal(np.zeros(4), covariance, 2000)
    imputer = Imputer.from_rows(np.where(rng.random(X.shape) < 0.3, np.nan, X), np.arange(4))
    coefficients = np.linalg.solve(covariance[1:, 1:], covariance[0, 1:])
    incomplete = np.column_stack([np.full(200, np.nan), X[:200, 1:]])

    filled = imputer.fill_missing(incomplete)
    assert compute_rms(filled[:, 0] - X[:200, 1:] @ coefficients) < 0.07
    np.testing.assert_array_equal(filled[:, 1:], incomplete[:, 1:])
    actual_std = imputer.sample_missing(incomplete, X[:300])[:, :, 0].std(axis=0).mean()
    expected_std = np.sqrt(1 - covariance[0, 1:] @ coefficients)
    assert actual_std == pytest.approx(expected_std, rel=0.15)


@pytest.mark.parametrize("is_evenly_spaced", [True, False])
def test_two_periods_are_detected_despite_a_trend(is_evenly_spaced):
    rng = np.random.default_rng(0)
    x = rng.permutation(np.arange(900.0)) if is_evenly_spaced else rng.uniform(0, 900, 900)
    y = x / 100 + np.sign(np.sin(2 * np.pi * x / 24)) + np.sin(x / 9) / 2 + rng.normal(size=900) / 2
    assert find_periods(x, y) == pytest.approx([24, 18 * np.pi], rel=0.01)
    assert find_periods(x, y, known_periods=[24]) == pytest.approx([18 * np.pi], rel=0.01)


def test_noise_random_walks_and_point_masses_rarely_give_a_period():
    rng = np.random.default_rng(0)
    periods = []
    for _ in range(30):
        noise = rng.normal(size=300)
        tied_x = np.round(rng.exponential(size=300) ** 3, 2)
        periods += find_periods(np.arange(300.0), noise.cumsum() + noise / 10)
        periods += find_periods(rng.random(300), noise + noise / 10)
        periods += find_periods(tied_x, tied_x**0.1 + noise / 10)
    assert len(periods) <= 1


@pytest.mark.parametrize("is_evenly_spaced", [True, False])
def test_weak_short_period_passes_the_coarse_periodogram(is_evenly_spaced):
    rng = np.random.default_rng(0)
    x = np.arange(6000.0) if is_evenly_spaced else rng.uniform(0, 6000, 6000)
    for period in (2.13, 2.71, 9.9):
        y = 0.27 * np.sin(2 * np.pi * x / period) + rng.normal(size=6000)
        assert find_periods(x, y) == pytest.approx([period], rel=1e-3)


@pytest.mark.parametrize("rank", [0, 2])
def test_factorization_is_selected_only_where_effects_multiply(rank):
    rng = np.random.default_rng(0)
    codes = rng.integers(60, size=(3000, 3))
    left_table, right_table = rng.normal(size=(2, 60, 1 + rank))
    left = left_table[codes[:, 0]]
    right = right_table[codes[:, 2]]
    expected = left[:, 0] + right[:, 0] + np.vecdot(left[:, 1:], right[:, 1:])
    y = expected + rng.normal(size=3000) / 3
    factorization = find_factorization(codes, [60] * 3, y, np.ones(3000))
    if rank:
        assert sorted(factorization.columns) == [0, 2]
        assert compute_rms(factorization.predict(codes) - expected) < 0.2
    else:
        assert factorization is None


def test_tfidf_and_ridge_match_scikit_learn():
    texts = sorted(set(make_texts(80)))
    y = np.random.default_rng(0).normal(size=len(texts))
    _, tfidf = text.Vocabulary.from_texts(0, texts)
    vectorizer = TfidfVectorizer(ngram_range=(1, 2), smooth_idf=False, sublinear_tf=True)
    np.testing.assert_allclose(tfidf.toarray(), vectorizer.fit_transform(texts).toarray())
    ridge = Ridge(0.5, fit_intercept=False).fit(tfidf.toarray(), y)
    axes = text.fit_ridge_axes(tfidf, y[:, None], np.ones((len(y), 1)))
    np.testing.assert_allclose(axes[:, 0], ridge.coef_, atol=1e-4)


def test_free_text_is_distinguished_from_labels():
    assert text.is_free_text(sorted(set(make_texts(50))))
    assert text.is_free_text(
        [f"{noun}{color}好" for noun in "茶酒水米面" for color in "红绿白黑黄"]
    )
    assert not text.is_free_text([f"shop {k}" for k in range(500)])


@pytest.mark.parametrize(
    ("texts", "unit", "expected"),
    [
        (["-$300", "($300)", "$1,200 (net)", "none"], "$", [-300, -300, 1200, np.nan]),
        (["1,20 kg", "2,5 KG", "300 g"], "kg", [1.2, 2.5, np.nan]),
        (["190Nm@ 2,000rpm", "12.7@ 2,700"], "nm", [190, np.nan]),
        (["<5", "18-25", "65+"], "", [5, 18, 65]),
    ],
)
def test_amount_is_the_leading_number_in_one_unit(texts, unit, expected):
    amount = text.Amount.from_texts(0, unit, texts)
    actual = amount.parse_values(np.array([*texts, None], object))
    np.testing.assert_array_equal(actual, [*expected, np.nan])


def test_each_frequent_unit_has_an_amount():
    assert text.find_amount_units(["1 kg", "2 kg", "300 g", "500 g"]) == ["g", "kg"]
    assert not text.find_amount_units(["01", "02", "30"])
    assert not text.find_amount_units(["1 High St", "2 Low St", "3 New St"])


@pytest.mark.parametrize(
    ("sentence", "words"),
    [("อร่อยมาก ok", ["อร่", "ร่อ", "่อย", "อยม", "ยมา", "มาก", "ok"]), ("बहुत अच्छा", ["बहुत", "अच्छा"])],
)
def test_words_are_found_without_spaces_and_keep_their_vowel_signs(sentence, words):
    assert [term for term in text.extract_terms(sentence) if " " not in term] == words


def test_format_2_keeps_its_words_and_amounts():
    assert text.extract_terms("ดมาก", tokenizer_version=1) == ["ดมาก"]
    cells = np.array(["74.5 bhp", "$1,200", "-3 C", "<5", "1,5 l", "none"], object)
    np.testing.assert_array_equal(
        text.Amount(0).parse_values(cells), [74.5, 1200, -3, 5, 1, np.nan]
    )


def test_no_supervised_feature_depends_on_the_held_out_fold():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"note": make_texts(200), "kind": rng.choice(list("abcd"), 200)})
    y = rng.random(200)
    changed_y = y + np.where(np.arange(200) % 5 == 2, 3.0 * rng.random(200), 0)
    # Index 1 of fold_features holds out fold 2, and index 2 holds out fold 3.
    before = fit_default_encoder(frame, y, held_out_fold_count=4).fold_features
    after = fit_default_encoder(frame, changed_y, held_out_fold_count=4).fold_features
    np.testing.assert_array_equal(before[1], after[1])
    assert (before[2] != after[2]).any(axis=0).all()


def test_training_text_keeps_its_training_coordinates():
    frame = pd.DataFrame({"note": make_texts(100)})
    encoded = fit_default_encoder(frame, np.random.default_rng(0).random(100))
    np.testing.assert_array_equal(encoded.encoder.parse_table(frame), encoded.raw)
    new_rows = encoded.encoder.parse_table(pd.DataFrame({"note": ["dry red unheard", None]}))
    assert new_rows[:, 1:].any(axis=1).tolist() == [True, False]


def test_holidays_share_a_code_across_years():
    frame = pd.DataFrame({"day": pd.date_range("2020", "2024")})
    encoder = fit_default_encoder(frame, np.random.default_rng(0).random(len(frame))).encoder
    days = ["2020-12-25", "2023-12-25", "2021-11-25", "2023-11-23", "2023-11-16"]
    codes = pd.DataFrame(encoder.transform(pd.DataFrame({"day": days})), columns=encoder.rules)
    assert pd.factorize(codes["day of year"])[0].tolist() == [0, 0, 1, 2, 3]
    assert pd.factorize(codes["week of month"])[0].tolist() == [0, 1, 2, 2, 3]


def test_single_row_has_the_same_features_as_in_a_batch():
    rng = np.random.default_rng(0)
    n = 200
    numbers = rng.normal(size=(3, n)) + rng.normal(size=n)
    integers = rng.integers(4, size=n)
    days = pd.date_range("2020", periods=n, freq="31h", tz="Asia/Tokyo")
    frame = pd.DataFrame(dict(zip("abc", numbers, strict=True))).assign(
        integer=pd.array(integers, "Int64"),
        kind=pd.Categorical(integers),
        weight=[f"{k} kg" for k in integers],
        note=make_texts(n),
        day=days,
        local=days.tz_localize(None),
    )
    frame = frame.mask(rng.random(frame.shape) < 0.1)
    encoder = fit_default_encoder(frame[50:], rng.random(n - 50)).encoder
    single_rows = np.vstack([encoder.transform(frame[i : i + 1]) for i in range(n)])
    for table in (frame, frame.to_numpy()):
        np.testing.assert_allclose(encoder.transform(table), single_rows, atol=1e-9)


def test_a_single_shock_gives_no_period_beside_a_known_one():
    rng = np.random.default_rng(0)
    week = np.arange(156.0)
    for start in range(56, 76, 2):
        is_shock = (week >= start) & (week < start + 16)
        y = 15 * np.sin(2 * np.pi * week / 52.18) - 100 * is_shock + rng.normal(0, 4, 156)
        assert find_periods(week, y, known_periods=[52.18]) == []
