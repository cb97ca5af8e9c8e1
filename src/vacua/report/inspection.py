"""Read-only views of a fitted estimator, in the names and units of its input columns.

A column is a column of the user's table. A feature is a column of the encoded matrix.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from vacua.preprocessing.encoder import CODE_RULES
from vacua.report.formatting import format_number

IMBALANCED_FRACTION = 2 / 3  # of the rows in the majority class, above which accuracy says little
_FIT_RECORD_KEY = "vacua fit"  # in `notes_`, which the model file stores
_MAX_DEVIATION_ROWS = 50_000
_MAX_DIRECTIONS = 4
_MAX_FORMULA_TERMS = 8
_MAX_LENGTH_SCALES = 6
_MAX_INFORMATIVE_RANK = 3
# Fractions of the sum of a direction's squared standardized coefficients.
_MAIN_TERMS_FRACTION = 0.98
_SINGLE_FEATURE_FRACTION = 0.85
# Fractions of the total feature importance.
_MAIN_COLUMNS_IMPORTANCE = 0.95
_MAX_OPAQUE_IMPORTANCE = 0.2


def get_fit_record(model: Any) -> dict[str, Any]:
    """Return what `vacua fit` stored in the notes of `model`, or {} if it was fitted in Python."""
    notes = getattr(model, "notes_", None) or {}
    return notes.get(_FIT_RECORD_KEY, {})


def set_fit_record(model: Any, record: dict[str, Any]) -> None:
    """Replace the notes of `model` by `record`, which is then saved with it."""
    model.notes_ = {_FIT_RECORD_KEY: record}


def is_classifier(model: Any) -> bool:
    """Return whether the fitted `model` predicts classes."""
    return hasattr(model, "classes_")


def has_exposure(model: Any) -> bool:
    """Return whether `model` was fitted with an exposure, so that it predicts rates by default."""
    return not is_classifier(model) and model._row_factors_["exposures"] is not None


def compute_training_totals(model: Any) -> np.ndarray:
    """Return the targets of a regressor as it was given them, of shape (rows, targets)."""
    exposures = model._row_factors_["exposures"]
    return model._targets_ if exposures is None else model._targets_ * exposures[:, None]


def count_training_rows(model: Any) -> int:
    """Return the number of rows that `model` was given, or their weight if they were streamed."""
    dataset = model.dataset_
    if model.ensemble_.is_compressed:
        return round(dataset.total_weight / dataset.unit_weight)
    return round(dataset.total_weight) if dataset.streamed_weight else len(dataset.row_indices)


def get_class_labels(model: Any) -> list[str]:
    """Return the classes of `model` as strings, or [] for a regressor."""
    return [str(label) for label in getattr(model, "classes_", ())]


def get_target_names(model: Any) -> list[str]:
    """Return the names of the target columns of `model`, or placeholders if it has none."""
    names = get_fit_record(model).get("targets") or getattr(model, "target_names_", None)
    if names is not None:
        return [str(name) for name in names]
    target_count = 1 if is_classifier(model) else model.dataset_.y.shape[1]
    if target_count == 1:
        return ["target"]
    return [f"target {j + 1}" for j in range(target_count)]


def select_default_positive_class(second_class_frequency: float) -> int:
    """Return the index of the positive class of two: the second, unless it dominates."""
    return 0 if second_class_frequency > IMBALANCED_FRACTION else 1


def get_evaluated_class_index(model: Any, evaluation: dict[str, Any] | None) -> int | None:
    """Return the index in `model.classes_` of the positive class of `evaluation`, if it has one."""
    if not evaluation:
        return None
    positive = evaluation["targets"][0].get("positive")
    return get_class_labels(model).index(positive["class"]) if positive else None


def get_selected_importances(model: Any) -> dict[str, float]:
    """Return the feature importance of each column that `model` selects, largest first."""
    importances = model.feature_importances_
    is_selected = model.get_support()
    return {
        model.encoder_.columns[j].name: float(importances[j])
        for j in np.argsort(-importances, kind="stable")
        if is_selected[j]
    }


class TrainingSample(NamedTuple):
    """Training rows as a model stores them, with duplicates merged.

    Attributes:
        X: The features, of shape (rows, features).
        y: The targets or class frequencies, of shape (rows, outputs). A missing target is NaN.
        counts: The weight of each row, of shape (rows,).
    """

    X: np.ndarray
    y: np.ndarray
    counts: np.ndarray


def sample_training_rows(model: Any, max_rows: int) -> TrainingSample:
    """Return up to `max_rows` evenly spaced training rows of `model`."""
    dataset = model.dataset_
    row_count = len(dataset.X)
    indices = np.linspace(0, row_count - 1, min(row_count, max_rows)).astype(int)
    y = dataset.y[indices]
    if len(get_class_labels(model)) == 2:  # only the second class's frequency is stored
        y = np.hstack([(1 - y).clip(0), y])
    return TrainingSample(dataset.X[indices], y, dataset.weights[indices])


def compute_feature_deviations(model: Any) -> np.ndarray:
    """Return the standard deviation of each feature of `model`, or 0 for a category code."""
    X, _, counts = sample_training_rows(model, _MAX_DEVIATION_ROWS)
    means = np.average(X, axis=0, weights=counts)
    deviations = np.sqrt(np.average((X - means) ** 2, axis=0, weights=counts))
    return np.where(np.isin(model.encoder_.rules, CODE_RULES), 0.0, deviations)


def get_original_unit_mask(model: Any) -> np.ndarray:
    """Return which features of `model` are an input column in its original units."""
    return np.array(model.encoder_.rules) == "value"


def get_text_feature_mask(model: Any) -> np.ndarray:
    """Return which features of `model` derive from a text column."""
    return model.encoder_.text_mask[model.encoder_.source_columns]


def get_category_code_mask(model: Any, features: np.ndarray) -> np.ndarray:
    """Return which `features` of `model`, of shape (rows, features), are codes or indicators."""
    return get_text_feature_mask(model) & (features % 1 == 0).all(axis=0)


def compute_feature_weights(model: Any) -> np.ndarray:
    """Return each column's importance, divided among its features by the sensitivity of `model`."""
    source_columns = model.encoder_.source_columns
    inverse_scales = sum(part.share / part.scales for part in model.parts_)
    sensitivities = (compute_feature_deviations(model) * inverse_scales) ** 2
    column_totals = np.bincount(source_columns, sensitivities)[source_columns]
    denominators = np.where(column_totals > 0, column_totals, 1)
    return model.feature_importances_[source_columns] * sensitivities / denominators


def format_feature_label(model: Any, j: int) -> str:
    """Return the name of feature j of `model`, with its unit if it is a date."""
    encoder = model.encoder_
    column = encoder.columns[encoder.source_columns[j]]
    if column.kind == "date" and encoder.rules[j] == "value":
        return f"{encoder.names[j]} (days)"
    return encoder.names[j]


class FormulaTerm(NamedTuple):
    """A term of a linear formula. A leading sign and a `coefficient` of 1 are empty strings."""

    sign: str
    coefficient: str
    feature_name: str


@dataclass(frozen=True)
class Direction:
    """A learned linear projection, scaled so that its leading feature has the coefficient 1.

    Attributes:
        coefficients: One for each feature, in the features' units.
        terms: The terms of its formula, by decreasing standardized coefficient.
        main_term_count: The number of leading terms that make up nearly all of it.
        is_readable: Whether the main terms are few, and each is a column or a category.
        leading_fraction: The first term's fraction of the squared standardized coefficients.
    """

    coefficients: np.ndarray
    terms: list[FormulaTerm]
    main_term_count: int
    is_readable: bool
    leading_fraction: float

    @property
    def main_terms(self) -> list[FormulaTerm]:
        """The leading terms that make up nearly all of the direction."""
        return self.terms[: self.main_term_count]


def format_formula(terms: list[FormulaTerm]) -> str:
    """Return `terms` as a formula with ASCII operators, such as `a - 0.5 * b`."""
    tokens = []
    for term in terms:
        if term.sign:
            tokens.append(term.sign.replace("−", "-"))
        if term.coefficient:
            tokens += [term.coefficient, "*"]
        tokens.append(term.feature_name)
    return " ".join(tokens)


def extract_directions(model: Any) -> list[Direction]:
    """Return the leading linear projections of `model`, strongest first."""
    deviations = compute_feature_deviations(model)
    is_interpretable = np.isin(model.encoder_.rules, ["value", "category"])
    directions = []
    for component in model.components_[:_MAX_DIRECTIONS]:
        magnitudes = np.abs(component) * deviations
        order = np.argsort(-magnitudes, kind="stable")
        order = order[magnitudes[order] > 1e-6 * magnitudes.max()]
        if not len(order):
            break
        coefficients = component / component[order[0]]
        terms = [FormulaTerm("", "", format_feature_label(model, order[0]))]
        terms += [_build_term(coefficients[j], format_feature_label(model, j)) for j in order[1:]]
        cumulative_squares = np.cumsum((magnitudes[order] / magnitudes.max()) ** 2)
        cumulative_fractions = cumulative_squares / cumulative_squares[-1]
        main_term_count = int(cumulative_fractions.searchsorted(_MAIN_TERMS_FRACTION)) + 1
        is_short = main_term_count <= _MAX_FORMULA_TERMS
        directions.append(
            Direction(
                coefficients=coefficients,
                terms=terms,
                main_term_count=main_term_count,
                is_readable=bool(is_short and is_interpretable[order[:main_term_count]].all()),
                leading_fraction=float(1 / cumulative_squares[-1]),
            )
        )
    return directions


def _build_term(coefficient: float, feature_name: str) -> FormulaTerm:
    magnitude = format_number(abs(coefficient), 2)
    sign = "+" if coefficient > 0 else "−"
    return FormulaTerm(sign, "" if magnitude == "1" else magnitude, feature_name)


def extract_informative_directions(model: Any) -> list[Direction]:
    """Return all directions of `model` if they say more than single columns do, and otherwise [].

    They do if they are few, at most half as many as the main columns, and combine those columns.
    """
    cumulative_importances = np.sort(model.feature_importances_)[::-1].cumsum()
    main_column_count = cumulative_importances.searchsorted(_MAIN_COLUMNS_IMPORTANCE) + 1
    if not 0 < model.rank_ <= min(_MAX_INFORMATIVE_RANK, main_column_count / 2):
        return []

    # Directions omit category codes, and an embedding of a text means nothing to a reader.
    is_opaque = np.isin(model.encoder_.rules, [*CODE_RULES, "table", "vector", "words"])
    opaque_columns = np.unique(model.encoder_.source_columns[is_opaque])
    if model.feature_importances_[opaque_columns].sum() > _MAX_OPAQUE_IMPORTANCE:
        return []

    directions = extract_directions(model)
    if all(direction.leading_fraction >= _SINGLE_FEATURE_FRACTION for direction in directions):
        return []
    return directions


def extract_readable_directions(model: Any) -> list[Direction]:
    """Return the informative directions of `model` if each fits in one line, and otherwise []."""
    directions = extract_informative_directions(model)
    return directions if all(direction.is_readable for direction in directions) else []


class FeatureScale(NamedTuple):
    """A feature's length scale in one kernel component, and its standard deviation."""

    name: str
    length_scale: float
    standard_deviation: float


@dataclass(frozen=True)
class ComponentSummary:
    """One kernel component of a model.

    Attributes:
        profile: The name of its kernel profile.
        prediction_fraction: Its fraction of the prediction.
        scales: The numeric and date features along which it varies fastest, fastest first.
        other_columns: The other columns that it depends on, such as texts, which have no scale.
    """

    profile: str
    prediction_fraction: float
    scales: list[FeatureScale]
    other_columns: list[str]


def summarize_components(model: Any) -> list[ComponentSummary]:
    """Return a summary of each kernel component of `model`, in the order of `parts_`."""
    deviations = compute_feature_deviations(model)
    source_columns = model.encoder_.source_columns
    is_selected = model.get_support()[source_columns]
    has_length_scale = is_selected & get_original_unit_mask(model)
    components = []
    for part in model.parts_:
        sensitivities = np.where(has_length_scale, deviations / part.scales, 0)
        listed_count = min(np.count_nonzero(sensitivities), _MAX_LENGTH_SCALES)
        listed_features = np.argsort(-sensitivities, kind="stable")[:listed_count]
        used_columns = source_columns[is_selected & np.isfinite(part.scales)]
        other_columns = np.setdiff1d(used_columns, source_columns[listed_features])
        by_importance = np.argsort(-model.feature_importances_[other_columns], kind="stable")
        components.append(
            ComponentSummary(
                profile=str(part.profile),
                prediction_fraction=float(part.share),
                scales=[
                    FeatureScale(format_feature_label(model, j), part.scales[j], deviations[j])
                    for j in listed_features
                ],
                other_columns=[
                    model.encoder_.columns[j].name for j in other_columns[by_importance]
                ],
            )
        )
    return components
