"""New categories in a fitted ensemble, whose predictions for the old ones stay the same."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from vacua.ensemble.dataset import Dataset
from vacua.ensemble.ensemble import Ensemble
from vacua.ensemble.random_intercepts import check_training_groups
from vacua.kernels import Component
from vacua.preprocessing.columns import UNSEEN_CODE, Column
from vacua.preprocessing.encoder import Encoder
from vacua.preprocessing.encoder_fitting import MAX_INDICATORS
from vacua.preprocessing.errors import refuse_surrogates
from vacua.preprocessing.splits import FOLD_COUNT
from vacua.preprocessing.target_encoding import TargetEncoder, compute_principal_targets
from vacua.preprocessing.text import Vocabulary

_MAX_INDICATORS_PER_COLUMN = 2 * MAX_INDICATORS
_SPECIAL_CODE_COUNT = 2  # a table's last entries, for an unseen category and a missing value


def add_new_labels(column: Column, values: pd.Series) -> Column:
    """Return `column` with the new categories among `values` last, so that old codes stay."""
    is_unseen = column.parse_values(values) == UNSEEN_CODE
    with refuse_surrogates(f"Column {column.name!r}"):
        unseen = Column.from_values("", values[is_unseen].astype(object).astype("category"))
    return replace(column, categories=column.categories + unseen.categories)


def add_new_categories(encoder: Encoder, table: pd.DataFrame | np.ndarray) -> Encoder:
    """Return `encoder` with a code for each new category of `table`.

    In the lookup tables, a new category gets the entry of an unseen one.
    """
    frame = pd.DataFrame(encoder.align_columns(table, "the model"))
    columns = list(encoder.columns)
    for j in np.flatnonzero(encoder.text_mask):
        columns[j] = add_new_labels(columns[j], frame.iloc[:, j])
    tables = list(encoder.lookup_tables)
    for feature in np.flatnonzero(np.isin(encoder.rules, ["table", "vector"])):
        index = int(encoder.rule_arguments[feature])
        category_count = len(columns[encoder.source_columns[feature]].categories)
        added_count = category_count + _SPECIAL_CODE_COUNT - len(tables[index])
        new_entries = np.full(added_count, tables[index][UNSEEN_CODE])
        tables[index] = np.insert(tables[index], UNSEEN_CODE, new_entries)
    vocabularies = [
        _add_new_texts(vocabulary, columns[vocabulary.column].categories)
        for vocabulary in encoder.vocabularies
    ]
    return replace(encoder, columns=columns, lookup_tables=tables, vocabularies=vocabularies)


def encode_new_groups(
    ensemble: Ensemble, groups: Any, is_weighted: np.ndarray
) -> tuple[Column | None, np.ndarray | None]:
    """Return the labels of old and new `groups`, if the ensemble keeps them, and each row's index.

    Only the rows where `is_weighted` add labels. Both results are None if there are no groups.
    """
    old_groups = ensemble.dataset.groups
    if old_groups is None:
        if groups is not None:
            raise ValueError("This model knows no groups. Fit it with groups, or pass none here.")
        return None, None
    if groups is None:
        raise ValueError("This model was fitted with groups, so the new rows need groups too.")
    values = check_training_groups(groups, len(is_weighted))
    if not ensemble.random_intercepts:  # format 1 has no labels, so all these groups are new
        return None, old_groups.max() + 1 + pd.factorize(values)[0]
    labels = add_new_labels(ensemble.random_intercepts.labels, values[is_weighted])
    return labels, labels.parse_values(values).astype(int)


def add_indicators(ensemble: Ensemble, encoder: Encoder, raw: np.ndarray) -> Ensemble:
    """Return the ensemble with an `encoder` that knows the categories of the `raw` rows.

    A column that has indicators instead of a code gets one for each frequent new category.
    """
    old_encoder = ensemble.encoder
    ensemble = replace(ensemble, encoder=encoder)
    indicator_sources = old_encoder.source_columns[np.array(old_encoder.rules) == "category"]
    for j, indicator_count in zip(*np.unique(indicator_sources, return_counts=True), strict=True):
        is_new = raw[:, j] >= len(old_encoder.columns[j].categories)
        codes, counts = np.unique(raw[is_new, j].astype(int), return_counts=True)
        codes = codes[np.argsort(-counts, kind="stable")]
        codes = codes[: _MAX_INDICATORS_PER_COLUMN - indicator_count]
        if len(codes):
            ensemble = _append_indicators(ensemble, j, codes)
    return ensemble


def update_target_encoding(
    encoder: Encoder, dataset: Dataset, old_row_count: int, keeps_old_categories: bool
) -> tuple[Encoder, Dataset]:
    """Return the encoder and the dataset with the categories' target means from all rows.

    Args:
        encoder: An encoder whose means come from the first `old_row_count` rows.
        dataset: The old rows, followed by the new ones.
        old_row_count: The number of old rows.
        keeps_old_categories: Whether the categories of the old rows keep their means.
    """
    rules = np.array(encoder.rules)
    supervised = dataset.supervised_features
    vector_positions = np.flatnonzero(rules[supervised] == "vector")
    if not len(vector_positions):
        return encoder, dataset
    all_rows = np.ones(len(dataset.X), bool)
    weights = dataset.weights / dataset.unit_weight
    folds = dataset.folds % FOLD_COUNT
    vector_sources = encoder.source_columns[supervised[vector_positions]]
    tables = list(encoder.lookup_tables)
    fold_features = np.concatenate([dataset.X[None, :, supervised], dataset.fold_features])
    principal_targets = compute_principal_targets(np.nan_to_num(dataset.sample.y), weights)
    for j in np.unique(vector_sources):
        positions = vector_positions[vector_sources == j]
        table_indices = encoder.rule_arguments[supervised[positions]].astype(int)
        table_size = len(encoder.columns[j].categories) + _SPECIAL_CODE_COUNT
        is_code = (rules == "code") & (encoder.source_columns == j)
        codes = dataset.X[:, is_code][:, 0].astype(int) % table_size
        # Principal axes may rotate or flip as rows are added, so they are aligned to the old means.
        old_means = np.array([tables[index][codes] for index in table_indices]).T
        left, _, right = np.linalg.svd((principal_targets.T * weights) @ old_means, False)
        aligned_targets = principal_targets @ left @ right
        target_encoder = TargetEncoder(
            codes[:, None], [table_size], aligned_targets, weights, folds, dataset.has_replicates
        )
        fit_means = target_encoder.make_frequent_mean_fitter(0)
        assert fit_means  # the categories that were frequent still are
        kept_codes = codes[:old_row_count] if keeps_old_categories else codes[:0]
        is_kept = np.isin(np.arange(table_size), kept_codes)
        for index, means in zip(table_indices, fit_means(all_rows, all_rows).T, strict=True):
            tables[index] = np.where(is_kept, tables[index], means)
        for fold, features in enumerate(fold_features):
            means = fit_means(all_rows, folds != fold).copy()
            means[kept_codes] = features[: len(kept_codes), positions]
            features[:, positions] = means[codes]
    X = dataset.X.copy()
    X[:, supervised] = fold_features[0]
    dataset = replace(dataset, X=X, fold_features=fold_features[1:])
    return replace(encoder, lookup_tables=tables), dataset


def _add_new_texts(vocabulary: Vocabulary, texts: tuple[str, ...]) -> Vocabulary:
    """Return the vocabulary in which a new text keeps the coordinates that it had when unseen."""
    old = vocabulary.training_coordinates
    new_texts = np.array(texts[len(old) - _SPECIAL_CODE_COUNT :], object)
    new = vocabulary(new_texts, np.full(len(new_texts), UNSEEN_CODE))[:, : old.shape[1]]
    coordinates = np.vstack([old[:UNSEEN_CODE], new, old[UNSEEN_CODE:]])
    return replace(vocabulary, training_coordinates=coordinates)


def _append_indicators(ensemble: Ensemble, j: int, codes: np.ndarray) -> Ensemble:
    """Add indicators of these `codes` of column `j` as the last features. They are 0 so far."""
    old_encoder, old_scaler = ensemble.encoder, ensemble.dataset.feature_scaler
    count = len(codes)
    column = old_encoder.columns[j]
    encoder = replace(
        old_encoder,
        names=old_encoder.names + [f"{column.name}={column.categories[code]}" for code in codes],
        source_columns=np.append(old_encoder.source_columns, np.full(count, j)),
        rules=old_encoder.rules + ["category"] * count,
        rule_arguments=np.append(old_encoder.rule_arguments, codes),
        fill_values=np.append(old_encoder.fill_values, np.zeros(count)),
    )
    is_sibling = (old_encoder.source_columns == j) & (np.array(old_encoder.rules) == "category")
    siblings = np.flatnonzero(is_sibling[old_scaler.active_columns])
    scaler = replace(old_scaler, source_columns=encoder.source_columns)
    if len(siblings):
        new_features = len(old_encoder.rules) + np.arange(count)
        scaler = replace(
            scaler,
            active_columns=np.append(scaler.active_columns, new_features),
            center=np.append(scaler.center, np.zeros(count)),
            scale=np.append(scaler.scale, np.full(count, scaler.scale[siblings[0]])),
        )
    X = np.pad(ensemble.dataset.X, ((0, 0), (0, count)))
    dataset = replace(ensemble.dataset, X=X, feature_scaler=scaler)

    group_datasets = {t[0]: dataset.select_targets(t) for t in dataset.find_target_groups()}
    members = []
    for member in ensemble.members:
        hyperparameters = member.hyperparameters
        if len(siblings):
            frequencies = old_scaler.center[siblings]
            hyperparameters = hyperparameters.replace_components(
                *(
                    _widen_component(c, siblings, frequencies, count)
                    for c in member.kernel.components
                )
            )
        group_dataset = group_datasets[member.target_indices[0]]
        members.append(replace(member, dataset=group_dataset, hyperparameters=hyperparameters))
    return replace(ensemble, encoder=encoder, dataset=dataset, members=members)


def _widen_component(
    component: Component, siblings: np.ndarray, frequencies: np.ndarray, count: int
) -> Component:
    """Place `count` new categories at the old ones' mean, as far from them as they are apart."""
    is_ridge_function = len(component.U) == 1 and not component.scales.any()  # and must stay one
    scale = 0 if is_ridge_function else np.sqrt(np.mean(component.reach[siblings] ** 2))
    centroid = component.U[:, siblings] @ frequencies
    return replace(
        component,
        scales=np.append(component.scales, np.full(count, scale)),
        U=np.column_stack([component.U, *[centroid] * count]),
    )
