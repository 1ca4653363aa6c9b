"""The manual's examples run, and its links lead somewhere."""

import importlib.util
import re
from pathlib import Path

import pytest

from tests.processes import run_python

ROOT = Path(__file__).parent.parent
ROOT_PAGES = ("README", "README.zh-CN", "CHANGELOG", "CONTRIBUTING")
PAGES = [*(ROOT / f"{name}.md" for name in ROOT_PAGES), *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


@pytest.mark.simulator
def test_examples_run(tmp_path):
    """Each page becomes a test file, so that the tests which its examples define are run too."""
    pages = [page for page in PAGES if examples(page)]
    if importlib.util.find_spec("triton") is None:
        pages.remove(ROOT / "docs/triton.md")
    for page in pages:
        source = "\n\n".join([*examples(page), "def test_page_was_imported(): pass\n"])
        name = re.sub(r"\W", "_", page.stem.lower())
        (tmp_path / f"test_{name}.py").write_text(source, encoding="utf-8")
    done = run_python("-m", "pytest", "-v", "-p", "no:randomly", "-p", "no:cacheprovider", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("test_page_was_imported PASSED") == len(pages) > 10


@pytest.mark.simulator
def test_each_job_of_the_first_page_finds_its_bug(tmp_path):
    page = (ROOT / "docs/getting-started.md").read_text(encoding="utf-8")
    jobs = re.findall(r'^```python title="(.*?)"\n(.*?)^```\n\n[^"]*"(.*?)"', page, re.M | re.S)
    for name, source, _ in jobs:
        (tmp_path / name).write_text(source, encoding="utf-8")
    output = run_python("-m", "pytest", "--npu-compat", "--tb=short", cwd=tmp_path).stdout
    assert "3 failed" in output
    assert all(says in output for *_, says in jobs), output


def numbers(text):
    return set(re.findall(r"[0-9]+(?:[.,][0-9]+)*", text))


def test_the_translated_readme_has_the_same_code_links_and_figures():
    def facts(name):
        text = (ROOT / name).read_text(encoding="utf-8")
        blocks = re.findall(r"^```.*?^```", text, re.M | re.S)
        code = [re.sub(r" *# .*", "", block) for block in blocks]
        links = set(re.findall(r"\]\((?!README)([^)]+)\)", text))
        return code, links, numbers(text)

    assert facts("README.zh-CN.md") == facts("README.md")


def test_the_headline_figures_are_those_of_the_measurements():
    headlines = (ROOT / "README.md").read_text(encoding="utf-8").split("## Figures")[1].split("\n## ")[0]
    measured = (ROOT / "docs/measurements.md").read_text(encoding="utf-8")
    assert set() < numbers(headlines) <= numbers(measured)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.S)
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link
