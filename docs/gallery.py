"""Redraw the gallery's figures in docs/figures:  python docs/gallery.py [name ...]"""

import io
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from vacua import Problem, find_vacua, theory
from vacua.datasets import ripple
from vacua.theory import NormalMixture, Population

SIGMA_LABEL = "Σ"
RELATIVE_VALUE_LABEL = "J / E|Y|²"


def create_figure(column_count=2):
    """Return a figure and its row of `column_count` axes."""
    figure = Figure(figsize=(9, 3.3), layout="constrained")
    return figure, figure.subplots(1, column_count)


def make_cluster_population(means, stds, lam, has_sine=False, nodes=None):
    """Return normal clusters with a ripple in each, or with sin x in place of the first ripple."""

    def compute_target(X):
        ripples = ripple((X - means) / stds)
        if has_sine:
            return np.sin(X[:, 0]) + ripples[:, 1:].sum(axis=1)
        return ripples.sum(axis=1)

    return Population(NormalMixture(means, np.square(stds)), compute_target, lam=lam, nodes=nodes)


def plot_landscape(ax, population, min_sigma, max_sigma, label=None):
    """Plot J against a scalar Σ with a marker at each vacuum, and return the vacua's sorted Σ."""
    Q = population.second_moment
    fixed_population = population.fixed()
    sigmas = np.geomspace(min_sigma, max_sigma, 120)
    values = [fixed_population.value(sigma) / Q for sigma in sigmas]
    (line,) = ax.semilogx(sigmas, values, label=label)

    vacua = sorted(find_vacua(population), key=lambda vacuum: vacuum.sigma.item())
    vacuum_sigmas = [vacuum.sigma.item() for vacuum in vacua]
    ax.plot(vacuum_sigmas, [vacuum.value / Q for vacuum in vacua], "o", color=line.get_color())
    ax.set(xlabel=SIGMA_LABEL, ylabel=RELATIVE_VALUE_LABEL)
    return vacuum_sigmas


def plot_fits(ax, population, center, radius, functions):
    """Plot Y and the `functions`, a mapping from labels, on the interval `center` ± `radius`."""
    x = center + radius * np.linspace(-1, 1, 400)[:, None]
    ax.plot(x, population.function(x), color="0.8", linewidth=5, label="Y")
    for label, F in functions.items():
        ax.plot(x, F(x), label=label)
    ax.set(xlabel="x")
    ax.locator_params(nbins=4)


def draw_example_1_1():
    figure, (left, right) = create_figure()
    for std in (100, 1, 0.01):
        law = NormalMixture([0], std**2)
        population = Population(law, lambda X, std=std: np.sin(X / std), lam=0.01)
        plot_landscape(left, population, 1e-8, 1e8, f"σ = {std:g}")
    left.legend(loc="upper center", ncols=3, columnspacing=1)
    left.set_ylim(0, 0.6)

    sizes = np.array([25, 50, 100, 200, 400, 800])
    result = theory.convergence(population, np.geomspace(1e3, 1e5, 5), sizes, repeats=12)
    for label, errors in [("J", result.value), ("F", result.minimizer), ("DJ", result.gradient)]:
        mean_errors = errors.mean(axis=1)
        right.loglog(sizes, mean_errors / mean_errors[0], "o-", label=label)
    right.loglog(sizes, (25 / sizes) ** 0.5, "k:", label="1/√n")
    right.minorticks_off()
    right.set_xticks(sizes, sizes)
    right.set_yticks([1, 0.5, 0.2], [1, 0.5, 0.2])
    right.set(xlabel="sample size n", ylabel="error, relative to n = 25")
    right.legend()
    return figure


def draw_example_1_2():
    figure, (left, middle, right) = create_figure(3)
    for std in (0.01, 0.001):
        population = make_cluster_population([0, 1, -1], [1, std, std], lam=0.01, has_sine=True)
        sigmas = plot_landscape(left, population, 1e-3, 1e8, f"σ = {std:g}")
    left.legend()

    def fit_minimizers(sigmas):
        return {f"Σ = {sigma:.2g}": population.minimizer(sigma) for sigma in sigmas}

    plot_fits(middle, population, center=0, radius=3, functions=fit_minimizers(sigmas[:1]))
    plot_fits(right, population, center=1, radius=0.003, functions=fit_minimizers(sigmas))
    middle.legend()
    right.legend(loc="upper left", fontsize="x-small")
    return figure


def draw_example_1_3():
    figure, (left, right) = create_figure()
    means = [0, 5, -5]
    stds = [1, 0.03, 0.001]
    for lam in (0.1, 0.01, 0.0001):
        plot_landscape(left, make_cluster_population(means, stds, lam), 1e-2, 1e10, f"λ = {lam:g}")
    left.legend()

    population = make_cluster_population(means, stds, lam=0.1)
    sigmas = np.geomspace(1e-2, 1e10, 80)
    for n, color in [(30, "C3"), (300, "C4")]:
        sample = population.sample(n)
        values = [sample.value(sigma) / sample.second_moment for sigma in sigmas]
        right.semilogx(sigmas, values, "--", color=color, label=f"sample, n = {n}")
    plot_landscape(right, population, 1e-2, 1e10, "population, λ = 0.1")
    right.legend()
    return figure


def draw_example_1_4():
    figure, (left, right) = create_figure()
    law = NormalMixture(np.zeros((1, 4)), 1)
    population = Population(law, lambda X: np.sin(X[:, 0] + X[:, 1]), lam=0.03, nodes=512)
    vacuum = find_vacua(population)[0]
    max_entry = vacuum.sigma.max()
    image = left.imshow(vacuum.sigma, cmap="RdBu_r", vmin=-max_entry, vmax=max_entry)
    column_names = ["x₁", "x₂", "x₃", "x₄"]
    left.set(title=f"Σ at the vacuum, of rank {vacuum.rank}")
    left.set_xticks(range(4), column_names)
    left.set_yticks(range(4), column_names)
    figure.colorbar(image)

    Q = population.second_moment
    traces = np.geomspace(1e-3, 1e2, 30)
    for label, direction in [("along I", np.eye(4)), ("along the vacuum", vacuum.sigma)]:
        values = [population.value(trace * direction / np.trace(direction)) / Q for trace in traces]
        right.semilogx(traces, values, label=label)
    right.set(xlabel="trace of Σ", ylabel=RELATIVE_VALUE_LABEL)
    right.legend(loc="upper center")
    return figure


def draw_example_3_16():
    figure, (left, middle, right) = create_figure(3)
    for lam in (0.1, 0.01):
        population = make_cluster_population([0, 0], [1, 0.01], lam, has_sine=True)
        sigmas = plot_landscape(left, population, 1e-2, 1e7, f"λ = {lam:g}")
    left.legend()

    partition_fit = theory.fit_partition(
        population, population.law.memberships, lambda part: find_vacua(part)[0].sigma
    )
    functions = {"one Σ": population.minimizer(sigmas[0]), "partition": partition_fit}
    plot_fits(middle, population, center=0, radius=3, functions=functions)
    plot_fits(right, population, center=0, radius=0.03, functions=functions)
    middle.legend()
    return figure


def draw_boundary_vacuum():
    figure, (left, right) = create_figure()
    law = NormalMixture([[0, 0]], 1)
    population = Population(law, lambda X: np.sin(X[:, 0]), lam=0.05, nodes=300)
    vacuum = find_vacua(population)[0]
    Q = population.second_moment
    sigma_11 = np.linspace(0.05, 2, 24)
    sigma_22 = np.linspace(0, 1, 16)
    values = [[population.value([first, second]) / Q for first in sigma_11] for second in sigma_22]
    figure.colorbar(left.contourf(sigma_11, sigma_22, values, 12))
    left.plot(vacuum.sigma[0, 0], vacuum.sigma[1, 1], "o", color="red", clip_on=False)
    left.set(title=RELATIVE_VALUE_LABEL, xlabel="Σ₁₁", ylabel="Σ₂₂")

    inward_values = [population.value(vacuum.sigma + np.diag([0, step])) / Q for step in sigma_22]
    right.plot(sigma_22, inward_values, label="J")
    derivative = population.gradient(vacuum.sigma)[1, 1]
    tangent_steps = sigma_22[:7]
    tangent_values = (vacuum.value + derivative * tangent_steps) / Q
    right.plot(tangent_steps, tangent_values, "k:", label="first variation (34)")
    right.set(xlabel="Σ₂₂, moving in from the vacuum", ylabel=RELATIVE_VALUE_LABEL)
    right.legend()
    return figure


def draw_vacuum_at_infinity():
    figure, axes = create_figure()
    sigmas = np.linspace(0.5, 6, 100)
    for ax, y in zip(axes, ([1, -1], [1, 1]), strict=True):
        problem = Problem([0, 1], y, lam=0.1)
        limit = problem.value_at_infinity()
        alpha = problem.minimizer(1e4).alpha
        expansion = limit - problem.lam * alpha.prod() * np.exp(-sigmas)
        ax.plot(sigmas, [problem.value(sigma) for sigma in sigmas], label="J")
        ax.plot(sigmas, expansion, "--", label="Corollary 5.9")
        ax.axhline(limit, color="k", linestyle=":", label="limit (44)")
        title = f"y = ({y[0]}, {y[1]}): the vacuum's kind is “{find_vacua(problem)[0].kind}”"
        ax.set(xlabel=SIGMA_LABEL, ylabel="J", title=title)
    axes[0].legend()
    return figure


def draw_decoupling():
    figure, (left, right) = create_figure()
    X, _ = NormalMixture([0], 0.1).sample(200)
    offsets = X[:, 0]
    labels = np.arange(200) % 2
    distances = np.linspace(0.5, 5, 28)
    energy_bounds = []
    value_bounds = []
    for distance in distances:
        problem = Problem(offsets + distance * labels, 1 + offsets)
        _, _, energy_bound, value_bound = theory.Decoupling(problem, 1, labels).bounds()
        energy_bounds.append(energy_bound)
        value_bounds.append(value_bound)

    def plot_bounds(ax, bounds, quantity_label, bound_label):
        ax.semilogy(distances, [bound.quantity for bound in bounds], label=quantity_label)
        ax.semilogy(distances, [bound.bound for bound in bounds], "--", label=bound_label)

    plot_bounds(left, energy_bounds, "λ‖f − f̃‖² + E|f − f̃|²", "Corollary 6.11")
    plot_bounds(right, value_bounds, "|J − ΣJᵢ|", "Theorem 6.12, corrected")
    printed_bounds = [2 * bound.bound for bound in energy_bounds]  # 2QS/λ²
    right.semilogy(distances, printed_bounds, ":", color="C3", label="Theorem 6.12, as printed")
    for ax in (left, right):
        ax.set(xlabel="distance between the clusters")
        ax.legend()
    return figure


def draw_theorem_7_8():
    figure, (left, right) = create_figure()

    def make_population(ratio, nodes=None):
        stds = ratio ** -np.arange(3.0)
        return make_cluster_population([0, 12, -12], stds, lam=0.1, nodes=nodes)

    for ratio in (3, 10, 100):
        plot_landscape(left, make_population(ratio), 1e-2, 1e10, f"ratio {ratio}")
    left.legend()

    for ratio in np.geomspace(1.5, 100, 14):
        sigmas = [vacuum.sigma.item() for vacuum in find_vacua(make_population(ratio, nodes=200))]
        right.loglog([ratio] * len(sigmas), sigmas, "o", color="C0")
    ratio_range = np.array([1.5, 100])
    inverse_variances = ratio_range[:, None] ** [0, 2, 4]
    right.loglog(ratio_range, inverse_variances, "k:", label=["1/σᵢ²", None, None])
    right.set(xlabel="ratio of each scale to the next", ylabel="Σ at the vacua")
    right.legend()
    return figure


FIGURES = {
    "example_1_1": draw_example_1_1,
    "example_1_2": draw_example_1_2,
    "example_1_3": draw_example_1_3,
    "example_1_4": draw_example_1_4,
    "example_3_16": draw_example_3_16,
    "boundary": draw_boundary_vacuum,
    "infinity": draw_vacuum_at_infinity,
    "decoupling": draw_decoupling,
    "theorem_7_8": draw_theorem_7_8,
}


def save_figure(figure, path):
    """Write `figure` to `path` as a PNG with a palette, which is a third of the size."""
    buffer = io.BytesIO()
    figure.savefig(buffer, dpi=100)
    image = Image.open(buffer).convert("RGB").quantize(96, Image.Quantize.FASTOCTREE)
    image.save(path, optimize=True)


def main():
    output_directory = Path(__file__).parent / "figures"
    output_directory.mkdir(exist_ok=True)
    for name in sys.argv[1:] or FIGURES:
        path = output_directory / f"{name}.png"
        save_figure(FIGURES[name](), path)
        print(path)


if __name__ == "__main__":
    main()
