"""The manual's examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

from tests.processes import run_python

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


@pytest.mark.simulator
def test_examples_run(tmp_path):
    """Each page becomes a test file, so that the tests which its examples define are run too."""
    pages = [page for page in PAGES if examples(page)]
    for page in pages:
        source = "\n\n".join([*examples(page), "def test_page_was_imported(): pass\n"])
        (tmp_path / f"test_{page.stem.replace('-', '_').lower()}.py").write_text(source, encoding="utf-8")
    done = run_python("-m", "pytest", "-v", "-p", "no:randomly", "-p", "no:cacheprovider", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("test_page_was_imported PASSED") == len(pages) > 10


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
