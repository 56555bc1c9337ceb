"""Test the content of the training report and of its verdict."""

import base64
import io
import re
from datetime import date
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.image import imread
from rich.cells import cell_len
from statsmodels.stats.proportion import proportion_confint
from support import (
    INTERACTION_SETTINGS,
    NEWTON_SETTINGS,
    make_correlated_data,
    make_customers,
    make_interaction_data,
    make_nonlinear_data,
    render_best_model_report,
    save_csv,
    train_model,
)

from logitlab.report import training
from logitlab.report.formatting import truncate_distinct_labels
from logitlab.report.heatmaps import build_heatmaps
from logitlab.report.verdict import describe_performance


class ParsedPage(HTMLParser):
    """The tags, the linked URLs, the text nodes and the plots' alt texts of an HTML page."""

    def __init__(self, html):
        super().__init__()
        self.tags = []
        self.urls = []
        self.texts = []
        self.alt_texts = []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.urls += [value for name, value in attributes if name.endswith(("href", "src"))]
        if tag == "svg":
            self.alt_texts.append(dict(attributes)["aria-label"])

    def handle_data(self, text):
        self.texts.append(text)


def render_report(frame, settings=None):
    """Train a model on `frame`, and return the HTML of its report."""
    return render_best_model_report(train_model(frame, NEWTON_SETTINGS | (settings or {})))


def assert_self_contained(page):
    assert "script" not in page.tags
    assert all(url.startswith(("#", "data:")) for url in page.urls)


def test_report_is_self_contained_and_escapes_names():
    column_names = {"age": "$x^2$", "income": "<script>a()</script>", "plan": "요금제"}
    frame = make_nonlinear_data(400).rename(columns=column_names)
    frame = frame.assign(y=frame.y.map({True: "<i>합격", False: "a&b"}))
    page = ParsedPage(render_report(frame, {"features.basis": "spline"}))
    # Shape functions, performance curves, scatter plots and learning curves.
    assert page.tags.count("svg") == 2 + 4 + 3 + 2
    assert len(set(page.alt_texts)) == page.tags.count("svg")
    assert_self_contained(page)
    for name in column_names.values():
        assert page.texts.count(name) >= 3  # in tables and in plots
    assert "<i>합격" in page.texts


@pytest.mark.slow
def test_report_size_is_bounded_in_rows_columns_and_classes():
    reference_size = len(render_report(make_correlated_data(3000, 5, 2)))
    tall_frame = make_correlated_data(40_000, 5, 2)
    assert len(render_report(tall_frame)) < 1.2 * reference_size
    wide_frame = make_correlated_data(100, 1500, 2)
    assert len(render_report(wide_frame)) < 2 * reference_size
    many_class_frame = make_correlated_data(1500, 5, 60)
    assert len(render_report(many_class_frame, {"dataset.categorical": ["y"]})) < 3 * reference_size


def test_report_renders_for_four_rows_and_one_feature():
    frame = pd.DataFrame({"x": [1, 2.5, 3, 7], "y": list("abab")})
    assert "Predicting y" in render_report(frame)


def test_verdict_gives_accuracy_with_a_wilson_interval_and_a_baseline():
    frame = make_customers()
    best_model = train_model(frame, NEWTON_SETTINGS)
    paragraph = describe_performance(best_model.assessment, "rows")[2]
    accuracy_sentence, baseline_sentence = paragraph.split(". ")
    rows = best_model.build_row_predictions()

    bounds = re.search(r"CI ([\d.]+)% to ([\d.]+)%", accuracy_sentence).groups()
    expected_bounds = proportion_confint(rows.correct.sum(), len(rows), method="wilson")
    np.testing.assert_allclose(
        list(map(float, bounds)), np.multiply(expected_bounds, 100), atol=0.2
    )

    majority_class = frame.y.mode()[0]
    assert "is clearly better" in baseline_sentence
    assert f"baseline of {(rows.truth == majority_class).mean():.1%}" in baseline_sentence
    assert f"predicting {majority_class}" in baseline_sentence


def test_verdict_claims_no_improvement_on_shuffled_labels():
    frame = make_customers()
    shuffled_labels = np.random.default_rng(5).permutation(frame.y)
    best_model = train_model(frame.assign(y=shuffled_labels), NEWTON_SETTINGS)
    verdict = " ".join(describe_performance(best_model.assessment, "rows"))
    assert "is clearly better" not in verdict
    assert "not clearly better than chance" in verdict


@pytest.mark.slow
def test_sweep_report_names_the_champion_and_ranks_features_as_the_terminal_does(cli_runner):
    path = save_csv(make_customers())
    cli_runner.train_model(path, "dataset.target=y", "model.alpha=1")
    overrides = ["dataset.target=y", "optimizer=newton", "model.alpha=0.01,5"]
    output = cli_runner("train", "-m", path, *overrides).stdout
    report_path = Path(re.search("Report: +(.*)", output)[1])
    text = " ".join(ParsedPage(report_path.read_text()).texts)
    assert "replaces the previous champion, version 1" in text
    assert "model.alpha=5" in text

    terminal_ranking = re.findall(r"(?m)^(age|income|plan) ", output)
    assert len(terminal_ranking) == 3
    for heading in ("Feature importance", "Feature effects", "Coefficients"):
        feature_names = re.findall(r"\b(age|income|plan)[ =]", text.partition(heading)[2])
        assert list(dict.fromkeys(feature_names)) == terminal_ranking

    run_id = cli_runner.client.get_model_version("table-y", "2").run_id
    assert re.search(rf"on +{date.today():%Y}-\d\d-\d\d .* in MLflow run +{run_id}", text)
    first_run_id = cli_runner.list_runs()[0].info.run_id  # trained with report=false
    artifact_paths = {artifact.path for artifact in cli_runner.client.list_artifacts(first_run_id)}
    assert artifact_paths == {"coefficients.csv", "config.yaml", "predictions.csv"}


def test_model_is_registered_when_the_report_fails(cli_runner, monkeypatch):
    monkeypatch.setattr(training, "plot_feature_scatter", lambda *arguments: 1 / 0)
    assert "ZeroDivisionError" in cli_runner("train", "dataset=iris", "optimizer=newton").stderr
    assert cli_runner.get_champion_number("iris") == 1
    assert cli_runner.list_runs()[0].info.status == "FINISHED"


@pytest.mark.slow
@pytest.mark.parametrize(("class_count", "heatmap_count"), [(2, 1), (3, 3)])
def test_interaction_is_ranked_and_has_a_heatmap_for_each_class(class_count, heatmap_count):
    frame, _ = make_interaction_data(
        1500, 0, class_count, lambda rows: 3 * rows.b * (rows.plan == "pro")
    )
    frame = frame.rename(columns={"b": "<script>"}).replace("pro", "<b>pro")
    page = ParsedPage(render_report(frame, INTERACTION_SETTINGS))
    assert page.texts.count("<script>:plan") == 1 + heatmap_count  # the ranking, and each caption
    assert page.tags.count("image") == heatmap_count
    assert "<b>pro" in page.texts
    assert_self_contained(page)


def test_heatmap_is_red_where_the_interaction_raises_the_logit():
    frame, _ = make_interaction_data(1500, interaction=lambda rows: 1.5 * rows.a * rows.b)
    best_model = train_model(frame, INTERACTION_SETTINGS)
    (heatmap,) = build_heatmaps(best_model.compute_importance())
    png_bytes = base64.b64decode(heatmap.images["1"].partition(",")[2])
    pixels = imread(io.BytesIO(png_bytes))
    red_minus_blue = pixels[..., 0] - pixels[..., 2]
    quadrant_signs = np.sign(red_minus_blue[np.ix_([20, -20], [20, -20])])
    assert quadrant_signs.tolist() == [[-1, 1], [1, -1]]  # the top row has the largest b
    assert (heatmap.x_axis.title, heatmap.y_axis.title) == ("a", "b")


@pytest.mark.parametrize("settings", [{}, {"model.threshold": 0.3}, {"model.miss_cost": 20.0}])
def test_verdict_on_imbalanced_classes_gives_auc_and_recall_but_not_accuracy(settings):
    frame = make_customers(6000, seed=2)
    noise = np.random.default_rng(9).logistic(size=len(frame))
    frame = frame.assign(y=(frame.age - 40) / 8 + noise > 4.8)
    best_model = train_model(frame, NEWTON_SETTINGS | settings)
    paragraphs = describe_performance(best_model.assessment, "rows")
    assert f"{best_model.metrics['test_roc_auc']:.3f}" in paragraphs[0]
    assert re.search("1,200 rows is (fair|good|very good)", paragraphs[0])
    assert not re.search("(?i)accuracy|majority", " ".join(paragraphs))
    if "model.miss_cost" in settings:
        rows = best_model.build_row_predictions()
        error_costs = np.where(rows.truth, 20, 1)
        costs = np.where(rows.correct, 0, error_costs)
        assert f"cost is {100 * costs.mean():.3g} per 100 rows" in paragraphs[2]
    else:
        assert "would flag 10%, with recall" in paragraphs[1]


@pytest.mark.slow
def test_selection_bias_caveat_appears_only_after_model_selection():
    frame = make_customers()
    no_test_split = {"split.test": 0.0}
    caveat = "used for model selection"
    assert caveat not in render_report(frame, no_test_split)
    assert caveat in render_report(frame, no_test_split | {"model.alpha": "auto"})


def make_dated_data():
    """Return a table with 30 classes, whose column `x0` is a date."""
    frame = make_correlated_data(1500, 3, 30, signal_scale=2)
    day_offsets = pd.to_timedelta((frame.x0 * 70).round(), "D")
    return frame.assign(x0=pd.Timestamp("2024-01-01") + day_offsets)


def test_date_axes_have_date_ticks_and_truncated_class_names_stay_distinct():
    frame = make_dated_data()
    frame = frame.assign(y=frame.y.map("Northern district number {}".format))
    texts = ParsedPage(render_report(frame)).texts
    assert any(re.fullmatch(r"202\d-\d\d", text) for text in texts)
    assert not any(re.fullmatch(r"202\d\.\d+", text) for text in texts)
    assert len({text for text in texts if re.fullmatch(r"North.*…\d+", text)}) == 26


def test_report_plots_a_date_column_with_the_sentinel_9999_12_31():
    frame = make_dated_data()
    dates = frame.x0.dt.strftime("%F").mask(frame.index % 3 == 0, "9999-12-31")
    labels = frame.x1 > frame.x2 + frame.x0.dt.day / 30
    html = render_report(pd.DataFrame({"x0": dates, "y": labels}), {"model.alpha": 0})
    assert "Feature effects" in html


@given(
    st.lists(st.text("ab 한", max_size=12), max_size=8, unique=True),
    st.sampled_from(["", "Northern Territories ", "서울특별시 강남구 역삼동"]),
    st.integers(10, 30),
)
def test_truncated_labels_are_distinct_and_fit_the_width(suffixes, prefix, max_width):
    names = [prefix + suffix for suffix in suffixes]
    labels = truncate_distinct_labels(names, max_width)
    assert len(set(labels)) == len(names)
    assert all(cell_len(label) <= max_width for label in labels)
