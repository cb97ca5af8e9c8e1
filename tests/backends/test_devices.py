"""The PyTorch backend against the CPU's: on PyTorch's CPU device, interpreted, and on any GPU."""

import os
import subprocess
import sys

import closed_forms
import numpy as np
import pytest

import vacua
from vacua import KernelLearningClassifier, KernelLearningRegressor, Problem, backends
from vacua.backends import Points, devices, to_host
from vacua.backends.batch_step import BatchStep, run_steps
from vacua.backends.cpu import neighbor_loops, pair_loops
from vacua.kernels import Component, Gaussian, Kernel, RationalQuadratic, Sobolev, Term
from vacua.learning.budget import Budget
from vacua.learning.components import TrainableComponent
from vacua.learning.config import ComponentInitializer, TrainingConfig
from vacua.learning.objectives import OBJECTIVES
from vacua.learning.sample import TrainingContext, TrainingSample
from vacua.learning.trainer import KernelTrainer
from vacua.likelihoods import (
    BernoulliLikelihood,
    ClassIndicatorLikelihood,
    GaussianLikelihood,
    SoftmaxLikelihood,
)
from vacua.solvers import Cholesky, Solver

torch = pytest.importorskip("torch")

CLOSED_FORM_TERMS = [
    Term(Sobolev(2.5), 0.7),
    Term(Gaussian(0.6), 0.2, power=1, codes=2),
    Term(Sobolev(0.5), 0.4, power=2, codes=3),
]
TABULATED_TERMS = [Term(RationalQuadratic(1.3), 0.5), Term(Sobolev(1.2), 2.0)]


@pytest.fixture(params=["torch-cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    return request.param


def make_point_sets(terms, dtype, n=70, m=300):
    """Return sets of `n` and `m` points that have five in common, so that r = 0 occurs."""
    rng = np.random.default_rng(0)
    features = [rng.normal(size=(n + m - 5, 2 + 3 * k)) / 2 for k in range(len(terms))]
    for term, z in zip(terms, features, strict=True):
        z[:, : term.codes] = z[:, : term.codes].round()
        z[:, term.codes : 2 * term.codes] = rng.random(term.codes)
    points = Points(terms, features, dtype)
    return points[:n], points[n - 5 :]


def run_every_operation(a, b):
    """Return the result of each operation of the current backend, by name and on the host."""
    rng = np.random.default_rng(1)
    W = rng.normal(size=(len(a), len(b)))
    two_vectors = rng.normal(size=(len(b), 2))
    six_vectors = rng.normal(size=(len(b), 6))
    weights = rng.random(len(a))
    targets = rng.normal(size=(len(a), 2))
    gradients = backends.compute_feature_gradients(a, b, W.__getitem__)
    outer_weights = backends.make_outer_weights(targets, two_vectors)
    factor = backends.compute_cholesky(backends.compute_lower_gram(b, 0.5))
    landmark_factor = backends.compute_cholesky(backends.compute_lower_gram(b[:9], 0.5))
    whitened = backends.compute_whitened_gram(b, b[:9], landmark_factor)
    noisy_points = b, whitened, np.full(len(b), 0.5)
    preceding = np.sort(backends.GramOperator(b).find_preceding_neighbors(4))
    regression = backends.regress_on_neighbors(noisy_points, noisy_points, preceding)
    results = {
        "gram": backends.compute_gram(a, b),
        "gram derivative": backends.compute_gram(a, b, order=1),
        "one vector": backends.multiply_gram(a, b, two_vectors[:, :1]),
        "two vectors": backends.multiply_gram(a, b, two_vectors),
        "six vectors": backends.multiply_gram(a, b, six_vectors),
        "no rows": backends.multiply_gram(a[:0], b, two_vectors),
        "normal product": backends.compute_normal_product(a, b, two_vectors, weights, targets),
        "operator": backends.GramOperator(b, 1e6) @ two_vectors,
        "gradients": np.hstack([to_host(gradient) for gradient in gradients]),
        "outer weights": backends.compute_feature_gradients(a, b, outer_weights)[1],
        "neighbors": np.sort(backends.find_nearest_neighbors(a, b, 5)),
        "missing neighbors": np.sort(backends.find_nearest_neighbors(a, b[:3], 5)),
        "preceding neighbors": preceding,
        "regression": np.column_stack(regression),
        "factor": np.array(to_host(factor)),
        "forward solve": backends.solve_triangular(factor, W.astype(a.dtype)),
        "backward solve": backends.solve_triangular(factor, W.astype(a.dtype), transpose=True),
        "Cholesky solve": backends.solve_cholesky(factor, six_vectors),
        "whitened gram": whitened,
        "tall product": backends.multiply_tall_matrix(whitened, six_vectors[:9]),
        "transposed product": backends.multiply_tall_matrix(whitened, six_vectors, transpose=True),
        "inverse diagonal": backends.compute_inverse_diagonal(factor),
        "inverse": backends.invert_cholesky(factor, symmetric=True),
    }
    return {name: to_host(result) for name, result in results.items()}


def assert_backends_agree(terms, dtype, device="torch-cpu", **sizes):
    expected_results = run_every_operation(*make_point_sets(terms, dtype, **sizes))
    with backends.use_device(device):
        actual_results = run_every_operation(*make_point_sets(terms, dtype, **sizes))
    for name, expected in expected_results.items():
        tolerance = 2000 * np.finfo(dtype).eps * np.abs(expected).max(initial=0)
        np.testing.assert_allclose(
            actual_results[name], expected, atol=tolerance, err_msg=name, strict=True
        )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("terms", [CLOSED_FORM_TERMS, TABULATED_TERMS])
def test_every_operation_agrees_with_the_cpu_backend(terms, dtype, device):
    assert_backends_agree(terms, dtype, device)


@pytest.mark.parametrize("profile", closed_forms.PROFILES.values(), ids=closed_forms.PROFILES)
def test_custom_closed_forms_match_the_dense_formula(profile, device):
    with backends.use_device(device):
        closed_forms.assert_matches_dense_formula(profile)


def run_script(script, **environment):
    process = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr


def test_triton_kernels_agree_under_the_interpreter():
    pytest.importorskip("triton")
    script = f"""
import runpy, sys
from unittest.mock import Mock

sys.path.append({os.path.dirname(closed_forms.__file__)!r})
tests = runpy.run_path({__file__!r})
kernels = tests["backends"].open_device("torch-cpu").fused_kernels
kernels._launch_kernel = Mock(wraps=kernels._launch_kernel)
# With these limits, one program sums over several runs.
kernels._TARGET_PROGRAM_COUNT = 2
kernels._TILES_PER_RUN = kernels.tl.constexpr(2)
tests["assert_backends_agree"](tests["CLOSED_FORM_TERMS"], "f4", n=7, m=21)
tests["assert_backends_agree"](tests["TABULATED_TERMS"], "f8", n=7, m=21)
with tests["backends"].use_device("torch-cpu"):
    for profile in tests["closed_forms"].PROFILES.values():
        tests["closed_forms"].assert_matches_dense_formula(profile)
launched = {{call.args[0] for call in kernels._launch_kernel.call_args_list}}
assert launched == {{kernels.fill_gram_kernel, kernels.multiply_gram_kernel}}
"""
    run_script(script, TRITON_INTERPRET="1")


@pytest.mark.parametrize(
    ("name", "float_type"), [("fill_gram_kernel", "fp64"), ("multiply_gram_kernel", "fp32")]
)
def test_triton_kernels_compile_for_an_h100(name, float_type):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from vacua.backends.torch import triton_products

    kernel = getattr(triton_products, name)
    types = dict.fromkeys(("n", "m", "a_stride", "b_stride", "term_count"), "i32")
    types |= {"layout": "*i64", "tables": "*fp64", "out": "*fp64", "HAS_TABLES": "constexpr"}
    signature = {argument: types.get(argument, f"*{float_type}") for argument in kernel.arg_names}
    source = triton.compiler.ASTSource(kernel, signature, {"HAS_TABLES": float_type == "fp64"})
    compiled = triton.compile(source, GPUTarget("cuda", 90, 32), {"enable_fp_fusion": True})
    assert compiled.asm["cubin"]


def make_table(row_count):
    rng = np.random.default_rng(0)
    X = rng.random((row_count, 3))
    return X, np.sin(5 * X[:, 0]) * X[:, 1] + 0.05 * rng.normal(size=row_count)


def disable_cpu_loops(monkeypatch):
    """Make any pairwise operation fail if it falls back to the host."""
    for name in (
        "fill_gram",
        "add_gram_product",
        "add_symmetric_strip_product",
        "add_feature_gradients",
        "add_symmetric_feature_gradients",
    ):
        monkeypatch.setattr(pair_loops, name, None)
    for name in ("search_neighbors", "regress_on_neighbors"):
        monkeypatch.setattr(neighbor_loops, name, None)


@pytest.mark.parametrize("solver", ["cholesky", "cg"])
def test_problem_runs_on_the_device(solver, device, monkeypatch):
    X, y = make_table(400)

    def evaluate_problem(problem):
        return [problem.value(2.0), problem.gradient(2.0), problem.minimizer(2.0)(X[:9])]

    cpu_problem = Problem(X, y, Sobolev(1.5), lam=0.01)
    expected_results = evaluate_problem(cpu_problem)
    disable_cpu_loops(monkeypatch)
    actual_results = evaluate_problem(cpu_problem.replace(solver=solver, device=device))
    for actual, expected in zip(actual_results, expected_results, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-7, atol=1e-12)


@pytest.mark.parametrize("objective", OBJECTIVES.values(), ids=OBJECTIVES)
@pytest.mark.parametrize("likelihood", [GaussianLikelihood(), ClassIndicatorLikelihood()])
def test_replayed_steps_use_each_new_batch(objective, likelihood, device):
    X, y = make_table(200)
    X = np.column_stack([X, np.arange(200) % 3])
    y = np.column_stack([y, y**2])
    sample = TrainingSample(X, y, 1 + X[:, 0], np.arange(4), categorical_columns=np.array([3]))

    def compute_losses_and_gradients():
        components = [
            TrainableComponent.create_diagonal(sample, ComponentInitializer(term, 2.0))
            for term in [*CLOSED_FORM_TERMS[:2], TABULATED_TERMS[0]]
        ]
        context = TrainingContext(sample, None, 200, 0, Budget(), TrainingConfig(), likelihood)
        trainer = KernelTrainer(context, components, objective, jitter=1e-9, noise=1e-4)
        results = []
        for batches in np.arange(200).reshape(4, 2, 25):
            results.append(trainer.evaluate_objective(batches, 200))
            results.extend(trainer.parameter_vector.gradient)
            trainer.parameter_vector.value -= 0.05
        return results

    expected = compute_losses_and_gradients()
    with backends.use_device(device):
        np.testing.assert_allclose(compute_losses_and_gradients(), expected, rtol=1e-3, atol=1e-5)


def make_batch_step(row_count=70):
    points = make_point_sets(CLOSED_FORM_TERMS, np.float32, n=row_count)[0]
    feature_gradients = np.zeros(points.tiles.shape[1:], np.float32)
    step = BatchStep(OBJECTIVES["evidence"], False, points, 1, feature_gradients)
    step.y[:] = 1
    step.ridge[:] = 1
    return step


def test_step_ignores_the_programs_default_device_dtype_and_autocast(device, monkeypatch):
    expected = make_batch_step(row_count=20)
    run_steps([expected])
    actual = make_batch_step(row_count=20)
    monkeypatch.setattr(devices, "_open_torch_backend", devices._open_torch_backend.__wrapped__)
    torch.set_default_dtype(torch.bfloat16)
    try:
        autocast = torch.autocast(device.removeprefix("torch-"))
        with torch.device("meta"), autocast, backends.use_device(device):
            run_steps([actual])
    finally:
        torch.set_default_dtype(torch.float32)
    np.testing.assert_allclose(actual.loss, expected.loss, rtol=1e-5)
    np.testing.assert_allclose(actual.term_sums, expected.term_sums, rtol=1e-4)


def test_replayed_step_raises_on_an_indefinite_matrix_and_recovers(device):
    step = make_batch_step()

    def compute_loss(ridge):
        step.ridge[:] = ridge
        run_steps([step])
        return step.loss.item()

    with backends.use_device(device):
        initial_loss = compute_loss(1.0)
        with pytest.raises(np.linalg.LinAlgError, match="not positive definite"):
            compute_loss(-1.0)
        assert compute_loss(1.0) == initial_loss


@pytest.mark.parametrize("solver", ["cholesky", "cg", "nystrom", "clusters"])
def test_every_solver_gives_the_same_model_on_the_device(solver, device):
    X, y = make_table(2200 if solver == "clusters" else 500)
    options = {"metric": np.eye(3) * 40, "kernel": Sobolev(0.5), "lam": 1e-4, "solver": solver}
    cpu_model = KernelLearningRegressor(**options, device="cpu").fit(X, y)
    device_model = KernelLearningRegressor(**options, device=device).fit(X, y)
    for method in ("predict", "predict_interval", "predict_gradient"):
        actual = getattr(device_model, method)(X[:50] + 0.01)
        expected = getattr(cpu_model, method)(X[:50] + 0.01)
        np.testing.assert_allclose(actual, expected, atol=0.01 * np.abs(expected).max())


@pytest.mark.usefixtures("short_training")
@pytest.mark.parametrize("loss", ["poisson", "tweedie", "gamma"])
def test_every_log_link_gives_the_same_model_on_the_device(loss, device):
    X, y = make_table(150)
    options = {"metric": np.eye(3), "kernel": Sobolev(1.5), "lam": 1e-3, "loss": loss}
    expected, actual = (
        KernelLearningRegressor(**options, device=name).fit(X, np.exp(y)).predict(X + 0.01)
        for name in ("cpu", device)
    )
    np.testing.assert_allclose(actual, expected, rtol=0.01)


@pytest.mark.parametrize(
    ("likelihood", "classes"), [(BernoulliLikelihood(), [2]), (SoftmaxLikelihood(), [0, 1, 2])]
)
def test_every_logit_link_gives_the_same_posterior_on_the_device(likelihood, classes, device):
    X, y = make_table(150)
    indicators = np.eye(3)[np.digitize(y, [-0.2, 0.2])][:, classes]
    rows = TrainingSample(X, indicators, np.ones(150), np.arange(3))
    kernel = Kernel((Component(Term(Sobolev(1.5), 4.0), np.full(3, 3.0), np.zeros((0, 3))),))
    expected = Solver(Cholesky).condition(kernel, likelihood, rows).predict_mean(X + 0.01)
    with backends.use_device(device):
        actual = Solver(Cholesky).condition(kernel, likelihood, rows).predict_mean(X + 0.01)
    assert expected.std() > 1
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.usefixtures("short_training")
def test_classifier_with_groups_trains_on_the_device(device, monkeypatch):
    X, y = make_table(160)
    labels = np.digitize(y, [-0.2, 0.2])
    disable_cpu_loops(monkeypatch)
    model = KernelLearningClassifier(device=device)
    model.fit(X[:120], labels[:120], groups=np.arange(120) // 2)
    assert model.score(X[120:], labels[120:]) > 0.75


def test_tf32_is_disabled_on_the_device_and_restored_afterwards(device):
    torch.set_float32_matmul_precision("high")
    try:
        assert_backends_agree(CLOSED_FORM_TERMS, np.float32, device)
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(("matmul_precision", "expected"), [("none", "ieee"), ("tf32", "tf32")])
def test_tf32_setting_stays_inherited_or_explicit(matmul_precision, expected, device):
    matmul = torch.backends.cuda.matmul
    matmul.fp32_precision = matmul_precision
    torch.backends.fp32_precision = "tf32"
    try:
        with backends.use_device(device):
            assert matmul.fp32_precision == "ieee"
        assert matmul.fp32_precision == "tf32"
        torch.backends.fp32_precision = "ieee"
        assert matmul.fp32_precision == expected
    finally:
        matmul.fp32_precision = torch.backends.fp32_precision = "none"


def test_auto_is_the_cpu(monkeypatch):
    monkeypatch.setattr(devices, "_open_torch_backend", pytest.fail)
    with backends.use_device("auto"):
        assert backends.get_backend().name == "cpu"


def test_model_fitted_on_the_device_loads_and_predicts_without_pytorch(
    tmp_path, device, monkeypatch
):
    X, y = make_table(60)
    model = KernelLearningRegressor(metric="diagonal", solver="clusters")
    expected = model.fit(X, y).predict(X)
    disable_cpu_loops(monkeypatch)
    predictions = model.set_params(device=device).fit(X, y).predict(X)
    np.testing.assert_allclose(predictions, expected, atol=2e-3)
    monkeypatch.undo()  # saving computes the explanation on the host
    vacua.save(model, tmp_path / "model")
    np.savez(tmp_path / "arrays.npz", X=X, predictions=predictions)
    script = f"""
import sys, numpy as np, vacua
arrays = np.load({str(tmp_path / "arrays.npz")!r})
model = vacua.load({str(tmp_path / "model")!r})
np.testing.assert_allclose(model.predict(arrays["X"]), arrays["predictions"], atol=1e-8)
assert "torch" not in sys.modules
"""
    run_script(script)


@pytest.mark.parametrize(("device", "message"), [("cuda:99", "is absent"), ("tpu", "must be")])
def test_unavailable_device_raises(device, message):
    X, y = make_table(20)
    with pytest.raises(ValueError, match=message):
        KernelLearningRegressor(device=device).fit(X, y)
    with pytest.raises(ValueError, match=message):
        Problem(X, y, device=device)
