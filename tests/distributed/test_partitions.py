"""Memory maps, Parquet and Dask give the same results as the same rows in memory."""

import sys
import time
import tracemalloc
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from dense import compute_rms

import vacua
from vacua import KernelLearningClassifier, KernelLearningRegressor, Problem, find_vacua
from vacua.distributed import partitions, row_stream, streaming
from vacua.distributed.schedulers import DaskScheduler
from vacua.solvers import choice, local_experts, nystrom

ROW_COUNT = 6000
SAMPLE_SIZE = 300
INPUT_COLUMNS = ["a", "b", "site"]


@pytest.fixture(autouse=True)
def small_limits(short_training, monkeypatch):
    """Lower the size limits, and hold out one fold, as for a real table of millions of cells."""
    config = replace(KernelLearningRegressor.training_config, max_members=1)
    for estimator_class in (KernelLearningRegressor, KernelLearningClassifier):
        monkeypatch.setattr(estimator_class, "training_config", config)
    monkeypatch.setattr(streaming, "MIN_SAMPLE_ROW_COUNT", SAMPLE_SIZE)
    monkeypatch.setattr(streaming, "MAX_MODEL_CELL_COUNT", 1000)
    monkeypatch.setattr(streaming, "MAX_LOADED_CELL_COUNT", 1000)
    monkeypatch.setattr(partitions, "PARTITION_ROW_COUNT", 700)
    monkeypatch.setattr(nystrom, "MAX_CENTERS", 64)


def make_smooth_table(n=ROW_COUNT, seed=0):
    """`f` is `y` without its noise, and `w` holds weights."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.random((n, 2)), columns=["a", "b"])
    frame["site"] = rng.choice(["north", "south"], n)
    frame["f"] = np.sin(4 * frame.a) * frame.b + (frame.site == "north")
    frame["y"] = frame.f + 0.3 * rng.normal(size=n)
    frame["w"] = rng.integers(0, 3, n)
    return frame


SMOOTH_TEST_ROWS = make_smooth_table(300, seed=1)


def make_regressor(solver="nystrom"):
    return KernelLearningRegressor(metric="diagonal", solver=solver)


@pytest.fixture
def in_memory_model():
    frame = make_smooth_table()
    return make_regressor().fit(frame[INPUT_COLUMNS], frame.y, frame.w)


def assert_same_predictions(actual_model, expected_model, X=SMOOTH_TEST_ROWS, atol=1e-4):
    np.testing.assert_allclose(actual_model.predict(X), expected_model.predict(X), atol=atol)


def test_rows_outside_the_sample_lower_the_error(in_memory_model):
    frame = make_smooth_table()
    sample = frame[:SAMPLE_SIZE]
    sample_model = make_regressor().fit(sample[INPUT_COLUMNS], sample.y, sample.w)
    full_error = compute_rms(in_memory_model.predict(SMOOTH_TEST_ROWS) - SMOOTH_TEST_ROWS.f)
    sample_error = compute_rms(sample_model.predict(SMOOTH_TEST_ROWS) - SMOOTH_TEST_ROWS.f)
    assert full_error < sample_error / 2
    assert len(in_memory_model.dataset_.X) <= SAMPLE_SIZE
    assert in_memory_model.dataset_.total_weight == frame.w.sum()


@pytest.mark.parametrize("solver", ["nystrom", "clusters"])
def test_streamed_counts_lower_the_error_under_the_log_link(solver, tmp_path):
    frame = make_smooth_table()
    frame["y"] = np.random.default_rng(0).poisson(np.exp(frame.f))
    frame[[*INPUT_COLUMNS, "y"]].to_parquet(tmp_path / "counts.parquet")
    model = KernelLearningRegressor(solver=solver, loss="poisson")
    errors = []
    for X, y in [(tmp_path / "counts.parquet", "y"), (frame[INPUT_COLUMNS][:300], frame.y[:300])]:
        predictions = model.fit(X, y).predict(SMOOTH_TEST_ROWS)
        errors.append(compute_rms(np.log(predictions) - SMOOTH_TEST_ROWS.f))
    assert errors[0] < 0.7 * errors[1]

    frame.loc[5555, "y"] = -1
    frame[[*INPUT_COLUMNS, "y"]].to_parquet(tmp_path / "counts.parquet")
    with pytest.raises(ValueError, match="is -1 at row 5555"):
        model.fit(tmp_path / "counts.parquet", "y")


def test_fit_and_predict_stream_a_parquet_file(in_memory_model, tmp_path):
    path = tmp_path / "rows.parquet"
    make_smooth_table().drop(columns="f").to_parquet(path, row_group_size=1100)
    model = make_regressor().fit(path, "y", "w")
    assert_same_predictions(model, in_memory_model)
    assert_same_predictions(make_regressor().fit(str(path), "y", "w"), model)
    mean, std = model.predict(path, return_std=True)
    expected = model.predict(make_smooth_table(), return_std=True)
    np.testing.assert_allclose([mean, std], expected, atol=1e-9)
    with pytest.raises(ValueError, match="no column named 'price'"):
        make_regressor().fit(path, "price")


def test_memory_map_is_not_loaded_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(row_stream, "MAX_PERSISTED_BYTES", 0)
    monkeypatch.setattr(partitions, "PARTITION_ROW_COUNT", 3000)
    X = np.random.default_rng(0).random((60_000, 40))
    y = X[:, 0] ** 2
    np.save(tmp_path / "X.npy", X)
    model = KernelLearningRegressor(metric=np.diag(np.eye(40)[0]), lam=1e-6)
    # The first fit imports modules and compiles loops, which must not count toward the peak.
    np.save(tmp_path / "warmup.npy", X[:ROW_COUNT])
    model.fit(np.load(tmp_path / "warmup.npy", mmap_mode="r"), y[:ROW_COUNT])
    tracemalloc.start()
    model.fit(np.load(tmp_path / "X.npy", mmap_mode="r"), y)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < X.nbytes / 2
    assert model.score(X[:500], y[:500]) > 0.999


def test_sample_includes_a_class_with_one_row(tmp_path):
    frame = make_smooth_table()
    frame["label"] = np.where(frame.f > 0.5, "high", "low")
    frame.loc[4321, "label"] = "rare"
    path = tmp_path / "rows.parquet"
    frame[[*INPUT_COLUMNS, "label"]].to_parquet(path, row_group_size=1000)
    model = KernelLearningClassifier(metric="diagonal").fit(path, "label")
    assert model.classes_.tolist() == ["high", "low", "rare"]
    assert model.score(SMOOTH_TEST_ROWS, np.where(SMOOTH_TEST_ROWS.f > 0.5, "high", "low")) > 0.9


def test_error_for_a_missing_target_has_the_row_index_in_the_whole_table():
    frame = make_smooth_table()
    sampled_rows = np.sort(np.random.default_rng(0).choice(ROW_COUNT, SAMPLE_SIZE, replace=False))
    for row in (4321, 4322, sampled_rows[9]):
        with pytest.raises(ValueError, match=f"missing value .* at row {row}\\."):
            make_regressor().fit(frame[INPUT_COLUMNS], frame.y.mask(frame.index == row))


@pytest.mark.parametrize(
    ("weight", "description"), [(-1, "negative"), (np.nan, "missing"), (np.inf, "infinite")]
)
def test_error_for_an_invalid_weight_has_the_row_index_in_the_whole_table(weight, description):
    frame = make_smooth_table()
    weights = np.ones(ROW_COUNT)
    weights[:1500] = 0  # a partition of zeros is valid
    weights[4321] = weight
    with pytest.raises(ValueError, match=rf"sample_weight has an? {description} .*at row 4321\."):
        make_regressor().fit(frame[INPUT_COLUMNS], frame.y, weights)


def test_prediction_error_has_the_row_index_in_the_whole_file(tmp_path):
    frame = make_smooth_table(60)[["a", "b", "y"]]
    model = KernelLearningRegressor(metric=np.eye(2), lam=0.01).fit(frame[["a", "b"]], frame.y)
    frame.loc[47, "a"] = np.inf
    frame.to_parquet(tmp_path / "rows.parquet", row_group_size=20)
    with pytest.raises(ValueError, match=r"infinite value.* at row 47\."):
        model.predict(tmp_path / "rows.parquet")


@pytest.fixture(scope="module")
def client():
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with (
        pytest.importorskip("dask").config.set({"distributed.worker.profile.enabled": False}),
        distributed.LocalCluster(2, processes=True, **options) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


def convert_to_dask(frame, partition_count=5):
    return pytest.importorskip("dask.dataframe").from_pandas(frame, npartitions=partition_count)


def test_dask_frames_give_the_in_memory_fit(client, in_memory_model):
    frame = make_smooth_table()
    rows = convert_to_dask(frame)
    model = make_regressor().fit(rows[INPUT_COLUMNS], rows.y, frame.w.to_numpy())
    assert_same_predictions(model, in_memory_model)
    assert_same_predictions(make_regressor().fit(rows.drop(columns="f"), "y", "w"), model)
    lazy_intervals = model.predict_interval(convert_to_dask(SMOOTH_TEST_ROWS, 2))
    expected_intervals = model.predict_interval(SMOOTH_TEST_ROWS)
    np.testing.assert_allclose(lazy_intervals.compute(), expected_intervals, atol=1e-9)
    with pytest.raises(ValueError, match="no exact solver"):
        make_regressor("cg").fit(rows[INPUT_COLUMNS], rows.y)
    with pytest.raises(ValueError, match="6000 rows, but y has 5999"):
        make_regressor().fit(rows[INPUT_COLUMNS], frame.y[1:])


def make_fine_scale_table(n=3000, seed=0):
    """Too fine for the Nyström centers. `f` is `y` without noise, and `g` is a second target."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.random((n, 2)), columns=["a", "b"])
    frame["f"] = np.sin(25 * frame.a) * np.sin(25 * frame.b)
    frame["g"] = np.cos(30 * frame.a)
    frame["y"] = frame.f + 0.2 * rng.normal(size=n)
    frame["label"] = np.array(["low", "level", "high"])[np.digitize(frame.y, [-0.3, 0.3])]
    return frame


FINE_SCALE_TEST_ROWS = make_fine_scale_table(1000, seed=1)
FINE_SCALE_OPTIONS = {"kernel": vacua.kernels.Sobolev(2.5), "metric": 300 * np.eye(2), "lam": 1e-4}


@pytest.fixture
def small_clusters(monkeypatch):
    monkeypatch.setattr(local_experts, "ROWS_PER_ANCHOR", 64)
    monkeypatch.setattr(choice, "MAX_EXACT_ROWS", 300)


def fit_fine_scale_model(rows, target="y"):
    estimator_class = KernelLearningClassifier if target == "label" else KernelLearningRegressor
    return estimator_class(**FINE_SCALE_OPTIONS).fit(rows[["a", "b"]], rows[target])


def predict_test_rows(model):
    return getattr(model, "predict_proba", model.predict)(FINE_SCALE_TEST_ROWS)


@pytest.mark.parametrize("source", ["threads", "cluster", "parquet", "memmap"])
def test_all_rows_are_loaded_within_the_cell_limit(
    small_clusters, monkeypatch, request, tmp_path, source
):
    monkeypatch.setattr(streaming, "MAX_MODEL_CELL_COUNT", 9000)
    frame = make_fine_scale_table()
    model = KernelLearningRegressor(**FINE_SCALE_OPTIONS)
    if source == "parquet":
        frame[["a", "b", "y"]].to_parquet(tmp_path / "rows", row_group_size=700)
        model.fit(tmp_path / "rows", "y")
    elif source == "memmap":
        np.save(tmp_path / "X.npy", frame[["a", "b"]].to_numpy())
        model.fit(np.load(tmp_path / "X.npy", mmap_mode="r"), frame.y)
    else:
        scheduler = request.getfixturevalue("client") if source == "cluster" else source
        with pytest.importorskip("dask").config.set(scheduler=scheduler):
            model = fit_fine_scale_model(convert_to_dask(frame))
    X_test = FINE_SCALE_TEST_ROWS[["a", "b"]].to_numpy()
    assert_same_predictions(model, fit_fine_scale_model(frame), X_test)
    assert compute_rms(model.predict(X_test) - FINE_SCALE_TEST_ROWS.f) < 0.1
    model.update(X_test[:50], FINE_SCALE_TEST_ROWS.y[:50])
    assert model.dataset_.total_weight == 3050


@pytest.mark.parametrize("target", ["y", ["y", "g"], "label"])
def test_fetched_rows_improve_the_fine_scale(small_clusters, monkeypatch, client, target):
    def compute_error(model):
        expected = FINE_SCALE_TEST_ROWS.assign(y=FINE_SCALE_TEST_ROWS.f)[target].to_numpy()
        if target == "label":
            expected = expected[:, None] == model.classes_
        return compute_rms(predict_test_rows(model) - expected)

    monkeypatch.setattr(streaming, "MIN_SAMPLE_ROW_COUNT", 750)
    frame = make_fine_scale_table()
    model = fit_fine_scale_model(convert_to_dask(frame), target)
    assert model.solver_ == "clusters"
    assert len(model.dataset_.X) <= 753
    with pytest.importorskip("dask").config.set(scheduler="threads"):
        repartitioned_model = fit_fine_scale_model(convert_to_dask(frame, 2), target)
        monkeypatch.setattr(row_stream, "MAX_FETCHED_BYTES", 0)
        sample_only_model = fit_fine_scale_model(convert_to_dask(frame, 2), target)
    actual = predict_test_rows(repartitioned_model)
    np.testing.assert_allclose(actual, predict_test_rows(model), atol=1e-3)

    in_memory_error = compute_error(fit_fine_scale_model(frame, target))
    excess_error = compute_error(model) - in_memory_error
    assert excess_error < (compute_error(sample_only_model) - in_memory_error) / 2


@pytest.mark.parametrize("duplicate_count", [1, 3])
def test_streamed_model_is_calibrated_explained_and_saved(
    small_clusters, monkeypatch, tmp_path, duplicate_count
):
    monkeypatch.setattr(streaming, "MIN_SAMPLE_ROW_COUNT", 1500)
    frame = pd.concat([make_fine_scale_table(4500 // duplicate_count)] * duplicate_count)
    frame[["a", "b", "y"]].to_parquet(tmp_path / "rows")
    model = KernelLearningRegressor(**FINE_SCALE_OPTIONS).fit(tmp_path / "rows", "y")
    predictions = predict_test_rows(model)

    lower, upper = model.predict_interval(FINE_SCALE_TEST_ROWS, 0.9).T
    coverage = FINE_SCALE_TEST_ROWS.y.between(lower, upper, inclusive="neither").mean()
    assert 0.85 < coverage < 0.95

    contributions = model.explain(FINE_SCALE_TEST_ROWS[:5])
    sums = contributions.values.sum(axis=1) + contributions.base_values
    np.testing.assert_allclose(sums, predictions[:5], rtol=0, atol=1e-6)

    vacua.save(model, tmp_path / "model")
    np.testing.assert_array_equal(predict_test_rows(vacua.load(tmp_path / "model")), predictions)


def test_each_row_outside_the_sample_is_fetched_once(monkeypatch):
    fetched_blocks = []
    sample_block = row_stream.RowStream.sample_block

    def record_block(stream, count, centers):
        fetched_blocks.append(sample_block(stream, count, centers))
        return fetched_blocks[-1]

    monkeypatch.setattr(streaming, "MIN_SAMPLE_ROW_COUNT", 1000)
    monkeypatch.setattr(row_stream.RowStream, "sample_block", record_block)
    frame = make_fine_scale_table()
    dataset = fit_fine_scale_model(convert_to_dask(frame, 7)).dataset_
    fetched_y = fetched_blocks[0].y * dataset.target_scaler.scale + dataset.target_scaler.center
    all_y = np.append(dataset.y, fetched_y)
    np.testing.assert_allclose(np.sort(all_y), np.sort(frame.y), atol=1e-9)


def test_sample_shrinks_when_free_memory_is_low(small_clusters, monkeypatch):
    monkeypatch.setattr(streaming, "MAX_MODEL_CELL_COUNT", 9000)
    monkeypatch.setattr(vacua.backends, "get_free_memory", lambda: 10**6)
    with pytest.warns(UserWarning, match="holds 750 rows instead of 3,000"):
        dataset = fit_fine_scale_model(convert_to_dask(make_fine_scale_table())).dataset_
    assert len(dataset.X) == 750
    assert dataset.streamed_weight == 2250


def test_dask_arrays_may_have_any_chunks(client):
    from dask import array

    frame = make_smooth_table()
    X = frame[["a", "b"]].to_numpy()
    y = frame[["y", "f"]].to_numpy()
    model = make_regressor().fit(array.from_array(X, (1300, 1)), array.from_array(y, (2500, 2)))
    assert_same_predictions(model, make_regressor().fit(X, y), X[:100])
    lazy_predictions = model.predict(array.from_array(X[:100], 30))
    assert lazy_predictions.shape == (100, 2)
    np.testing.assert_allclose(lazy_predictions.compute(), model.predict(X[:100]), atol=1e-9)


def test_persisted_partitions_are_not_stolen_by_an_idle_worker(client):
    from distributed import get_worker

    def get_worker_address(partition):
        time.sleep(0.1)
        return get_worker().address

    scheduler = DaskScheduler()
    address = min(client.nthreads())
    tasks = [scheduler.delay(np.full, 9, value) for value in range(8)]
    persisted = client.persist(tasks, workers=[address])
    addresses = scheduler.compute(scheduler.map_partitions(get_worker_address, persisted))
    assert addresses == [address] * 8
    sums = scheduler.compute(scheduler.map_partitions(np.dot, persisted, np.ones(9)))
    assert sums == list(range(0, 72, 9))


def test_workers_use_the_estimators_device(client, in_memory_model):
    pytest.importorskip("torch")
    rows = convert_to_dask(make_smooth_table())
    model = make_regressor().set_params(device="torch-cpu")
    model.fit(rows[INPUT_COLUMNS], rows.y, rows.w)
    assert_same_predictions(model, in_memory_model, atol=2e-3)
    assert any(client.run(lambda: "vacua.backends.torch.backend" in sys.modules).values())


def test_find_vacua_distributes_its_starts_over_the_workers(client):
    import joblib
    from distributed import get_task_stream

    frame = make_smooth_table(60)
    problem = Problem(frame.a, frame.y, lam=0.01)
    with get_task_stream(client) as stream, joblib.parallel_config(backend="dask"):
        vacua_list = find_vacua(problem, n_jobs=-1)
    assert len({task["worker"] for task in stream.data}) == 2
    expected_values = [vacuum.value for vacuum in find_vacua(problem)]
    assert [vacuum.value for vacuum in vacua_list] == expected_values


def test_fit_is_unchanged_if_a_worker_is_killed_during_the_solve(client):
    rows = convert_to_dask(make_smooth_table().drop(columns="f"))
    lost_keys = []

    def kill_worker(stage, fraction):
        if stage == "solving" and 0.41 < fraction < 1 and not lost_keys:
            keys_by_worker = client.has_what()
            address = max(keys_by_worker, key=lambda worker: len(keys_by_worker[worker]))
            nannies = client.cluster.workers.values()
            nanny = next(nanny for nanny in nannies if nanny.worker_address == address)
            client.sync(nanny.process.process.kill)
            lost_keys.append(keys_by_worker[address])

    expected = make_regressor().fit(rows, "y", "w").predict(SMOOTH_TEST_ROWS)
    actual = make_regressor().fit(rows, "y", "w", progress=kill_worker).predict(SMOOTH_TEST_ROWS)
    assert lost_keys[0]
    np.testing.assert_array_equal(actual, expected)
