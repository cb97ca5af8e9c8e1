"""The scikit-learn classifier, for two classes or many."""

from typing import Any, override

import numpy as np
from sklearn.base import ClassifierMixin

from vacua.calibration.probabilities import expand_binary_scores
from vacua.distributed.prediction import support_partitions
from vacua.ensemble.relearning import FittedTargets
from vacua.estimators.base import EncodedTargets, KernelLearningEstimator, RowDescription
from vacua.estimators.decision_rule import DecisionRule
from vacua.estimators.parallelism import apply_n_jobs
from vacua.estimators.targets import ClassTargets
from vacua.estimators.validation import LabeledTable
from vacua.explain.context import apply_class_weights
from vacua.io.strings import format_list
from vacua.kernels import Profile
from vacua.likelihoods import ClassIndicatorLikelihood, Likelihood
from vacua.problem.validation import check_weights


class KernelLearningClassifier(ClassifierMixin, KernelLearningEstimator):
    """Classification by an ensemble of learned kernels, with calibrated probabilities.

    Args:
        kernel: A profile from `vacua.kernels`, or a list of them for one component each. By
            default the profiles and their number are chosen from the data.
        metric: "auto", "scalar", "diagonal", "full", or a rank. A matrix Σ in the encoded
            columns' own units, or a vacuum, is kept fixed.
        criterion: What the metric minimizes: "J" (the paper's objective), "evidence" (the negative
            log marginal likelihood), "loo" (the leave-one-out error) or "auto".
        lam: The paper's λ, for a kernel scaled to k(x, x) = 1. By default it is learned.
        solver: "auto"; "cholesky" or "cg", which are exact; "nystrom" or "clusters", whose time
            is linear in the rows.
        time_budget: Seconds after which learning stops. The final solve comes on top.
        random_state: The seed of every random draw. None draws it from NumPy's global state.
        device: "cpu", or "cuda" or "cuda:N" through PyTorch. "auto" is the CPU.
        class_weight: A weight for some or all classes, or "balanced" for the inverse of each one's
            frequency. The calibrated probabilities are multiplied by them, and scaled to sum to 1.
        pos_label: The class that `threshold` and `costs` are about. Of two, the second by default.
        threshold: `predict` answers `pos_label` where its probability is at least this.
        costs: The costs of a false positive and of a false negative, as a pair. They choose the
            threshold with the lowest expected cost. These three can be changed without a new fit.
        n_jobs: The maximum number of threads. None and -1 mean all cores, and -2 all but one.
        monotonic_cst: 1 for a column in which the probability of the second of two classes must not
            decrease, and -1 for the opposite: a dict by name, or a list with 0 for other columns.
    """

    classes_: np.ndarray

    def __init__(
        self,
        kernel: Profile | list[Profile] | None = None,
        metric: Any = "auto",
        criterion: str = "auto",
        lam: float | None = None,
        solver: str = "auto",
        time_budget: float | None = None,
        random_state: Any = 0,
        device: str = "auto",
        class_weight: dict[Any, float] | str | None = None,
        pos_label: Any = None,
        threshold: float | None = None,
        costs: tuple[float, float] | None = None,
        n_jobs: int | None = None,
        monotonic_cst: Any = None,
    ) -> None:
        super().__init__(
            kernel, metric, criterion, lam, solver, time_budget, random_state, device, n_jobs
        )
        self.monotonic_cst = monotonic_cst
        self.class_weight = class_weight
        self.pos_label = pos_label
        self.threshold = threshold
        self.costs = costs

    @apply_n_jobs
    @support_partitions
    def predict_proba(self, X: Any, *, groups: Any = None) -> np.ndarray:
        """Return calibrated probabilities of shape (rows, classes), in the order of `classes_`.

        Args:
            X: The rows, with the columns of the fit.
            groups: A label for each row. A label from the fit adds that group's random intercept.
        """
        return self._predict_probabilities(self._parse_rows(X), groups)

    @support_partitions
    def predict(self, X: Any, *, groups: Any = None) -> np.ndarray:
        """Return a class for each row of `X`, of shape (rows,). `groups` is as in `predict_proba`.

        It is the most probable class, unless `threshold` or `costs` say when to answer `pos_label`.
        """
        return self._decide_classes(self.predict_proba(X, groups=groups))

    def describe_rows(self, X: Any, level: float = 0.9, *, groups: Any = None) -> RowDescription:
        """Return the `prediction`, the `probabilities` and `far` for the rows of `X`.

        `groups` is as in `predict_proba`. `level` is ignored, and is for the regressor alone.
        """
        prediction, probabilities, is_far = self._classify_rows(X, groups=groups)
        return RowDescription(prediction, None, probabilities, is_far)

    @property
    def rule_(self) -> DecisionRule:
        """The rule by which `predict` turns probabilities into a class."""
        self._require_fitted()
        return self._build_rule(self.classes_)

    @property
    def threshold_(self) -> float | None:
        """`threshold`, or that which `costs` imply. With None, the most probable class wins."""
        return self.rule_.threshold

    @property
    @override
    def _likelihood(self) -> Likelihood:
        return ClassIndicatorLikelihood()

    @override
    def _recall_targets(self) -> FittedTargets:
        return FittedTargets.from_class_frequencies(self._ensemble)

    @override
    def _encode_targets(self, labeled: LabeledTable, is_weighted: np.ndarray) -> EncodedTargets:
        name = labeled.target_names[0] if labeled.target_names else "y"
        encoding = ClassTargets.from_labels(labeled.y, is_weighted, name)
        # These options act only on predictions, and are checked now so that no fit is wasted.
        self._resolve_class_weights(encoding.classes, np.ones(len(encoding.classes)))
        self._build_rule(encoding.classes)
        values = encoding.encode_targets(labeled.y, is_weighted)
        return EncodedTargets(values, {"classes_": encoding.classes}, encoding.encode_targets)

    @override
    def _encode_new_targets(self, labeled: LabeledTable, is_weighted: np.ndarray) -> EncodedTargets:
        y = labeled.y
        if y.size != len(y):
            raise ValueError(f"The model has 1 target(s), but y has {y.size // len(y)}.")
        encoding = ClassTargets("y", self.classes_)
        return EncodedTargets(encoding.encode_targets(y, is_weighted), {}, encoding.encode_targets)

    @property
    @override
    def _output_names(self) -> list[Any]:
        self._require_fitted()
        return self.classes_.tolist()

    @override
    def _resolve_outputs(self, target: Any) -> tuple[int, ...]:
        labels = self._output_names
        if target is None and len(labels) == 2:
            positive = self.rule_.positive
            return (1 if positive is None else positive,)
        if target is None:
            return tuple(range(len(labels)))
        if np.ndim(target) == 0 and target in labels:
            return (labels.index(target),)
        raise ValueError(
            f"The model has no class {target!r}. Its classes are {format_list(labels, 12)}."
        )

    @override
    def _compute_output_weights(self) -> np.ndarray | None:
        if self.class_weight is None:
            return None
        frequencies = expand_binary_scores(self.dataset_.target_scaler.center[None])[0]
        frequencies = frequencies * self._ensemble.class_factors
        return self._resolve_class_weights(self.classes_, frequencies)

    def _resolve_class_weights(self, classes: np.ndarray, frequencies: np.ndarray) -> np.ndarray:
        """Return the weight that `class_weight` gives each of the `classes`."""
        option = self.class_weight
        if isinstance(option, str) and option == "balanced":
            return 1 / frequencies
        if not isinstance(option, dict | None):
            raise ValueError(f"class_weight must be a dict, 'balanced' or None, not {option!r}.")
        weights_by_label = option or {}
        labels = classes.tolist()
        unknown_labels = [label for label in weights_by_label if label not in labels]
        # A fold of a cross-validation may lack a class, but then all of its classes have weights.
        if unknown_labels and set(labels) - set(weights_by_label):
            raise ValueError(
                f"class_weight names {unknown_labels[0]!r}, which is not a class of y."
            )
        weights = [weights_by_label.get(label, 1) for label in labels]
        return check_weights(weights, len(labels), "class_weight")

    def _build_rule(self, classes: np.ndarray) -> DecisionRule:
        return DecisionRule.from_options(classes, self.pos_label, self.threshold, self.costs)

    def _predict_probabilities(self, raw: np.ndarray, groups: Any) -> np.ndarray:
        probabilities = self._predict_parsed(raw, groups).value
        return apply_class_weights(probabilities, self._compute_output_weights())

    def _decide_classes(self, probabilities: np.ndarray) -> np.ndarray:
        return self.classes_[self.rule_.predict_class_indices(probabilities)]

    @support_partitions
    def _classify_rows(self, X: Any, *, groups: Any) -> tuple[Any, ...]:
        """Return the fields of `describe_rows` as a tuple, which partitions can concatenate."""
        rows = self._describe_parsed_rows(self._parse_rows(X), level=0.9, groups=groups)
        return rows.prediction, rows.probabilities, rows.far

    @apply_n_jobs
    def _describe_parsed_rows(self, raw: np.ndarray, level: float, groups: Any) -> RowDescription:
        probabilities = self._predict_probabilities(raw, groups)
        prediction = self._decide_classes(probabilities)
        return RowDescription(prediction, None, probabilities, self._find_far_rows(raw))
