"""Linear solvers for (K + diag(ridge)) α = y, and the posterior that they compute."""

from vacua.solvers.base import ConvergenceError, ExactSolver, LinearSolver, Solution
from vacua.solvers.choice import SOLVERS, choose_solver
from vacua.solvers.cholesky import Cholesky
from vacua.solvers.conjugate_gradients import ConjugateGradients
from vacua.solvers.expansion import Expansion
from vacua.solvers.hyperparameters import Hyperparameters
from vacua.solvers.local_experts import LocalExperts
from vacua.solvers.nystrom import Nystrom
from vacua.solvers.posterior import Posterior
from vacua.solvers.solver import Solver

__all__ = [
    "SOLVERS",
    "Cholesky",
    "ConjugateGradients",
    "ConvergenceError",
    "ExactSolver",
    "Expansion",
    "Hyperparameters",
    "LinearSolver",
    "LocalExperts",
    "Nystrom",
    "Posterior",
    "Solution",
    "Solver",
    "choose_solver",
]
