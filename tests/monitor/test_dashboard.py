"""The dashboard and the report, in headless Chromium."""

import re
import subprocess

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.challengers.support import TREE, add_prefix
from tests.monitor.support import (
    IMAGE,
    MARKUP,
    SCRIPT,
    SHORT_DRIFT_WINDOW,
    assert_charts_have_data,
    assert_no_markup_or_undefined_text,
    build_command,
    generate_markup_events,
)
from tests.runtime.support import create_settings, generate_events
from tests.support import run_replay
from tidemill.engine.engine import Engine
from tidemill.monitor.dashboard import write_report
from tidemill.monitor.observer import Monitor
from tidemill.protocols import RunStatus, SourceProgress
from tidemill.runtime.frozen import FrozenRun, inspect_run
from tidemill.settings.loading import load_settings
from tidemill.settings.operations import MonitorSettings
from tidemill.sources.files import FileSource
from tidemill.steps import Step


def test_report_has_every_chart_and_escapes_names(page, open_report):
    open_report(generate_markup_events(30_000, shift_row=22_000), "data.holdout=0.1")
    assert_charts_have_data(page, "loss", "drift", "calibration", "curves", "roc", "precision")
    expect(page.locator("#status")).to_contain_text("Degraded")
    for selector in ("#status", "#incidents", "#top-features", "#curves", "#drift .xtitle"):
        expect(page.locator(selector)).to_contain_text(SCRIPT)
    expect(page.locator("#top-features")).to_contain_text(f"site={IMAGE}")
    expect(page.locator("#metrics")).to_contain_text("Held out")
    assert page.locator("#loss .shapelayer path, #loss .layer-below path").count() >= 1

    page.locator("#drift button", has_text=MARKUP).click()
    expect(page.locator("#drift .xtitle")).to_have_text(MARKUP)
    page.locator("#drift button", has_text="site").click()
    expect(page.locator("#drift .xaxislayer-above")).to_contain_text(IMAGE[:10])
    assert_no_markup_or_undefined_text(page)

    page.emulate_media(color_scheme="dark")
    page.set_viewport_size({"width": 360, "height": 700})
    page.wait_for_function("() => document.documentElement.scrollWidth <= innerWidth")


def test_report_contains_no_sensitive_value(page, open_report, tmp_path):
    frame = generate_markup_events(12_000).replace({"north": "ann@example.org"})
    open_report(frame, 'data.sensitive=["site"]')
    expect(page.locator("#drift")).to_contain_text("site")
    assert "example.org" not in (tmp_path / "run" / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("kind", ["linear", "poisson", "softmax"])
def test_non_binary_models_show_their_own_charts(page, open_report, kind):
    frame = generate_markup_events(3000)
    if kind == "softmax":
        frame["y"] = frame["y"].map({0: SCRIPT, 1: IMAGE})
    open_report(frame, f"model.kind={kind}")
    assert_charts_have_data(page, "loss", "calibration", "means")
    expect(page.locator("#roc")).to_be_hidden()
    assert_no_markup_or_undefined_text(page)


def test_report_renders_for_three_degenerate_events(page, open_report):
    open_report(generate_markup_events(3).assign(y=0, constant=1, absent=None))
    expect(page.locator("#status")).to_contain_text("Warming up")
    assert_no_markup_or_undefined_text(page)


def test_challengers_are_compared_with_the_champion(page, open_report):
    open_report(generate_markup_events(6000), "challengers.flat.l1=10")
    expect(page.locator("#challengers tr", has_text="flat")).to_contain_text("worse")
    expect(page.locator("#challengers tr", has_text="main")).to_contain_text("champion")
    assert_charts_have_data(page, "challengers")
    assert_no_markup_or_undefined_text(page)


def test_unsupervised_model_is_healthy_without_labels(page, tmp_path):
    generate_markup_events(3000).to_csv(tmp_path / "events.csv", index=False)
    clustering = load_settings(
        None, ["model.kind=river", "model.class=river.cluster.KMeans", *SHORT_DRIFT_WINDOW]
    )
    run_replay(tmp_path / "events.csv", tmp_path / "run", clustering)
    page.goto(write_report(FrozenRun(tmp_path / "run")).as_uri())
    expect(page.locator("#status")).to_contain_text("Healthy")
    assert page.locator("#loss").count() == 0
    assert_no_markup_or_undefined_text(page)


def test_path_report_has_four_charts(page, tmp_path):
    frame = generate_markup_events(1500)
    frame["y"] ^= (frame["site"] == "north") & (frame[SCRIPT] > 0)
    frame.to_csv(tmp_path / "events.csv", index=False)
    overrides = ["--set=path.terms=interactions", "--set=path.folds=3", "--set=path.count=12"]
    subprocess.run(
        build_command("path", "events.csv", "--label=y", "--out=run", *overrides), cwd=tmp_path, check=True
    )
    subprocess.run(build_command("report", "run"), cwd=tmp_path, check=True)
    page.goto((tmp_path / "run" / "report.html").as_uri())
    assert_charts_have_data(page, "coefficients", "validation", "interaction-map", "curves")
    assert page.locator("#validation .errorbar").count() == 12
    expect(page.locator("#status")).to_contain_text("held-out deviance")
    expect(page.locator("#pairs")).to_contain_text(SCRIPT)
    for selector in ("#coefficients .legend", "#interaction-map .yaxislayer-above"):
        expect(page.locator(selector)).to_contain_text("<script>")
    assert page.locator("#loss").count() == 0
    assert_no_markup_or_undefined_text(page)


@pytest.mark.parametrize("is_final", [True, False])
def test_live_page_updates_until_the_run_ends(page, page_errors, tmp_path, is_final):
    generate_markup_events(4000).to_csv(tmp_path / "events.csv", index=False)
    run_settings = create_settings("engine.batch_size=1000", *SHORT_DRIFT_WINDOW)
    engine, clock = Engine(run_settings), [0.0]
    with Monitor(MonitorSettings(port=0), tmp_path, lambda: clock[0]) as monitor:
        page.goto(monitor.url)
        expect(page.locator("#status")).to_contain_text("Starting")
        for batch, _ in FileSource([str(tmp_path / "events.csv")], run_settings):
            engine.process_step(Step(events=batch))
            clock[0] += 1000
            monitor.update(RunStatus(engine, SourceProgress(lag=0)))
        expect(page.locator("#version")).to_contain_text("version 4,000")
        expect(page.locator("#status")).to_contain_text("Healthy")
        expect(page.locator("#top-features")).to_contain_text(SCRIPT)
        assert_charts_have_data(page, "loss", "calibration", "roc", "throughput", "lag")
        assert_no_markup_or_undefined_text(page)
        monitor.update(RunStatus(engine, SourceProgress(is_finished=is_final), is_final=is_final))
        expect(page.locator("#mode")).to_have_text("Finished" if is_final else "Live")
        assert page_errors == []
    page.wait_for_event("requestfailed")
    expect(page.locator("#mode")).to_have_text("Finished" if is_final else "Offline")
    page.goto("about:blank")
    page_errors[:] = [text for text in page_errors if "net::ERR_" not in text]


def test_names_with_a_shared_prefix_and_large_losses_are_readable_on_a_phone(page, open_report):
    prefix = "request.context.device.browser.capabilities.screen"
    frame = generate_markup_events(6000)[["y"]]
    for index, suffix in enumerate(["width_in_pixels", "height_in_pixels", "density_in_pixels"]):
        frame[f"{prefix}.{suffix}"] = np.random.default_rng(index).normal(size=len(frame)).round(3)
    frame["y"] = 2e4 * frame.sum(axis=1) + 2e4 * np.random.default_rng(9).normal(size=len(frame))
    name = "challengers.strongly_regularised_linear_model"
    challengers = [f"{name}_{l2}.{setting}" for l2 in (1, 2) for setting in ("kind=linear", f"l2={l2}")]
    open_report(frame, "model.kind=linear", *challengers)
    for width in (1400, 360):
        page.set_viewport_size({"width": width, "height": 700})
        page.wait_for_function("() => document.documentElement.scrollWidth <= innerWidth")
        expect(page.locator(".check strong").first).to_have_text(re.compile(r"[34]\.\d\de8"))
        for panel in ("drift", "top-features"):
            for word in ("width", "height", "density"):
                name = page.locator(f"#{panel} .truncated", has_text=word).first
                page.wait_for_function(
                    "(node) => node.scrollWidth <= node.clientWidth", arg=name.element_handle()
                )
        for node in page.locator(".check strong, #challengers .table, #metrics .table").all():
            assert node.evaluate("(node) => node.scrollWidth <= node.clientWidth"), node.inner_text()
        assert len(set(page.locator("#challengers .legendtext").all_text_contents())) == 3


def test_header_names_the_kind_of_a_promoted_challenger(page, open_report, tmp_path):
    tree = add_prefix("challengers.tree", [*TREE, "promote=true"])
    open_report(generate_events(12_000), "model.l1=10", *tree)
    expect(page.locator("#challengers tr", has_text="tree")).to_contain_text("champion")
    expect(page.locator("#run")).to_contain_text("HoeffdingTreeClassifier model")
    assert inspect_run(tmp_path / "run")["model_kind"] == "river.tree.HoeffdingTreeClassifier"


def test_frozen_metrics_are_shown_beside_the_prequential_ones(page, open_report, tmp_path):
    open_report(generate_events(20_000))
    frozen_loss = FrozenRun(tmp_path / "run").get_summary()["frozen"]["loss"]
    expect(page.locator("#metrics tr", has_text="Loss").locator("[data-heading=Frozen]")).to_have_text(
        f"{frozen_loss:.3f}"
    )
    expect(page.locator("#metrics")).to_contain_text("warm-up is left out")
    expect(page.locator("#checks")).to_contain_text("Frozen loss")
    expect(page.locator("#loss .legend")).to_contain_text("frozen")


def test_reader_changes_the_budget_and_the_costs(page, open_report):
    open_report(generate_events(5000), "evaluation.alert_rate=0.1")

    def get_cell(name, column):
        return page.locator("#decisions tr", has_text=name).locator("td").nth(column)

    expect(get_cell("Events flagged", 2)).to_have_text("10%")
    page.fill("#decisions input[name=alert_percent]", "100")
    expect(get_cell("Recall", 2)).to_have_text("100%")
    recall = float(get_cell("Recall", 1).inner_text().rstrip("%"))
    page.fill("#decisions input[name=false_negative_cost]", "50")
    assert float(get_cell("Recall", 1).inner_text().rstrip("%")) > max(recall, 97)
    expect(page.locator("#metrics")).to_contain_text("Alert precision")
