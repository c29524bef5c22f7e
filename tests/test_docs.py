"""The manual's examples run, and its links lead somewhere."""

import os
import re

import pytest
from harness import ROOT, run

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


def output_of(source, n, folder):
    def script(strategy):
        os.chdir(folder)
        lines = []
        type(strategy).print = lambda self, *values: lines.append(values)
        exec(source, {"__name__": "__main__"})
        return lines

    return run(n, script)[0]


def test_the_tour_prints_the_same_at_any_size(tmp_path):
    tour = examples(ROOT / "docs/tour.md")
    assert output_of(tour, 1, tmp_path) == output_of(tour, 3, tmp_path) != []


@pytest.mark.parametrize("page", [p for p in PAGES if examples(p)], ids=lambda page: page.stem)
def test_examples_run_after_the_tour(page, tmp_path):
    assert output_of(examples(ROOT / "docs/tour.md") + examples(page), 2, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
