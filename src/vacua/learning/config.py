"""The tuned constants of a fit, and `TrainingConfig`, which holds those that can be switched.

`benchmarks/ablation.py` measures the fields of `TrainingConfig`.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vacua.kernels import Gaussian, Kernel, Sobolev, Term
from vacua.likelihoods import Likelihood


class ParameterPrior(NamedTuple):
    """A parameter's `learning_rate`, and the standard deviation `std` of its normal prior."""

    learning_rate: float
    std: float


class ComponentInitializer(NamedTuple):
    """A component's initial `term`, and the initial `typical_distance` between two random rows."""

    term: Term
    typical_distance: float


class BatchComposition(NamedTuple):
    """How a batch is divided between neighbor groups and uniformly random rows.

    Attributes:
        neighbor_fraction: The fraction of the batch that is in neighbor groups.
        neighbor_group_size: The number of rows in each group.
        random_row_weight: The residual weight of the random rows. That of the others is 1.
    """

    neighbor_fraction: float
    neighbor_group_size: int
    random_row_weight: float


# Initial components.

SMOOTH_COMPONENT = ComponentInitializer(Term(Sobolev(2.5)), typical_distance=2.0)
# exp(−Σ|z_k − z′_k|) is a product over the columns, with axis-aligned kinks like those of trees.
PRODUCT_COMPONENT = ComponentInitializer(Term(Gaussian(), 0.3, power=1), typical_distance=0.7)
# At a long length scale that product is close to a sum over the columns: an additive model.
ADDITIVE_COMPONENT = ComponentInitializer(Term(Gaussian(), 2.0, power=1), typical_distance=0.2)
FINE_COMPONENT = ComponentInitializer(Term(Sobolev(0.5), 0.1), typical_distance=4.5)
# The distance applies to all columns except the one in which the scan detected a fine scale.
SCANNED_COMPONENT = ComponentInitializer(Term(Sobolev(1.5), 0.5), typical_distance=0.7)
# This Gaussian has the same curvature at 0 as the smooth component's profile.
MATCHED_GAUSSIAN = Gaussian(1 / 6)
WIDE_COMPONENT = ComponentInitializer(Term(MATCHED_GAUSSIAN), typical_distance=2.0)
INITIAL_NOISE_VARIANCE = 0.1
INITIAL_GROUP_VARIANCE = 0.1
# The distance between two unequal category codes: the RMS distance of two standardized numbers.
INITIAL_CATEGORY_DISTANCE = 2**0.5

# Columns.

# With more numeric columns, a full metric is replaced by a diagonal plus a low-rank one.
MAX_FULL_METRIC_COLUMNS = 48
# With more columns a table is wide: too wide to warp every column or to give each several scales.
MAX_NARROW_COLUMNS = 400
# The fine component whitens the standardized columns if their smallest eigenvalue is at most this.
MAX_COLLINEAR_EIGENVALUE = 0.3
WARP_KNOT_COUNT = 96
WARP_BASIS_SIZE = 6

# Priors. Those of weights, variances, scales and lengths apply to their logarithms.

WEIGHT_PRIOR = ParameterPrior(learning_rate=0.1, std=4.0)
NOISE_PRIOR = ParameterPrior(learning_rate=0.15, std=8.0)
GLOBAL_SCALE_PRIOR = ParameterPrior(learning_rate=0.07, std=3.0)
SPARSITY_PRIOR = ParameterPrior(learning_rate=0.03, std=1.0)
SCALE_PRIOR = ParameterPrior(learning_rate=0.1, std=1.2)
CATEGORY_SCALE_PRIOR = ParameterPrior(learning_rate=0.05, std=0.5)
WEAK_SCALE_PRIOR = ParameterPrior(learning_rate=0.1, std=3.0)
WEAK_MIXING_PRIOR = ParameterPrior(learning_rate=0.025, std=1.0)
DENSE_SCALE_PRIOR = ParameterPrior(learning_rate=0.1, std=1.0)
MIXING_PRIOR = ParameterPrior(learning_rate=0.025, std=0.5)
WARPED_MIXING_PRIOR = ParameterPrior(learning_rate=0.025, std=0.15)
LOW_RANK_PRIOR = ParameterPrior(learning_rate=0.04, std=0.5)
WIDE_SCALE_PRIOR = ParameterPrior(learning_rate=0.015, std=0.15)
WIDE_MIXING_PRIOR = ParameterPrior(learning_rate=0.003, std=0.03)
WIDE_LENGTH_PRIOR = ParameterPrior(learning_rate=0.05, std=0.5)
WARP_RANK_EXPONENT_PRIOR = ParameterPrior(learning_rate=0.05, std=0.5)
WARP_BASIS_PRIOR = ParameterPrior(learning_rate=0.05, std=0.7)
ROUGH_WARP_OFFSET_PRIOR = ParameterPrior(learning_rate=0.25, std=3.0)
SMOOTH_WARP_OFFSET_PRIOR = ParameterPrior(learning_rate=0.01, std=0.1)

# Batches.

BASE_BATCH_SIZE = 256
# A row with no neighbor in its batch has a far larger error than in the final model, and at full
# weight would bias the kernel toward rough profiles.
TRAINING_BATCHES = BatchComposition(
    neighbor_fraction=0.75, neighbor_group_size=32, random_row_weight=0.25
)
# Pruning is judged on more and smaller neighbor groups, which cover more of the sample.
VALIDATION_BATCHES = BatchComposition(
    neighbor_fraction=0.5, neighbor_group_size=16, random_row_weight=1.0
)

# The single-metric family, and kernels with a form that the user specifies.

INITIAL_FIT_STEPS = 50
REFINEMENT_STEPS = 70
GIVEN_KERNEL_STEPS = 150
MAX_LBFGS_EVALUATIONS = 80
MAX_DENSE_EVALUATIONS = 25
# Full-batch objectives treat blocks of rows as independent.
MAX_BLOCK_SIZE = 400
MAX_BLOCK_COUNT = 4
# Up to this many rows, L-BFGS runs to convergence on the whole sample in blocks.
MAX_FULL_BATCH_ROWS = 1200
# The penalty in nats per squared deviation of a dense metric's log scales from their mean.
DENSE_SCALE_PENALTY = 1.0
# An initial fit is refined if its score is within this many nats per row of the best.
REFINEMENT_MARGIN = 0.05
# The noise is low up to this leave-one-out mean squared error, relative to the target's variance.
MAX_LOW_NOISE_ERROR = 0.03
# The penalty in nats for the Gaussian profile, which has larger errors outside the training data.
GAUSSIAN_PROFILE_PENALTY = 6.0
# The minimum noise variance, as a fraction of k(x, x), if all targets are tied.
TIED_TARGET_JITTER = 0.01

# Feature construction.

# The encoder's feature types for the default kernel families.
DEFAULT_FEATURES = (
    "codes",
    "means",
    "factors",
    "words",
    "amounts",
    "imputation",
    "cycles",
    "holidays",
)
# The feature types for the paper's kernels, which take one-hot indicators instead of codes.
GIVEN_KERNEL_FEATURES = ("words",)

# Feature selection.

# The limit on the complexity penalty of all columns, as a fraction of their joint gain.
MAX_SELECTION_PENALTY_FRACTION = 0.3
# Columns whose gain lies in this range, in units of log n nats, are validated on held-out rows.
IMPORTANCE_VALIDATION_GAIN_RANGE = 0.3, 8.0
# The regression slopes of the target on such a column's effect that keep 0% and 100% of its gain.
IMPORTANCE_VALIDATION_SLOPE_RANGE = 0.5, 0.7
# With more rows, that validation would take as long as the fit.
MAX_IMPORTANCE_VALIDATION_ROWS = 2000


def should_try_single_metric(first: Kernel, n: int, d: int, likelihood: Likelihood) -> bool:
    """Return whether to fit the single-metric family on a large table.

    Args:
        first: The kernel of the multi-component family. If a product component has survived
            pruning, one smooth metric cannot compete.
        n: The number of rows.
        d: The number of columns.
        likelihood: The observation model. With tied targets, such as classes, the single-metric
            family helps only by selecting a few columns out of many.
    """
    if likelihood.has_tied_targets:
        return d > n / 50
    return all(component.term.power == 2 for component in first.components)


def compute_selection_threshold(n: float) -> float:
    """Return the significance below which no column is selected, for `n` independent rows.

    Significance is the association of the held-out predictions with y, in standard errors. The
    threshold corresponds to a gain of about log n nats, the penalty for one more column.
    """
    return float(np.sqrt(2 * np.log(np.clip(n, 20, 1000) / 1.4)))


def compute_constant_model_threshold(sample_size: float) -> float:
    """Return the significance below which the model is replaced by the constant.

    It is lower for a small held-out `sample_size`, at which a useful signal can go undetected.
    """
    return 1.3 * (1 - 30 / sample_size)


@dataclass(frozen=True)
class TrainingConfig:
    """The switchable parts of the default model, and the schedules that depend on the row count n.

    Attributes:
        families: The kernel families to stack: "flexible" is the multi-component family, and
            "plain" the single-metric one.
        components: The initial components of the multi-component family.
        features: The feature types that the encoder may construct.
        criterion: The multi-component family's objective on rows without groups.
        uses_warps: Whether the multi-component family warps its columns.
        adjusts_targets: Whether gross errors get no weight, and outputs stay within the support.
        tries_link: Whether a likelihood with a link may join least squares.
        extrapolates: Whether predictions beyond a column's range continue as validated.
        max_members: The limit on the number of members per family.
    """

    families: tuple[str, ...] = ("flexible", "plain")
    components: tuple[str, ...] = ("smooth", "product", "additive", "fine", "scanned")
    features: tuple[str, ...] = DEFAULT_FEATURES
    criterion: str = "loo"
    uses_warps: bool = True
    adjusts_targets: bool = True
    tries_link: bool = True
    extrapolates: bool = True
    max_members: int = 5

    def compute_fold_count(self, n: int) -> int:
        """Return the number of folds for `n` rows: at least 5, of 2,000 to 8,000 rows if possible.

        Within that range of sizes, there are 30 folds.
        """
        fold_size = np.clip(n / 30, 2000, 8000)
        return max(5, round(n / fold_size))

    def compute_member_count(self, n: int) -> int:
        """Return the number of folds on which each family learns a member, for `n` rows."""
        return int(np.clip(round(5 * (600 / n) ** 0.58), 1, self.max_members))

    def compute_batch_size(self, n: int) -> int:
        """Return the batch size for `n` rows, a multiple of 32.

        Larger batches are more informative, but pay off only if there is time for enough steps.
        """
        return 32 * round(BASE_BATCH_SIZE / 32 * np.clip(n / 7000, 1, 2))

    def compute_step_count(self, n: int, member_count: int) -> int:
        """Return the number of Adam steps for each of `member_count` members on `n` rows.

        Averaging members reduces the optimization noise, so each of several takes fewer steps.
        """
        single_member_work = max(54 * n**0.2 * (1 + n / 30_000) ** 0.5 * n / (n + 60), 60)
        work = single_member_work / member_count**0.45
        relative_batch_cost = (self.compute_batch_size(n) / BASE_BATCH_SIZE) ** 1.45
        return round(work / self.compute_batches_per_step(member_count) / relative_batch_cost)

    def compute_batches_per_step(self, member_count: int) -> int:
        """Return 2 if `member_count` is 1, so that two cores have work, and otherwise 1."""
        return 2 if member_count == 1 else 1

    def compute_prior_weight(self, n: int, d: int, likelihood: Likelihood) -> float:
        """Return the weight of the parameters' priors for `n` rows and `d` columns.

        The leave-one-out error on few rows is easy to overfit, so the weight grows below the
        `likelihood`'s `small_sample_size`. It does not for a wide table, whose priors are tight.
        """
        if d <= MAX_NARROW_COLUMNS:
            small_sample_factor = np.clip(likelihood.small_sample_size / n, 1, 12)
        else:
            small_sample_factor = 1
        return likelihood.prior_weight * small_sample_factor * min(1, 2500 / n) ** 0.5

    def compute_pruning_tolerance(self, n: int) -> float:
        """Return the fraction of the error that a component must save to be kept.

        It grows with the row count `n`, as does the cost of a component.
        """
        return 0.002 * (1 + n / 50_000)

    def compute_initial_fit_margin(self, n: int) -> float:
        """Return the excess log error up to which an initial fit on `n` rows is still refined."""
        return (300 / n) ** 2

    def compute_min_family_weight(self, n: int) -> float:
        """Return the stacking weight that justifies the cost of a second family on `n` rows."""
        return 0.1 + 0.4 * n / (n + 5000)
