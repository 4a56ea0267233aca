"""Headless Chromium."""

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.monitor.support import TIMEOUT_SECONDS, find_executable
from tests.runtime.support import create_settings
from tests.support import run_replay
from tidemill.monitor.dashboard import write_report
from tidemill.runtime.frozen import FrozenRun


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=1000 * TIMEOUT_SECONDS)
    with sync_playwright() as playwright:
        flags = [
            "--disable-background-networking",
            "--disable-component-update",
            "--disable-quic",
            "--disable-gpu",
        ]
        yield playwright.chromium.launch(executable_path=find_executable("chromium"), args=flags)


@pytest.fixture
def page_errors():
    return []


@pytest.fixture
def page(browser, page_errors):
    """A page that must have no console message, error, dialog or external request."""

    def record_request(request):
        if not request.url.startswith(("file:", "data:", "http://127.0.0.1:")):
            page_errors.append(request.url)

    page = browser.new_page(viewport={"width": 1400, "height": 900})
    page.set_default_timeout(1000 * TIMEOUT_SECONDS)
    page.on("console", lambda message: page_errors.append(message.text))
    page.on("pageerror", lambda error: page_errors.append(error.stack))
    page.on("dialog", lambda dialog: (page_errors.append(dialog.message), dialog.dismiss()))
    page.on("request", record_request)
    yield page
    page.close()
    assert page_errors == []


@pytest.fixture
def open_report(page, tmp_path):
    def replay_and_open(frame, *assignments):
        frame.to_csv(tmp_path / "events.csv", index=False)
        run_replay(tmp_path / "events.csv", tmp_path / "run", create_settings(*assignments))
        page.goto(write_report(FrozenRun(tmp_path / "run")).as_uri())

    return replay_and_open
