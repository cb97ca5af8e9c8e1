"""The migration of format 1, which held one kernel and the leave-one-out residuals of some rows.

The kernel becomes the only member, and predicts as it did. Its residuals calibrate the intervals.
Records that have no counterpart in the code are read as namespaces with the file's field names.
"""

from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from vacua import kernels
from vacua.calibration.probabilities import ProbabilityCalibrator
from vacua.ensemble.assembly import stack_and_calibrate
from vacua.ensemble.dataset import Dataset
from vacua.ensemble.ensemble import Ensemble
from vacua.ensemble.measurements import Measurements
from vacua.ensemble.member import FoldResult, Member
from vacua.ensemble.scaling import FeatureScaler, TargetScaler
from vacua.kernels.tabulated import Tabulated
from vacua.likelihoods import ClassIndicatorLikelihood, GaussianLikelihood
from vacua.preprocessing.columns import Column
from vacua.preprocessing.encoder import Encoder
from vacua.preprocessing.missing_values import MissingValueMarginalizer
from vacua.solvers import Hyperparameters
from vacua.solvers.expansion import Expansion, LocalExpansions
from vacua.storage.array_specs import check_array, check_fields, declare_floats, declare_indices
from vacua.storage.codecs import ArrayStore, Codec, make_tagged_codec
from vacua.storage.encoder_checks import check_encoder
from vacua.storage.format2 import center_quantiles, estimate_row_factors
from vacua.storage.member_checks import build_warp, check_member
from vacua.storage.model_checks import INPUT_TARGETS, check_dataset
from vacua.storage.raw_rows import recover_raw_rows
from vacua.storage.schema import TAGGED_VALUE, SavedModel

_TASKS = {
    "KernelLearningClassifier": "classification",
    "KernelLearningRegressor": "regression",
    "MultipleKernelRegressor": "multiple kernels",
    "RidgeFunctionRegressor": "ridge functions",
}
_CALIBRATION_KNOTS = np.array([-1, 0, 0.05, 0.15, 0.3, 0.5, 0.7, 1, 2])
_FOLD_COUNT = 5


def _build_encoder(**record: Any) -> Encoder:
    return Encoder(
        columns=record["columns"],
        has_column_names=record["named"],
        names=record["names"],
        source_columns=record["owners"],
        rules=["table" if rule == "mean" else rule for rule in record["rules"]],
        rule_arguments=record["arguments"],
        fill_values=record["fills"],
        lookup_tables=record["means"],
    )


def _build_local_expansions(**record: np.ndarray) -> LocalExpansions:
    return LocalExpansions(record["anchors"], record["starts"], record["members"], record["alpha"])


_CONSTRUCTORS: dict[str, Callable[..., Any]] = {
    "Calibration": SimpleNamespace,
    "Clusters": _build_local_expansions,
    "Column": Column,
    "Component": kernels.Component,
    "Encoder": _build_encoder,
    "Gaussian": kernels.Gaussian,
    "GaussianMixture": kernels.GaussianMixture,
    "LearnedKernel": SimpleNamespace,
    "Predictor": SimpleNamespace,
    "RationalQuadratic": kernels.RationalQuadratic,
    "Sobolev": kernels.Sobolev,
    "Tabulated": lambda values, slopes: Tabulated(values, slopes),
    "Term": kernels.Term,
    "Training": SimpleNamespace,
    "Warp": build_warp,
}


def _make_reader(constructor: Callable[..., Any]) -> Codec:
    def read_record(description: dict[str, Any], arrays: ArrayStore) -> Any:
        return constructor(**{key: _VALUE.read(item, arrays) for key, item in description.items()})

    return Codec(TAGGED_VALUE.write, read_record)


_VALUE = make_tagged_codec(
    TAGGED_VALUE.write, {tag: _make_reader(build) for tag, build in _CONSTRUCTORS.items()}
)


def read_format1(description: dict[str, Any], arrays: ArrayStore) -> SavedModel:
    """Return the model that a file of format 1 has in its JSON `description` and its `arrays`."""
    options = _VALUE.read(description["options"], arrays)
    state = _VALUE.read(description["state"], arrays)
    ensemble = _build_ensemble(state.pop("encoder_"), state.pop("predictor_"), state)
    if calibration := state.pop("calibration_", None):
        check_fields(calibration, {}, slopes=declare_floats(len(_CALIBRATION_KNOTS) - 1))
        calibrator = ProbabilityCalibrator(
            knots=_CALIBRATION_KNOTS,
            knot_logits=np.cumsum([0, *calibration.slopes * np.diff(_CALIBRATION_KNOTS)]),
            class_intercepts=calibration.offsets,
            base_probabilities=np.zeros_like(calibration.offsets),
            class_factors=np.ones_like(calibration.offsets),
        )
        ensemble = replace(ensemble, probability_calibrator=calibrator)
    attributes = {name.strip("_"): value for name, value in state.items()}
    if "targets" in attributes:
        dataset = ensemble.dataset
        attributes["row_factors"] = estimate_row_factors(dataset.row_indices, dataset.weights)
    return SavedModel(_TASKS[description["estimator"]], options, attributes, ensemble, None)


def _build_ensemble(encoder: Encoder, predictor: Any, state: dict[str, Any]) -> Ensemble:
    training = predictor.training
    dataset = _build_dataset(encoder, training)
    sizes = check_dataset(dataset, check_encoder(encoder))
    row_count = len(training.X)
    rows, y, weights = np.arange(row_count), training.y, training.counts
    if "_targets_" in state:  # a regression also kept its unmerged input rows
        check_array("targets", state["_targets_"], INPUT_TARGETS, sizes)
        check_array("weights", state["_weights_"], declare_floats("input rows"), sizes)
        is_fitted = training.places >= 0
        rows = training.places[is_fitted]
        y = state["_targets_"][is_fitted]
        weights = state["_weights_"][is_fitted]
    dataset = replace(dataset, unit_weight=float(np.median(weights)))
    measurements = Measurements(
        rows, dataset.target_scaler.transform(y), weights / dataset.unit_weight, np.ones(len(rows))
    )
    member = _build_member(predictor, dataset)
    check_member(member, sizes)
    check_fields(
        predictor,
        sizes,
        validated=declare_indices("validated rows", stop="rows"),
        residuals=declare_floats("validated rows", "targets"),
    )
    fold_results = _build_fold_results(predictor, member)

    validated_count = sum(len(result.held_out_rows) for result in fold_results)
    marginalizer = MissingValueMarginalizer.fit(
        encoder,
        dataset.raw_rows,
        dataset.y,
        dataset.weights / dataset.unit_weight,
        validated_count / row_count,
    )
    # Format 1 filled a missing input, and did not average over its values.
    marginalizer = replace(
        marginalizer, is_marginalized=np.zeros_like(marginalizer.is_marginalized)
    )
    ensemble = stack_and_calibrate(encoder, marginalizer, fold_results, measurements, member)
    calibrators = []
    for calibrator in ensemble.interval_calibrators:
        probabilities, quantiles = center_quantiles(calibrator.probabilities, calibrator.quantiles)
        calibrators.append(replace(calibrator, probabilities=probabilities, quantiles=quantiles))
    return replace(ensemble, interval_calibrators=calibrators, out_of_fold=())


def _build_dataset(encoder: Encoder, training: Any) -> Dataset:
    row_count = len(training.X)
    no_columns = np.zeros(0, int)
    feature_scaler = FeatureScaler(
        source_columns=training.owners,
        active_columns=training.active,
        center=training.centre,
        scale=training.spread,
        categorical_columns=no_columns,
        embedding_columns=no_columns,
    )
    return Dataset(
        raw_rows=recover_raw_rows(encoder, training.X),
        X=training.X,
        y=training.y,
        weights=training.counts,
        groups=training.groups,
        folds=np.zeros(row_count, int),
        unit_ids=np.arange(row_count) if training.groups is None else training.groups,
        row_indices=training.places,
        unit_weight=1.0,
        has_replicates=training.scatter > 0,
        feature_scaler=feature_scaler,
        target_scaler=TargetScaler(training.y_centre, training.y_spread),
        supervised_features=no_columns,
        fold_features=np.zeros((0, row_count, 0)),
        target_indices=np.arange(training.y.shape[1]),
        streamed_weight=training.elsewhere,
    )


def _build_member(predictor: Any, dataset: Dataset) -> Member:
    record = predictor.kernel
    kernel = kernels.Kernel(record.components, record.floor, record.group_weight)
    likelihood_type = ClassIndicatorLikelihood if predictor.training.classes else GaussianLikelihood
    return Member(
        dataset=dataset,
        hyperparameters=Hyperparameters(kernel, likelihood_type(record.noise)),
        expansion=Expansion(predictor.centres, predictor.alpha, predictor.clusters),
        solver=predictor.solver,
        family="given",
        fold=0,
    )


def _build_fold_results(predictor: Any, member: Member) -> list[FoldResult]:
    """Return the stored leave-one-out residuals as predictions for held-out folds."""
    dataset = member.dataset
    rows, residuals = predictor.validated, predictor.residuals
    if not len(rows):
        rows, residuals = np.arange(len(dataset.X)), dataset.sample.y
    # The kernel had seen these rows, so their residuals were too small by the factor `optimism`.
    scores = dataset.sample.y[rows] - predictor.optimism * residuals
    if dataset.has_replicates:  # new rows repeat these inputs, which are then not left out
        is_repeated = dataset.weights[rows] >= 2 * dataset.unit_weight
        scores[is_repeated] = member.posterior.predict_mean(dataset.sample.X[rows[is_repeated]])
    folds = np.zeros_like(rows)
    if len(rows) == len(dataset.X):
        folds = dataset.unit_ids[rows] % _FOLD_COUNT
    return [FoldResult(member, rows[folds == k], scores[folds == k]) for k in np.unique(folds)]
