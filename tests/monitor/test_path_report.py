"""The report of a path, in headless Chromium."""

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect

from tests.paths.commands import PathRun, run_cli
from tests.paths.frames import COLUMN_COUNT, PREFIX, generate_frequencies

FIND_CLIPPED_SCRIPT = """(nodes) => nodes.filter((node) => {
    const { left, right } = node.getBoundingClientRect();
    const overflows = node instanceof HTMLElement && node.scrollWidth > node.clientWidth;
    return overflows || left < 0 || right > innerWidth;
}).map((node) => node.textContent)"""


def open_path_report(page, run, width):
    run_cli("report", run.directory)
    page.set_viewport_size({"width": width, "height": 900})
    page.goto((run.directory / "report.html").as_uri())


def get_visible_texts(page, selector):
    """Return the text of the elements of `selector`, and assert that none is clipped or off the screen."""
    elements = page.locator(selector)
    expect(elements.first).to_be_visible()
    assert elements.evaluate_all(FIND_CLIPPED_SCRIPT) == []
    return elements.all_text_contents()


@pytest.mark.parametrize("width", [1400, 360])
def test_page_shows_every_coefficient_and_names_the_largest_path(page, tmp_path, width):
    frame = generate_frequencies()
    run = PathRun(tmp_path / "run", frame, "path.folds=0")
    open_path_report(page, run, width)
    names = get_visible_texts(page, "#selected-terms .term-name")
    assert sorted(names) == sorted(run.read_coefficients().index[1:])
    assert len(names) == COLUMN_COUNT

    chart = page.locator("#coefficients .js-plotly-plot")
    peaks = chart.evaluate("({data}) => data.map(({y}) => Math.max(...y.map(Math.abs)))")
    assert len(peaks) == COLUMN_COUNT
    assert np.median(peaks) > 0.15 * max(peaks)
    assert get_visible_texts(page, "#coefficients .legend > span")[0] == frame.columns[-2]
    titles = get_visible_texts(page, "#curves h3")
    assert len(set(titles)) == len(titles)

    page.locator("#selected-terms button").last.click()
    opaque_names = "({data}) => data.filter(({opacity}) => opacity === 1).map(({meta}) => meta.feature)"
    assert chart.evaluate(opaque_names) == names[-1:]
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_knots_of_a_skewed_column_are_spaced_evenly(page, tmp_path):
    size = np.random.default_rng(0).lognormal(2, 2, 500).round(2)
    frame = pd.DataFrame({"size": size, "y": np.sin(np.log(size + 1))})
    open_path_report(page, PathRun(tmp_path / "run", frame, "model.kind=linear", "path.terms=additive"), 360)
    ticks = list(map(float, get_visible_texts(page, "#curves .xtick text")))
    assert (ticks[0], ticks[-1]) == pytest.approx((size.min(), size.max()), rel=0.01)
    assert len(ticks) == 3
    assert ticks[1] < size.max() / 10


def test_interacting_columns_with_a_shared_prefix_are_distinct_on_a_phone(page, tmp_path):
    random = np.random.default_rng(0)
    values = random.normal(size=(600, 4)).round(3)
    frame = pd.DataFrame(values, columns=[f"{PREFIX}{days}_days_total" for days in (1, 7, 30, 90)])
    frame["y"] = values[:, 0] * values[:, 1] + values[:, 2] * values[:, 3] + random.normal(size=len(frame))
    open_path_report(
        page, PathRun(tmp_path / "run", frame, "model.kind=linear", "path.terms=interactions"), 360
    )
    for axis in "xy":
        assert len(set(get_visible_texts(page, f"#interaction-map .{axis}tick text"))) == 4
    assert " × ".join(frame.columns[:2]) in get_visible_texts(page, "#pairs .term-name")  # noqa: RUF001
