"""Format 3, field by field. docs/model-file.md says what the sections mean.

The keywords below are the file's names, and stay when the code's change: use `Renamed`, whose
attribute may be a dotted path. Any other change is a new format, which raises VERSION and migrates
this one. Each array also has a spec in one of the `*_checks` modules.
"""

from dataclasses import asdict, dataclass, fields
from functools import partial
from typing import Any

import numpy as np

from vacua import kernels
from vacua.calibration.adjustment import OutputAdjustment
from vacua.calibration.hurdle import Hurdle
from vacua.calibration.intervals import IntervalCalibrator
from vacua.calibration.probabilities import ProbabilityCalibrator
from vacua.calibration.residual_scale import ResidualScale
from vacua.ensemble.dataset import Dataset
from vacua.ensemble.ensemble import Ensemble, Monotonicity
from vacua.ensemble.member import Linearization, Member
from vacua.ensemble.random_intercepts import RandomIntercepts
from vacua.ensemble.scaling import FeatureScaler, TargetScaler
from vacua.explain import Explanation, Part
from vacua.kernels.embeddings import CategoryEmbedding
from vacua.kernels.tabulated import Tabulated
from vacua.kernels.trends import Trend
from vacua.likelihoods import (
    BernoulliLikelihood,
    ClassIndicatorLikelihood,
    GaussianLikelihood,
    Likelihood,
    SoftmaxLikelihood,
    TweedieLikelihood,
)
from vacua.preprocessing.encoder import Encoder
from vacua.preprocessing.missing_values import MissingValueMarginalizer
from vacua.solvers import Hyperparameters
from vacua.solvers.expansion import Expansion, LocalExpansions
from vacua.storage.codecs import (
    ARRAY,
    BOOLEAN,
    FLOAT,
    INTEGER,
    STRING,
    ArrayStore,
    Codec,
    Computed,
    Renamed,
    make_optional_codec,
    make_record_codec,
    make_sequence_codec,
    make_tagged_codec,
)
from vacua.storage.encoder_schema import COLUMN, ENCODER
from vacua.storage.extrapolation_schema import EXTRAPOLATOR
from vacua.storage.member_checks import build_warp
from vacua.storage.raw_rows import recover_raw_rows


@dataclass(frozen=True)
class SavedModel:
    """The contents of a model file.

    Attributes:
        task: The kind of estimator.
        options: The estimator's constructor arguments.
        attributes: The fitted attributes beside the ensemble, such as the classes.
        ensemble: The fitted ensemble.
        explanation: Its importances, directions and parts. Format 1 has none.
    """

    task: str
    options: dict[str, Any]
    attributes: dict[str, Any]
    ensemble: Ensemble
    explanation: Explanation | None


_renamed_array = partial(Renamed, codec=ARRAY)
_FLOATS = make_sequence_codec(FLOAT, tuple)

_PROFILES: dict[str, tuple[type, dict[str, Codec | Renamed]]] = {
    "gaussian": (kernels.Gaussian, {"beta": FLOAT}),
    "gaussian mixture": (kernels.GaussianMixture, {"weights": _FLOATS, "betas": _FLOATS}),
    "rational quadratic": (kernels.RationalQuadratic, {"alpha": FLOAT}),
    "sobolev": (kernels.Sobolev, {"gamma": FLOAT}),
    "table": (Tabulated, {"values": ARRAY, "slopes": _renamed_array("derivatives")}),
}
_PROFILE_CODECS = {
    tag: make_record_codec(profile_type, **profile_fields)
    for tag, (profile_type, profile_fields) in _PROFILES.items()
}


def _write_profile(value: Any, arrays: ArrayStore) -> dict[str, Any]:
    """Describe a built-in profile by its parameters, and any other by a table of its values."""
    if not isinstance(value, kernels.Profile):
        raise TypeError(f"A model file cannot hold a {type(value).__name__}.")
    for tag, (profile_type, _) in _PROFILES.items():
        if type(value) is profile_type:
            return {"is": tag, "of": _PROFILE_CODECS[tag].write(value, arrays)}
    return _write_profile(Tabulated.from_profile(value), arrays)


TAGGED_VALUE = make_tagged_codec(_write_profile, _PROFILE_CODECS)

# Written from an ensemble, and read as the arguments of `_build_dataset`.
_ROWS = make_record_codec(
    dict,
    X=_renamed_array("dataset.X"),
    y=_renamed_array("dataset.y"),
    counts=_renamed_array("dataset.weights"),
    sets=_renamed_array("dataset.unit_ids"),
    folds=_renamed_array("dataset.folds"),
    places=_renamed_array("dataset.row_indices"),
    owners=_renamed_array("dataset.feature_scaler.source_columns"),
    active=_renamed_array("dataset.feature_scaler.active_columns"),
    centre=_renamed_array("dataset.feature_scaler.center"),
    scale=_renamed_array("dataset.feature_scaler.scale"),
    y_centre=Computed(lambda ensemble: ensemble.dataset.target_scaler.center, ARRAY),
    y_scale=Computed(lambda ensemble: ensemble.dataset.target_scaler.scale, ARRAY),
    supervised=_renamed_array("dataset.supervised_features"),
    by_fold=_renamed_array("dataset.fold_features"),
    coded=_renamed_array("dataset.feature_scaler.categorical_columns"),
    vectors=_renamed_array("dataset.feature_scaler.embedding_columns"),
    targets=_renamed_array("dataset.target_indices"),
    groups=Renamed("dataset.groups", make_optional_codec(ARRAY)),
    unit=Renamed("dataset.unit_weight", FLOAT),
    separates_targets=Renamed("dataset.separates_targets", BOOLEAN),
    recurs=Renamed("dataset.has_replicates", BOOLEAN),
    streamed=Renamed("dataset.streamed_weight", FLOAT),
)
_EMBEDDING = make_record_codec(
    CategoryEmbedding, columns=ARRAY, sources=_renamed_array("source_columns"), tables=ARRAY
)
_COMPONENT = make_record_codec(
    kernels.Component,
    name=STRING,
    term=make_record_codec(kernels.Term, profile=TAGGED_VALUE, weight=FLOAT, power=INTEGER),
    warp=make_optional_codec(
        make_record_codec(build_warp, columns=ARRAY, knots=ARRAY, values=ARRAY)
    ),
    lookup=make_optional_codec(_EMBEDDING),
    scales=ARRAY,
    U=ARRAY,
    coded=ARRAY,
)
_TREND = make_record_codec(
    Trend,
    columns=ARRAY,
    ends=_renamed_array("bounds"),
    slopes=ARRAY,
    bends=_renamed_array("curvatures"),
    drifts=_renamed_array("drift_variances"),
    doubts=_renamed_array("slope_variances"),
)
_KERNEL = make_record_codec(
    kernels.Kernel,
    components=make_sequence_codec(_COMPONENT, tuple),
    floor=Renamed("jitter", FLOAT),
    group_weight=FLOAT,
    trend=make_optional_codec(_TREND),
)
_LIKELIHOOD_TYPES: dict[str, type[Likelihood]] = {
    "gaussian": GaussianLikelihood,
    "class indicators": ClassIndicatorLikelihood,
    "tweedie": TweedieLikelihood,
    "bernoulli": BernoulliLikelihood,
    "softmax": SoftmaxLikelihood,
}
_LIKELIHOOD_TAGS = {likelihood_type: tag for tag, likelihood_type in _LIKELIHOOD_TYPES.items()}
_LIKELIHOOD = Codec(
    write=lambda likelihood, _: {
        "is": _LIKELIHOOD_TAGS[type(likelihood)],
        "of": {name: float(value) for name, value in asdict(likelihood).items()},
    },
    read=lambda description, _: _LIKELIHOOD_TYPES[description["is"]](
        **{name: float(value) for name, value in description["of"].items()}
    ),
)
_LOCAL_EXPANSIONS = make_record_codec(
    LocalExpansions,
    anchors=ARRAY,
    starts=_renamed_array("cluster_offsets"),
    members=_renamed_array("center_indices"),
    alpha=ARRAY,
)
_EXPANSION_FIELDS = make_record_codec(
    Expansion,
    centres=_renamed_array("center_indices"),
    alpha=ARRAY,
    local=make_optional_codec(_LOCAL_EXPANSIONS),
    center_inputs=Renamed("centers", make_optional_codec(ARRAY)),
)
# Only a compressed model needs the key "center_inputs".
_EXPANSION = _EXPANSION_FIELDS._replace(
    read=lambda record, arrays: _EXPANSION_FIELDS.read({"center_inputs": None} | record, arrays)
)
# Read as a dictionary, because a member also needs the dataset.
_MEMBER = make_record_codec(
    dict,
    targets=_renamed_array("target_indices"),
    weight=FLOAT,
    form=Renamed("family", STRING),
    fold=INTEGER,
    solver=STRING,
    kernel=_KERNEL,
    likelihood=_LIKELIHOOD,
    expansion=_EXPANSION,
    linearization=make_optional_codec(
        make_record_codec(Linearization, targets=ARRAY, weights=ARRAY, intercept=ARRAY)
    ),
    mean_bounds=make_optional_codec(_FLOATS),
    mean_factor=FLOAT,
)
_RESIDUAL_SCALE = make_record_codec(
    ResidualScale,
    gain=FLOAT,
    noise=FLOAT,
    typical=Renamed("mean_absolute_residual", FLOAT),
    knots=ARRAY,
    columns=ARRAY,
    low=_renamed_array("term_min"),
    high=_renamed_array("term_max"),
    centre=_renamed_array("term_mean"),
    slopes=_renamed_array("coefficients"),
    uses_precision=BOOLEAN,
)
_INTERVAL_CALIBRATOR = make_record_codec(
    IntervalCalibrator,
    scale=_RESIDUAL_SCALE,
    shares=_renamed_array("probabilities"),
    quantiles=ARRAY,
    deviation=Renamed("residual_rms", FLOAT),
    size=Renamed("effective_sample_size", FLOAT),
    hurdle=make_optional_codec(
        make_record_codec(Hurdle, intercept=FLOAT, slope=FLOAT, is_count=BOOLEAN)
    ),
)
_PROBABILITY_CALIBRATOR = make_record_codec(
    ProbabilityCalibrator,
    knots=ARRAY,
    heights=_renamed_array("knot_logits"),
    offsets=_renamed_array("class_intercepts"),
    base=_renamed_array("base_probabilities"),
    class_factors=ARRAY,
)
_MARGINALIZER = make_record_codec(
    MissingValueMarginalizer,
    text=_renamed_array("is_categorical"),
    draws=ARRAY,
    novelty=ARRAY,
    averaged=_renamed_array("is_marginalized"),
    sources=_renamed_array("source_columns"),
)
_OUTPUT_ADJUSTMENT = make_record_codec(
    OutputAdjustment,
    shift=ARRAY,
    least=_renamed_array("lower_bound"),
    upper_bound=ARRAY,
    wild=_renamed_array("outlier_rows"),
)
_RANDOM_INTERCEPTS = make_record_codec(
    RandomIntercepts,
    labels=COLUMN,
    means=ARRAY,
    left=_renamed_array("variance_fractions"),
    variance_ratios=ARRAY,
)


def _build_dataset(
    encoder: Encoder, y_centre: np.ndarray, y_scale: np.ndarray, **arguments: Any
) -> Dataset:
    scaler_arguments = {field.name: arguments.pop(field.name) for field in fields(FeatureScaler)}
    return Dataset(
        raw_rows=recover_raw_rows(encoder, arguments["X"]),
        feature_scaler=FeatureScaler(**scaler_arguments),
        target_scaler=TargetScaler(y_centre, y_scale),
        **arguments,
    )


def _build_ensemble(
    encoder: Encoder,
    rows: dict[str, Any],
    members: list[dict[str, Any]],
    monotonicity: dict[str, Any] | None,
    **arguments: Any,
) -> Ensemble:
    dataset = _build_dataset(encoder, **rows)
    group_datasets = {tuple(t): dataset.select_targets(t) for t in dataset.find_target_groups()}

    def build_member(
        target_indices: np.ndarray, kernel: kernels.Kernel, likelihood: Likelihood, **others: Any
    ) -> Member:
        return Member(
            dataset=group_datasets[tuple(target_indices)],
            hyperparameters=Hyperparameters(kernel, likelihood),
            **others,
        )

    if monotonicity:
        unconstrained = [build_member(**member) for member in monotonicity["members"]]
        directions, loss = monotonicity["directions"], monotonicity["loss"]
        arguments["monotonicity"] = Monotonicity(directions, unconstrained, loss)
    return Ensemble(
        encoder=encoder,
        dataset=dataset,
        members=[build_member(**member) for member in members],
        **arguments,
    )


_ENSEMBLE = make_record_codec(
    _build_ensemble,
    encoding=Renamed("encoder", ENCODER),
    rows=Computed(lambda ensemble: ensemble, _ROWS),
    members=make_sequence_codec(_MEMBER),
    error=Renamed("held_out_mse", FLOAT),
    significance=FLOAT,
    usual_variance=Renamed("max_typical_variance", FLOAT),
    intervals=Renamed("interval_calibrators", make_sequence_codec(_INTERVAL_CALIBRATOR)),
    probabilities=Renamed("probability_calibrator", make_optional_codec(_PROBABILITY_CALIBRATOR)),
    unknowns=Renamed("marginalizer", _MARGINALIZER),
    levels=Renamed("output_adjustment", _OUTPUT_ADJUSTMENT),
    offsets=Renamed("random_intercepts", make_optional_codec(_RANDOM_INTERCEPTS)),
    extrapolator=make_optional_codec(EXTRAPOLATOR),
    monotonicity=make_optional_codec(
        make_record_codec(dict, directions=ARRAY, members=make_sequence_codec(_MEMBER), loss=FLOAT)
    ),
)
_PART = make_record_codec(
    Part,
    profile=TAGGED_VALUE,
    power=INTEGER,
    share=FLOAT,
    source=make_sequence_codec(INTEGER, tuple),
    scales=ARRAY,
    directions=ARRAY,
)
SAVED_MODEL = make_record_codec(
    SavedModel,
    task=STRING,
    options=TAGGED_VALUE,
    attributes=TAGGED_VALUE,
    model=Renamed("ensemble", _ENSEMBLE),
    explanation=make_record_codec(
        Explanation, importances=ARRAY, directions=ARRAY, parts=make_sequence_codec(_PART)
    ),
)
