"""Every relative link in the README and the manual leads to a file, and to a heading if it names one."""

import re

import pytest

from tests.support.helpers import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]


def prose_of(page):
    """Return a page without its fenced code, in which `#` begins a comment and `](` is no link."""
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(encoding="utf-8"), flags=re.MULTILINE | re.DOTALL)


def anchors_of(page):
    """Return the anchors that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ +(.*)", prose_of(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.strip().lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    prose = re.sub(r"`[^`\n]*`", "", prose_of(page))
    broken = []
    for link in re.findall(r"\]\(([^)\s]+)", prose):
        if "://" in link:
            continue
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(link)
    return broken


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    assert broken_links(page) == []


def test_missing_files_and_headings_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# Ten GPUs, `simulated`\n```sh\n# comment\n```\n"
        "[a](#ten-gpus-simulated) [b](page.md#comment) ![c](gone.png) [d](https://example.org)\n"
    )
    assert broken_links(page) == ["page.md#comment", "gone.png"]
