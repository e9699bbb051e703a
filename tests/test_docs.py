"""Runs the Python examples of every page, in order, in an empty folder, and follows its links."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
each_page = pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name)


@each_page
def test_examples_run(page, tmp_path, monkeypatch):
    examples = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    if not examples:
        pytest.skip("the page has no Python examples")
    if any(re.search(r"torch_geometric|hetkern\.(pyg|accelerate)", example) for example in examples):
        pytest.importorskip("torch_geometric")
    monkeypatch.chdir(tmp_path)
    names = {"__name__": __name__}
    for nth, example in enumerate(examples, 1):
        exec(compile(example, f"{page.name}, example {nth}", "exec"), names)


@each_page
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (file or page.name)
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings]
