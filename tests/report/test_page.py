"""The HTML report and the Jupyter summary, with names that could be mistaken for markup."""

import base64
import html
import json
import re
import shutil
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from commands import run_cli, run_cli_json

import vacua
from vacua.kernels import Gaussian
from vacua.report.formatting import format_number
from vacua.report.page import write_report
from vacua.report.rays import trace_component_rays

HTML_NAME = '<img src="x" onerror="alert(1)">'
TEX_NAME = r"$\frac{cost$ 価格"
LONG_NAME = "=عرض_" + "a_long_name_without_spaces_" * 4
TARGET_NAME = "$y_$ <b>高</b>"
CLASSES = np.array(["</text>$a^$", "=низкий", "中"])


def make_table(n, seed):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({HTML_NAME: rng.normal(0, 100, n), TEX_NAME: rng.normal(size=n)})
    X[LONG_NAME] = rng.choice(["<i>a", "b"], n)
    interaction = np.where(X[LONG_NAME] == "b", X[TEX_NAME] / 2, 0)
    signal = np.tanh(X[HTML_NAME] / 100 - X[TEX_NAME]) + interaction
    return X, (signal + rng.normal(0, 0.05, n)).rename(TARGET_NAME)


def discretize_target(y):
    return CLASSES[np.digitize(y, [-0.5, 0.5])]


@pytest.fixture(scope="module")
def report_directory(tmp_path_factory):
    """Models and reports of a regressor from `vacua fit`, and a classifier fitted in Python."""
    directory = tmp_path_factory.mktemp("reports")
    X, y = make_table(120, 0)
    X.join(y).assign(patient_id=[f"secret-{i}" for i in range(120)]).to_csv(directory / "t.csv")
    options = "--out", directory / "regression", "--report", directory / "regression.html"
    result = run_cli_json("fit", directory / "t.csv", "--target", TARGET_NAME, *options)
    (directory / "regression.json").write_text(json.dumps(result))

    classifier_path = directory / "classification"
    vacua.save(vacua.KernelLearningClassifier().fit(X, discretize_target(y)), classifier_path)
    X, y = make_table(100, 1)
    X.assign(label=discretize_target(y)).to_csv(directory / "new.csv", index=False)
    options = ["--table", directory / "new.csv", "--target", "label"]
    options += ["--positive", CLASSES[0], "--false-negative-cost", 3]
    options += ["--out", directory / "classification.html"]
    assert run_cli("report", classifier_path, *options).status == 0
    return directory


def extract_svg_texts(page):
    encoded_images = re.findall(r'src="data:image/svg\+xml;base64,([^"]+)"', page)
    images = [ElementTree.fromstring(base64.b64decode(encoded)) for encoded in encoded_images]
    return [element.text for svg in images for element in svg.iterfind(".//{*}text")]


def test_names_are_escaped_in_page_and_plots(report_directory):
    page = (report_directory / "regression.html").read_text(encoding="utf-8")
    assert not any(markup in page for markup in (HTML_NAME, "<b>高", "<i>"))
    assert all(name in html.unescape(page) for name in (HTML_NAME, TEX_NAME, TARGET_NAME))
    expected_labels = {f"true {TARGET_NAME}", f"effect on {TARGET_NAME}", TEX_NAME, "<i>a"}
    assert expected_labels <= set(extract_svg_texts(page))

    page = (report_directory / "classification.html").read_text(encoding="utf-8")
    assert {*CLASSES, f"recall of {CLASSES[0]}"} <= set(extract_svg_texts(page))
    assert "</text>" not in page


def test_page_and_model_notes_contain_no_identifier(report_directory):
    page = (report_directory / "regression.html").read_text(encoding="utf-8")
    notes = vacua.load(report_directory / "regression").notes_
    for text in (page, str(extract_svg_texts(page)), str(notes)):
        assert "secret" not in text
        assert "patient_id" not in text


def test_formula_matches_model_transform(report_directory):
    model = vacua.load(report_directory / "regression")
    X, _ = make_table(50, 2)
    features = pd.DataFrame(model.encoder_.transform(X), columns=model.encoder_.names)
    formula = json.loads((report_directory / "regression.json").read_text())["directions"][0]
    terms = re.findall(r"([+-]) (?:(\S+) \* )?(.+?)(?= [+-] |$)", f"+ {formula}")
    projection = np.zeros(len(X))
    for sign, magnitude, name in terms:
        coefficient = float(sign + (magnitude.replace(",", "") or "1"))
        projection += coefficient * features[name].to_numpy()
    expected = np.asarray(model.transform(X))[:, 0]
    assert abs(np.corrcoef(projection, expected)[0, 1]) > 0.99


def test_jupyter_summary_escapes_names(report_directory):
    for task in ("regression", "classification"):
        summary = vacua.load(report_directory / task)._repr_html_()
        assert HTML_NAME not in summary
        assert all(name in html.unescape(summary) for name in (HTML_NAME, TEX_NAME))


def test_report_on_constant_model_without_evaluation(tmp_path):
    X = np.random.default_rng(0).normal(size=(20, 2))
    model = vacua.KernelLearningRegressor().fit(X, np.ones(20))
    write_report(model, tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text(encoding="utf-8")
    expected_texts = "no stored evaluation", "No column helps", "no length scale to trace"
    assert all(text in page for text in expected_texts)
    with pytest.raises(ValueError, match="y must have shape"):
        write_report(model, tmp_path / "r.html", X, np.ones(3))


def test_landscape_marks_model_length_scale(tmp_path):
    rng = np.random.default_rng(0)
    hour = rng.permutation(4000)[:2000]
    y = np.sin(hour / 600) + np.sin(2 * np.pi * hour / 24) + rng.normal(0, 0.3, 2000)
    model = vacua.KernelLearningRegressor(kernel=Gaussian(), metric=[[1 / 7**2]])
    (ray,) = trace_component_rays(model.fit(pd.DataFrame({HTML_NAME: hour}), y))
    assert ray.column_name == HTML_NAME
    assert ray.length_scale == pytest.approx(7)
    assert ray.is_local_sample
    assert 4 < ray.minimum_length_scale < 12  # 5.4 for the daily cycle; the slow one lengthens it

    write_report(model, tmp_path / "r.html")
    section = (tmp_path / "r.html").read_text(encoding="utf-8").split('id="landscape"')[1]
    assert "the model's length scale: 7" in extract_svg_texts(section)
    assert HTML_NAME not in section


def test_ray_follows_oblique_direction():
    X = np.random.default_rng(0).normal(size=(300, 3))
    y = np.sin(3 * (X[:, 0] - X[:, 1] + X[:, 2]))
    U = np.array([[2.0, -2, 2]])
    model = vacua.KernelLearningRegressor(kernel=Gaussian(), metric=U.T @ U).fit(X, y)
    (ray,) = trace_component_rays(model)
    problem = vacua.Problem(X, y, lam=ray.lam, intercept=True)
    expected = [
        problem.value(U=U * 0.5 / length_scale) / problem.value(0)
        for length_scale in ray.length_scales
    ]
    assert ray.relative_values == pytest.approx(expected, abs=0.01)


def test_format_number():
    values = [0, -0.0, 1234567.8, 0.012345, -2.5, 100, 1e-7, 99.96]
    expected = ["0", "0", "1,234,568", "0.0123", "-2.5", "100", "1e-07", "100"]
    assert [format_number(value) for value in values] == expected


@pytest.fixture(scope="module")
def browser():
    paths = map(shutil.which, ("chromium", "chromium-browser", "chrome"))
    executable_path = next(filter(None, paths), None)
    if not executable_path:
        pytest.skip("Chromium is not on PATH")
    playwright = pytest.importorskip("playwright.sync_api", reason="Playwright is not installed")
    flags = ["--disable-gpu", "--disable-quic", "--disable-component-update", "--disable-sync"]
    with playwright.sync_playwright() as driver:
        chromium = driver.chromium.launch(executable_path=executable_path, args=flags)
        yield chromium
        chromium.close()


@pytest.mark.parametrize(("task", "gains_plot_count"), [("regression", 0), ("classification", 1)])
def test_page_renders_offline_in_chromium(report_directory, browser, task, gains_plot_count):
    page = browser.new_page(offline=True)
    unexpected_events = []
    requested_urls = []
    for event_name in ("console", "pageerror", "dialog"):
        page.on(event_name, lambda event: unexpected_events.append(event))
    page.on("request", lambda request: requested_urls.append(request.url))
    page_url = (report_directory / f"{task}.html").as_uri()
    page.goto(page_url)
    assert not page.locator("#landscape").is_visible()
    page.click("summary")

    ray_count = page.locator("#landscape img").count()
    assert ray_count == len(trace_component_rays(vacua.load(report_directory / task))) > 0
    explanation_count = page.locator("#columns img, #interactions img, #directions img").count()
    assert explanation_count >= 3
    image_count = 2 + explanation_count + gains_plot_count + ray_count
    for width in (360, 1280):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        zooms = page.evaluate("[...document.images].map(i => i.width / (i.naturalWidth || 1e9))")
        assert len(zooms) == image_count
        label_pixels = min(zooms) * 11 * 4 / 3  # labels are 11 points high at the natural width
        assert label_pixels > 11

    section_ids = page.evaluate("[...document.querySelectorAll('section')].map(s => s.id)")
    assert section_ids[:4] == ["accuracy", "columns", "interactions", "rows"]
    figure_count = image_count + 1  # the feature importance is a table
    assert page.locator("figure").count() == page.locator("figcaption").count() == figure_count
    if task == "classification":
        assert all(label in page.inner_text("#decisions") for label in CLASSES)
    assert HTML_NAME in page.inner_text("#columns")
    assert unexpected_events == []
    assert [url for url in requested_urls if not url.startswith("data:")] == [page_url]
