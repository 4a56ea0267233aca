"""The reports of sparse components and best subsets, in headless Chromium."""

from playwright.sync_api import expect

from tests.paths.commands import PathRun, run_cli, run_components
from tests.paths.frames import generate_survey, generate_visits

MARKUP = "<img src=x onerror=alert(1)>"


def test_page_shows_loadings_as_text_and_variance_against_sparsity(page, tmp_path):
    summary = run_components(tmp_path / "out", generate_survey(500, 20, 4).rename(columns={"q000": MARKUP}))
    page.goto((tmp_path / "out/report.html").as_uri())
    expect(page.locator("#loadings h3")).to_have_count(2)
    assert f"{MARKUP}=a" in page.locator("#loadings .term-name").all_text_contents()
    points = page.locator("#sparsity .js-plotly-plot").evaluate("({data}) => [data[0].x, data[0].y]")
    penalties = summary["components"]["penalties"]
    assert points == [[metrics[key] for metrics in penalties] for key in ("columns", "variance_explained")]


def test_page_plots_subsets_and_criteria_against_size(page, tmp_path):
    run = PathRun(
        tmp_path / "out", generate_visits(), "model.kind=linear", "path.terms=subsets", "path.choose=bic"
    )
    page.goto(f"file://{run_cli('report', run.directory).strip()}")
    for panel in ("coefficients", "validation", "criteria"):
        expect(page.locator(f"#{panel} .xtitle")).to_have_text("subset size")
