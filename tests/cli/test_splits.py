"""The train/test splits of `vacua fit`."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from vacua.cli.splits import choose_split


def make_table(n, labels=None, groups=None, times=None, values=None):
    """Return a stub of a training table. Without `labels`, the last of `values` is the target."""
    if values is None:
        values = np.random.default_rng(0).normal(size=(n, 4))
    frame = pd.DataFrame(values)
    return SimpleNamespace(
        X=frame[[0, 1, 2]],
        y=frame[[3]] if labels is None else pd.DataFrame({"y": labels}),
        task="regression" if labels is None else "classification",
        groups=groups,
        times=times,
    )


ROW_INDICES = np.arange(3000)


@pytest.mark.parametrize(
    ("table", "options", "expected_fold_count", "expected_row_count"),
    [
        (make_table(30), {}, 5, 30),
        (make_table(1000), {}, 3, 600),
        (make_table(3000), {}, 1, 600),
        (make_table(3000, labels=ROW_INDICES < 300), {}, 2, 1200),
        (
            make_table(3000, labels=ROW_INDICES % 30),
            {"is_positive": ROW_INDICES % 30 == 0},
            5,
            3000,
        ),
        (make_table(3000, groups=ROW_INDICES // 100), {}, 5, 3000),
        (make_table(3000), {"use_all_folds": True}, 5, 3000),
        (make_table(3000), {"fold_count": 3}, 3, 3000),
        (make_table(30), {"holdout_fraction": 0.2}, 1, 6),
        (make_table(100, times=np.arange(100)), {}, 5, 50),
        (make_table(3000, times=ROW_INDICES), {}, 1, 600),
    ],
)
def test_folds_are_added_until_test_set_is_large_enough(
    table, options, expected_fold_count, expected_row_count
):
    folds = choose_split(table, 0, **options).folds
    test_counts = np.sum([fold.test_mask for fold in folds], axis=0)
    assert len(folds) == expected_fold_count
    assert test_counts.sum() == expected_row_count
    assert test_counts.max() == 1


@pytest.mark.parametrize("options", [{}, {"holdout_fraction": 0.2}, {"fold_count": 3}])
def test_groups_duplicates_and_later_rows_do_not_leak(options):
    ids = np.random.default_rng(0).integers(20, size=200)
    for train_mask, test_mask in choose_split(make_table(200, groups=ids), 0, **options).folds:
        assert not set(ids[train_mask]) & set(ids[test_mask])
    for train_mask, test_mask in choose_split(make_table(200, times=ids), 0, **options).folds:
        assert (train_mask == (ids < ids[test_mask].min())).all()

    rows = np.random.default_rng(0).normal(size=(150, 4))
    with_near_duplicates = np.vstack([rows, rows.round(2)])
    original_indices = np.arange(300) % 150
    for times in (None, np.arange(300)):
        table = make_table(300, values=with_near_duplicates, times=times)
        for train_mask, test_mask in choose_split(table, 0, **options).folds:
            assert train_mask.sum() > 50
            assert not set(original_indices[train_mask]) & set(original_indices[test_mask])


def test_splits_are_stratified_by_class():
    labels = np.array(["rare"] + ["few"] * 9 + ["many"] * 190)
    table = make_table(200, labels)
    (holdout,) = choose_split(table, 0, holdout_fraction=0.2).folds
    assert pd.Series(labels[holdout.test_mask]).value_counts().to_dict() == {"many": 38, "few": 2}
    counts = [(labels[fold.test_mask] == "few").sum() for fold in choose_split(table, 0).folds]
    assert sorted(counts) == [1, 2, 2, 2, 2]


def test_groups_and_time_blocks_form_clusters():
    rows = np.arange(200)
    group_split = choose_split(make_table(200, groups=rows % 8), 0)
    assert len(set(group_split.compute_cluster_ids(rows))) == 8
    time_split = choose_split(make_table(200, times=rows), 0)
    assert (time_split.compute_cluster_ids(rows[100:]) == rows[:100] // 5).all()
