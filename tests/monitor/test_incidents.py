"""The incident list, in headless Chromium."""

import numpy as np
from playwright.sync_api import expect

from tests.monitor.support import IMAGE, assert_charts_have_data, generate_markup_events
from tests.runtime.support import generate_events

GET_MISSING_FRACTIONS = "(chart) => chart.data.map(({ y, customdata }) => y[customdata.indexOf('missing')])"


def test_settled_incident_shows_its_numbers_start_and_histograms(page, open_report, tmp_path):
    frame, rows = generate_events(50_000), np.arange(50_000)
    frame["time"] = 1_700_000_000 + 10 * rows
    frame.loc[(rows >= 16_000) & (np.random.default_rng(0).random(len(rows)) < 0.6), "x"] = np.nan
    open_report(frame, "data.time=time")
    incident = page.locator("#incidents .incident")
    expect(incident).to_contain_text("settled")
    expect(incident).to_contain_text("missing rose from 0% to ")
    expect(incident).to_contain_text("Began near event 16,000, 2023-11-16 18:4")
    assert incident.locator(".chart").count() == 0

    incident.locator("summary").click()
    assert_charts_have_data(page, "incidents")
    before, after = incident.locator(".chart").evaluate(GET_MISSING_FRACTIONS)
    assert before == 0
    assert 0.55 < after < 0.65
    page.screenshot(path=tmp_path / "wide.png")
    page.set_viewport_size({"width": 360, "height": 700})
    page.wait_for_function("() => document.querySelector('#incidents .main-svg').clientWidth < 340")
    page.wait_for_function("() => document.documentElement.scrollWidth <= innerWidth")
    page.locator("#incidents").screenshot(path=tmp_path / "narrow.png")


def test_record_with_only_the_required_keys_is_listed(page, open_report):
    open_report(generate_markup_events(300))
    record = {"row": 200, "state": "open", "kind": "promotion", "feature": None, "features": []}
    page.evaluate(
        "(record) => { latestData.drift.recent_incidents = [record]; showDashboard(latestData); }",
        record | {"effect": None, "message": IMAGE},
    )
    expect(page.locator("#incidents .incident")).to_have_text(f"openpromotionevent 200{IMAGE}")
