"""Test the layout of the reports in a browser, at a phone's width and in print."""

import re
from pathlib import Path

import numpy as np
import pytest
from support import CHROMIUM_PATH, make_correlated_data, open_browser_page, save_csv

pytestmark = pytest.mark.skipif(not CHROMIUM_PATH, reason="Chromium is not installed")

# In CSS pixels.
PHONE_WIDTH = 390
A4_CONTENT_WIDTH = 688  # between the margins
MIN_FONT_SIZE = 10

MIN_PLOT_FONT_SIZE_SCRIPT = """() => {
  const getRenderedSize = text => {
    const matrix = text.getScreenCTM();
    return parseFloat(getComputedStyle(text).fontSize) * Math.hypot(matrix.a, matrix.b);
  };
  return Math.min(...[...document.querySelectorAll("svg text")].map(getRenderedSize));
}"""
CLIPPED_PLOT_TEXTS_SCRIPT = """() => {
  const isClipped = text => {
    const box = text.getBoundingClientRect();
    const plot = text.closest("svg").getBoundingClientRect();
    return box.left < plot.left - 2 || box.right > plot.right + 2 || box.bottom > plot.bottom + 3;
  };
  const texts = [...document.querySelectorAll("svg text")];
  return texts.filter(isClipped).map(text => text.textContent);
}"""
# The words in tables that wrap across two lines.
BROKEN_WORDS_SCRIPT = r"""() => {
  const findBrokenWords = label => {
    const node = label.firstChild;
    if (node?.nodeType !== Node.TEXT_NODE) return [];
    const range = document.createRange();
    return [...node.data.matchAll(/\w+/g)].filter(match => {
      range.setStart(node, match.index);
      range.setEnd(node, match.index + match[0].length);
      return range.getClientRects().length > 1;
    }).map(match => match[0]);
  };
  return [...document.querySelectorAll("th span, span bdi")].flatMap(findBrokenWords);
}"""
# For each table that overflows, scrolled to its end: whether its hint is visible, and the offset
# of its row labels.
SCROLL_STATES_SCRIPT = """() => [...document.querySelectorAll(".scroll-container")]
  .filter(container => container.scrollWidth > container.clientWidth)
  .map(container => {
    container.scrollLeft = 1e4;
    const labelLeft = container.querySelector("tbody th").getBoundingClientRect().left;
    const offset = Math.round(labelLeft - container.getBoundingClientRect().left);
    return [container.querySelector(".scroll-hint").checkVisibility(), offset];
  })"""
EXPAND_DETAILS_SCRIPT = """() => document.querySelectorAll("details")
  .forEach(details => details.open = true)"""
MAX_RIGHT_EDGE_SCRIPT = """() => Math.max(...[...document.querySelectorAll("table, svg")]
  .map(element => element.getBoundingClientRect().right))"""
IS_ALL_VISIBLE_SCRIPT = """() => [...document.querySelectorAll("tr, figure")]
  .every(element => element.checkVisibility())"""
HAS_VERTICAL_OVERFLOW_SCRIPT = """() => [...document.querySelectorAll(".scroll-container")]
  .some(container => container.scrollHeight > container.clientHeight + 1)"""
PRINT_COLOR_ADJUSTS_SCRIPT = """() => [...document.querySelectorAll(".bar, .legend i")]
  .map(element => getComputedStyle(element).printColorAdjust)"""


def assert_phone_layout(page, url):
    page.emulate_media(media="screen")
    page.set_viewport_size({"width": PHONE_WIDTH, "height": 800})
    page.goto(url)
    page.evaluate(EXPAND_DETAILS_SCRIPT)
    page.screenshot()  # waits until the layout is stable
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE_WIDTH
    assert page.evaluate(MIN_PLOT_FONT_SIZE_SCRIPT) >= MIN_FONT_SIZE
    assert page.evaluate(CLIPPED_PLOT_TEXTS_SCRIPT) == []
    assert page.evaluate(BROKEN_WORDS_SCRIPT) == []
    assert set(map(tuple, page.evaluate(SCROLL_STATES_SCRIPT))) == {(True, 0)}


def assert_print_layout(page):
    page.reload()  # collapses the <details> elements, which must print anyway
    page.emulate_media(media="print")
    page.set_viewport_size({"width": A4_CONTENT_WIDTH, "height": 1000})
    assert page.evaluate(MAX_RIGHT_EDGE_SCRIPT) <= A4_CONTENT_WIDTH + 1
    assert page.evaluate(IS_ALL_VISIBLE_SCRIPT)
    assert not page.evaluate(HAS_VERTICAL_OVERFLOW_SCRIPT)
    assert set(page.evaluate(PRINT_COLOR_ADJUSTS_SCRIPT)) == {"exact"}


@pytest.mark.slow
@pytest.mark.parametrize("class_count", [2, 24])
def test_reports_are_not_clipped_on_a_phone_or_in_print(cli_runner, class_count):
    row_count = 6000
    regions = [f"Northern Territories {name}" for name in ("East", "West", "Central")]
    frame = make_correlated_data(row_count, 4, class_count, signal_scale=2)
    frame = frame.rename(columns={"x0": "MonthlyIncomeBeforeTax"}).assign(
        x3=frame.x3 / 1000,
        region=np.resize(regions, row_count),
        y=frame.y.map("DERMASON_{}".format),
    )
    overrides = ["dataset.target=y", "optimizer=newton", "features.pairs=[[x3,region]]"]
    output = cli_runner("train", save_csv(frame), *overrides).stdout
    training_report = re.search("Report: +(.*)", output)[1]
    cli_runner("evaluate", "table-y", "table.csv", "--by", "region", "-o", "evaluation.html")
    with open_browser_page("file:") as page:
        for report_path in (training_report, "evaluation.html"):
            assert_phone_layout(page, Path(report_path).absolute().as_uri())
            assert_print_layout(page)
