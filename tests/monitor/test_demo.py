"""`tidemill demo`, run as a command."""

import contextlib
import os
import pty
import re
import signal
import subprocess

from tests.monitor.support import (
    TIMEOUT_SECONDS,
    build_command,
    http_get,
    run_in_background,
    wait_for_dashboard_url,
)
from tests.runtime.support import write_events
from tests.support import wait_until
from tidemill.monitor.server import PortUnavailableError, open_listener
from tidemill.settings.operations import DEFAULT_MONITOR_PORT


def test_non_interactive_demo_exits_even_if_the_default_port_is_in_use(tmp_path):
    options = {"env": os.environ | {"TMPDIR": str(tmp_path)}, "timeout": TIMEOUT_SECONDS, "text": True}
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(PortUnavailableError):
            stack.enter_context(open_listener("127.0.0.1", DEFAULT_MONITOR_PORT))
        result = subprocess.run(
            build_command("demo", "--seconds=1"), capture_output=True, check=True, **options
        )
    assert re.search(r"327,346 events: 32\d,\d+ learned, 0 rejected", result.stdout)
    assert "Dashboard: http://127.0.0.1:" in result.stderr
    assert len(list(tmp_path.glob("tidemill-*/flights/report.html"))) == 1


def test_interactive_demo_opens_the_browser_and_exits_cleanly_on_sigint(tmp_path):
    browser = tmp_path / "browser"
    browser.write_text('#!/bin/sh\necho "$1" > "$0.url"\n')
    browser.chmod(0o755)
    command = build_command("demo", "--seconds=600", "--set=monitor.port=0", "--out", tmp_path / "run")
    controller_fd, terminal_fd = pty.openpty()
    with subprocess.Popen(command, stdout=terminal_fd, env=os.environ | {"BROWSER": str(browser)}) as process:
        try:
            url = wait_until(
                lambda: "".join(path.read_text().strip() for path in tmp_path.glob("*.url")), TIMEOUT_SECONDS
            )
            wait_until(lambda: (http_get(f"{url}view.json").json() or {}).get("version"), TIMEOUT_SECONDS)
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0
    assert b"report.html" in os.read(controller_fd, 10_000)
    os.close(controller_fd)
    os.close(terminal_fd)

    # A second run in the same directory resumes, and `--stay` keeps the dashboard running.
    log = tmp_path / "log"
    with run_in_background([*command, "--seconds=1", "--stay"], log) as process:
        url = wait_for_dashboard_url(process, log)
        wait_until(lambda: "until Ctrl-C" in log.read_text(), TIMEOUT_SECONDS)
        data = http_get(f"{url}view.json").json()
        assert (data["mode"], data["summary"]["events"]) == ("finished", 327_346)
        process.send_signal(signal.SIGINT)
        assert process.wait(TIMEOUT_SECONDS) == 0


def test_replay_without_monitoring_imports_no_server_library(tmp_path):
    events = write_events(tmp_path / "events.csv", 100)
    command = build_command("replay", events, "--label=y", "--out", tmp_path / "run")
    command.insert(1, "-Ximporttime")
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "tidemill.runtime.replay" in imported
    assert not imported & {"starlette", "uvicorn", "prometheus_client", "plotly", "httptools"}
