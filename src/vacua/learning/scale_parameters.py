"""The trainable parameters of a component's column scales."""

import numpy as np

from vacua.learning import config
from vacua.learning.config import ParameterPrior
from vacua.learning.parameters import Parameter


class ScaleParameters:
    """A hierarchical parameterization of the column scales s.

    For column k of variable v,

        log s[k] = log_initial_scales[k] + log_global_scale + sparsity_coefficient · sparsity[k]
                   + log_variable_scales[v] + log_category_scales[k]

    The last term applies only to variables with several columns. The shared terms pool the evidence
    of all columns, so they can move when no single column has enough.

    Args:
        initial_scales: The initial s, before the sparsity term, (m,).
        source_columns: The input variable from which each column was encoded, (m,).
        variable_prior: The prior of `log_variable_scales`. With None, only `log_global_scale` is
            trainable.
        sparsity: Each column's `TrainingSample.sparsity`, (m,). The default is 0.
        sparsity_coefficient: The initial coefficient of `sparsity`.
    """

    def __init__(
        self,
        initial_scales: np.ndarray,
        source_columns: np.ndarray,
        variable_prior: ParameterPrior | None,
        sparsity: np.ndarray | None = None,
        sparsity_coefficient: float = 0.0,
    ) -> None:
        column_count = len(source_columns)
        self.log_initial_scales = np.log(initial_scales)
        self.sparsity = np.zeros(column_count) if sparsity is None else sparsity
        _, self.variable_indices = np.unique(source_columns, return_inverse=True)
        columns_per_variable = np.bincount(self.variable_indices)
        self.category_mask = (columns_per_variable[self.variable_indices] > 1).astype(float)

        self.log_global_scale = Parameter(0.0, config.GLOBAL_SCALE_PRIOR)
        self.sparsity_coefficient = Parameter(sparsity_coefficient, config.SPARSITY_PRIOR)
        self.log_variable_scales = Parameter(
            np.zeros(len(columns_per_variable)), variable_prior or config.SCALE_PRIOR
        )
        self.log_category_scales = Parameter(np.zeros(column_count), config.CATEGORY_SCALE_PRIOR)

        self.parameters = [self.log_global_scale]
        if variable_prior is not None:
            self.parameters += [
                self.log_variable_scales,
                self.sparsity_coefficient,
                self.log_category_scales,
            ]
