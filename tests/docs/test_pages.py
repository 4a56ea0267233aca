"""The examples in the documentation run, and its relative links resolve."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE_PATTERN = re.compile(r"^```(sh|python) test\n(.*?)^```$", re.MULTILINE | re.DOTALL)
RELATIVE_LINK_PATTERN = re.compile(r"\]\((?!http)([^)#]*)#?([^)]*)\)")


def read_page(page):
    return page.read_text(encoding="utf-8")


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_page(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if EXAMPLE_PATTERN.search(read_page(page))], ids=lambda page: page.name
)
def test_examples_run(page, tmp_path, request):
    """The examples of `page` run in order in one directory, and its Python examples share a namespace."""
    (tmp_path / "replay_data").symlink_to(ROOT / "replay_data")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    if "BROKERS" in read_page(page):
        environment["BROKERS"] = request.getfixturevalue("broker").address
    script = ["import subprocess"]
    for language, code in EXAMPLE_PATTERN.findall(read_page(page)):
        script.append(
            code if language == "python" else f"subprocess.run(['bash', '-ec', {code!r}], check=True)"
        )
    result = subprocess.run(
        [sys.executable, "-c", "\n".join(script)],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-1500:] + result.stderr[-3000:]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for path, anchor in RELATIVE_LINK_PATTERN.findall(EXAMPLE_PATTERN.sub("", read_page(page))):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            assert anchor in list_anchors(target)
