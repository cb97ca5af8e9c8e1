"""Folds and holdouts keep units whole, and have the stated sizes and strata."""

import numpy as np
import pytest

from vacua.preprocessing.splits import (
    assign_folds,
    assign_random_folds,
    merge_extra_folds,
    select_holdout,
    split_last_fold,
)

UNIT_IDS = np.arange(100).repeat(3)


def assert_units_are_whole(labels):
    np.testing.assert_array_equal(labels, labels[::3].repeat(3))


def test_each_fold_gets_one_of_every_five_consecutive_targets():
    rng = np.random.default_rng(0)
    unit_targets = rng.normal(size=100)
    folds = assign_folds(UNIT_IDS, unit_targets[UNIT_IDS, None], 5, rng)
    assert_units_are_whole(folds)
    runs = folds[::3][np.argsort(unit_targets)].reshape(20, 5)
    assert (np.sort(runs, axis=1) == np.arange(5)).all()


def test_random_folds_have_equal_numbers_of_units():
    folds = assign_random_folds(UNIT_IDS, 4, np.random.default_rng(0))
    assert_units_are_whole(folds)
    assert np.bincount(folds).tolist() == [75] * 4


def test_extra_folds_are_merged_into_all_but_fold_0():
    assert merge_extra_folds(np.arange(9)).tolist() == [0, 1, 2, 3, 4, 2, 3, 4, 1]


def test_holdout_takes_its_fraction_of_each_class_but_never_all():
    class_ids = np.digitize(UNIT_IDS, [1, 20])
    is_held_out = select_holdout(UNIT_IDS, class_ids, 0.2, np.random.default_rng(0))
    assert_units_are_whole(is_held_out)
    assert np.bincount(class_ids, is_held_out).tolist() == [0, 3 * 4, 3 * 16]


def test_holdout_without_a_generator_takes_the_last_units():
    np.testing.assert_array_equal(select_holdout(UNIT_IDS, None, 0.2, None), UNIT_IDS >= 80)


@pytest.mark.parametrize(("round_up", "expected"), [(False, [10, 11]), (True, [9, 10, 11])])
def test_last_fold_is_a_fifth_of_the_rows(round_up, expected):
    rows = list(range(12))
    training, held_out = split_last_fold(len(rows), round_up=round_up)
    assert rows[held_out] == expected
    assert rows[training] + rows[held_out] == rows
