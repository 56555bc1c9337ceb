"""Navigate the MLflow UI in a browser. LOGITLAB_SCREENSHOTS=docs saves the README's screenshots."""

import os
import re
import subprocess
from pathlib import Path

import pytest
from playwright.sync_api import expect
from support import CHROMIUM_PATH, REPOSITORY_ROOT, find_free_port, open_browser_page, start_process

from logitlab.tracking.links import DEFAULT_UI_PORT

pytestmark = pytest.mark.skipif(not CHROMIUM_PATH, reason="Chromium is not installed")


@pytest.fixture
def sweep_stdout(cli_runner):
    """The output of a sweep of six trials, whose best model is then evaluated."""
    grid = ["optimizer.lr=0.001,0.003,0.01", "model.alpha=0.001,0.03"]
    result = cli_runner("train", "-m", "dataset=iris", *grid)
    cli_runner("evaluate", "iris", REPOSITORY_ROOT / "data/iris.csv")
    return result.stdout


@pytest.fixture
def runs_url(sweep_stdout):
    """The URL that `logitlab ui` prints for the sweep's store, while it serves."""
    with start_process("ui", "--port", find_free_port(), stderr=subprocess.DEVNULL) as server:
        try:
            yield server.stdout.readline().split()[1]
        finally:
            server.terminate()


def save_screenshot(page, name):
    if output_directory := os.environ.get("LOGITLAB_SCREENSHOTS"):
        page.wait_for_timeout(1500)
        page.screenshot(path=Path(REPOSITORY_ROOT, output_directory, f"{name}.png"))


def get_description_url(page, title):
    """Return the absolute URL of the link `title` in the current page's description."""
    base_url = page.url.partition("#")[0]
    relative_url = page.get_by_role("link", name=title, exact=True).get_attribute("href")
    return base_url + relative_url.removeprefix("./")


def verify_comparison(page, runs_url, stdout, best_settings):
    """Navigate from the run list to the parent run, the comparison and its loss curves."""
    page.goto(runs_url)
    expect(page.get_by_role("link", name="sweep iris")).to_be_visible()
    page.get_by_label("Close").first.click()
    page.get_by_role("link", name="sweep iris").click()
    expect(page.get_by_text(f"6 trials on iris.csv: {best_settings}")).to_be_visible()

    compare_url = get_description_url(page, "Compare")
    assert compare_url in stdout
    page.goto(compare_url)
    expect(page.get_by_text("Comparing 6 Runs")).to_be_visible()
    for axis in ("optimizer.lr", "model.alpha", "val_loss"):
        expect(page.locator("svg").get_by_text(axis, exact=True).first).to_be_visible()
    save_screenshot(page, "comparison")
    page.get_by_role("link", name="loss", exact=True).click()
    expect(page.locator(".scatterlayer .js-line").nth(5)).to_be_attached()


def verify_best_run(page, runs_url, best_run_name):
    """Navigate from the parent run to the best trial and its report."""
    page.goto(runs_url)
    page.get_by_role("link", name="sweep iris").click()
    page.goto(get_description_url(page, "Best trial"))
    expect(page.get_by_role("heading", name=best_run_name)).to_be_visible()
    page.goto(get_description_url(page, "Report"))
    report = page.frame_locator("iframe")
    expect(report.get_by_role("heading", name="Metrics", exact=True)).to_be_visible()


def verify_registry(page, best_run_name):
    """Navigate from the registry to the champion, its logged model and its source run."""
    page.get_by_role("link", name="Model registry").click()
    page.locator("a[href='#/models/iris']").click()
    expect(page.get_by_text("champion")).to_be_in_viewport()
    page.get_by_role("link", name="Version 1").click()
    expect(page.get_by_text(re.compile("test rows: .*loss"))).to_be_visible()
    page.locator("a[href*='/models/m-']").click()
    expect(page.get_by_text("About this logged model")).to_be_visible()
    expect(page.get_by_text("v1", exact=True)).to_be_visible()
    page.get_by_role("link", name=best_run_name).last.click()
    expect(page.get_by_role("heading", name=best_run_name)).to_be_visible()


def verify_evaluation_run(page, runs_url):
    """Navigate from the evaluation's run to the version that it evaluated."""
    page.goto(runs_url)
    page.get_by_role("link", name="iris/1 on iris.csv").click()
    page.goto(get_description_url(page, "Model version"))
    expect(page.get_by_role("heading", name="Version 1")).to_be_visible()


def verify_report_file(page, report_path):
    page.set_viewport_size({"width": 1010, "height": 1250})
    page.unroute_all()  # requests outside the UI's base URL were blocked
    page.goto(report_path.as_uri())
    expect(page.get_by_role("heading", name="Feature effects")).to_be_visible()
    save_screenshot(page, "report")


@pytest.mark.slow
def test_links_lead_to_the_comparison_the_report_and_the_champion(sweep_stdout, runs_url):
    base_url = runs_url.partition("#")[0]
    stdout = sweep_stdout.replace(f"http://127.0.0.1:{DEFAULT_UI_PORT}/", base_url)
    assert runs_url in stdout
    best_settings = re.search(r"\n1 +(\S+ \S+)", stdout)[1]  # the first row of the leaderboard
    unqualified_settings = re.sub(r"[a-z]+\.", "", best_settings)
    best_run_name = re.compile(rf"winner: #\d {unqualified_settings}")
    report_path = Path(re.search("Report: +(.*)", stdout)[1])

    with open_browser_page(base_url, viewport={"width": 1400, "height": 800}) as page:
        # The registry opens a dialog on the first visit, which ignores Escape until it has focus.
        page.add_locator_handler(
            page.locator("[class*=modal-wrap]"), lambda dialog: dialog.get_by_label("Close").click()
        )
        verify_comparison(page, runs_url, stdout, best_settings)
        verify_best_run(page, runs_url, best_run_name)
        verify_registry(page, best_run_name)
        verify_evaluation_run(page, runs_url)
        verify_report_file(page, report_path)
