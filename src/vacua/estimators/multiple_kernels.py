"""The regressor for multiple kernel learning, which learns only the weights of given kernels."""

from collections.abc import Iterator
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from vacua.additive.kernel_dictionary import DictionaryKernel, KernelDictionary
from vacua.ensemble.dataset import Dataset
from vacua.ensemble.ensemble import Ensemble
from vacua.estimators.regressor import KernelLearningRegressor
from vacua.estimators.validation import check_profiles
from vacua.kernels import Gaussian, Profile, Sobolev
from vacua.learning.budget import Budget
from vacua.learning.sample import KernelFamily, TrainingContext
from vacua.preprocessing.encoder import Encoder
from vacua.solvers import Hyperparameters

_DEFAULT_PROFILES = (Gaussian(0.05), Gaussian(0.4), Gaussian(3.0), Sobolev(0.5))
_MAX_SINGLE_COLUMN_GROUPS = 50  # with more columns, the default has only the group of all columns


class MultipleKernelRegressor(KernelLearningRegressor):
    """Multiple kernel learning, with one kernel for each group of columns and each profile.

    A kernel is 𝒦(r), where r is the mean squared difference over its group's standardized columns.

    Args:
        kernel: A profile or a list of profiles. By default, three Gaussians and `Sobolev(0.5)`.
        columns: The column groups: "all" for one group of all columns, "each" for one group per
            column, or a list of lists of column names or indices. By default "all", and also "each"
            for up to 50 columns.
        p: The weights satisfy ‖η‖_p = 1. At 1, the simplex, many of them become zero.
        lam: The paper's λ. By default it is selected, and each kernel is scaled by its complexity.
        solver: "auto", or a key of `vacua.solvers.SOLVERS`.
        random_state: The seed of all random draws. None draws it from NumPy's global state.
        n_jobs: The maximum number of threads. None and -1 mean all cores, and -2 all but one.

    Attributes:
        eta_: The weight of each kernel, group by group. `kernel_weights_` describes the kernels.
        objective_: J for the standardized target.
        duality_gap_: No other weights give less than `objective_` − `duality_gap_`.
    """

    eta_: np.ndarray
    objective_: float
    duality_gap_: float
    _kernels_: dict[str, Any]
    time_budget = None

    def __init__(
        self,
        kernel: Profile | list[Profile] | None = None,
        columns: str | list[Any] | None = None,
        p: float = 1,
        lam: float | None = None,
        solver: str = "auto",
        random_state: Any = 0,
        n_jobs: int | None = None,
    ) -> None:
        self.kernel = kernel
        self.columns = columns
        self.p = p
        self.lam = lam
        self.solver = solver
        self.random_state = random_state
        self.n_jobs = n_jobs

    @property
    def kernel_weights_(self) -> pd.DataFrame:
        """A frame with the `columns`, `profile`, `scale` and `eta` of each kernel, one per row.

        The model's kernel is Σ eta · scale · 𝒦.
        """
        self._require_fitted()
        return pd.DataFrame(self._kernels_).assign(eta=self.eta_)

    def _uses_default_families(self) -> bool:
        return False

    def _list_kernels(self, encoder: Encoder) -> list[tuple[list[int], Profile]]:
        """Return the column indices and the profile of each kernel."""
        profiles = check_profiles(_DEFAULT_PROFILES if self.kernel is None else self.kernel)
        groups = _resolve_column_groups(self.columns, [column.name for column in encoder.columns])
        return [(group, profile) for group in groups for profile in profiles]

    def _build_dictionary(self, dataset: Dataset, encoder: Encoder) -> KernelDictionary:
        return KernelDictionary.from_column_groups(
            self._list_kernels(encoder), dataset.sample.source_columns, self.p, self._check_lam()
        )

    def _build_families(self, dataset: Dataset, encoder: Encoder) -> dict[str, KernelFamily]:
        dictionary = self._build_dictionary(dataset, encoder)

        def learn_kernel(context: TrainingContext) -> Iterator[Hyperparameters]:
            yield dictionary.learn_kernel(context)

        return {"given": learn_kernel}

    def _describe_fit(self, ensemble: Ensemble) -> dict[str, Any]:
        kernel = ensemble.members[0].kernel
        if isinstance(kernel, DictionaryKernel):
            weights = kernel.weights
        else:  # the fit is the constant model, which learns no kernel
            dictionary = self._build_dictionary(ensemble.dataset, ensemble.encoder)
            weights = dictionary.fit_weights(ensemble.dataset.sample, Budget())
        names = [column.name for column in ensemble.encoder.columns]
        kernels = self._list_kernels(ensemble.encoder)
        return {
            "_kernels_": {
                "columns": [tuple(names[j] for j in group) for group, _ in kernels],
                "profile": [repr(profile) for _, profile in kernels],
                "scale": weights.scales,
            },
            "eta_": weights.eta,
            "objective_": weights.objective,
            "duality_gap_": weights.duality_gap,
        }


def _resolve_column_groups(columns: Any, names: list[str]) -> list[list[int]]:
    """Return the groups that the `columns` option describes, as indices into `names`."""
    joint_group = list(range(len(names)))
    single_groups = [[j] for j in joint_group]
    if columns is None:
        if 1 < len(names) <= _MAX_SINGLE_COLUMN_GROUPS:
            return [joint_group, *single_groups]
        return [joint_group]
    if isinstance(columns, str) and columns in ("all", "each"):
        return [joint_group] if columns == "all" else single_groups
    if not isinstance(columns, list | tuple):
        raise ValueError(
            f"columns must be None, 'all', 'each' or a list of groups, not {columns!r}."
        )

    indices: dict[Any, int] = {key: j for j, name in enumerate(names) for key in (j, name)}
    groups = []
    for group in columns:
        keys = list(group) if np.ndim(group) else [group]
        if not keys:
            raise ValueError("columns contains an empty group.")
        for key in keys:
            if not isinstance(key, str | Integral) or key not in indices:
                raise ValueError(f"columns contains {key!r}, which is not a column of X.")
        groups.append([indices[key] for key in keys])
    return groups
