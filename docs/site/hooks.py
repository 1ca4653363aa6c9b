"""Add the pages in the repository's root to the site, and fail the build if the API reference lacks a public name."""

import logging
import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[2]
ROOT_PAGES = {
    "README.md": "index.md",
    "README.zh-CN.md": "README.zh-CN.md",
    "CHANGELOG.md": "CHANGELOG.md",
    "CONTRIBUTING.md": "CONTRIBUTING.md",
}
LINK = re.compile(r"(?<=\]\()(?!https?:)[^)#\s]+(?=[)#])")
log = logging.getLogger("mkdocs.hooks")


def on_files(files, config):
    for name, uri in ROOT_PAGES.items():
        files.append(File.generated(config, uri, abs_src_path=str(ROOT / name)))
    for path in [ROOT / "LICENSE", *ROOT.glob("examples/**/*.py"), *ROOT.glob("examples/**/*.yml")]:
        # As .txt, so that a browser shows them instead of downloading them.
        files.append(File.generated(config, site_path(path.relative_to(ROOT).as_posix()), abs_src_path=str(path)))
    return files


def site_path(path):
    """Return where the site has a file, given its path in the repository."""
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    return ROOT_PAGES.get(path, f"{path}.txt")


def on_page_markdown(markdown, page, **_):
    """Links are written for the repository, so that the pages can be read there too."""
    folder = "" if page.file.src_uri in ROOT_PAGES.values() else "docs"

    def for_the_site(link):
        path = posixpath.normpath(posixpath.join(folder, link[0]))
        return site_path(path) if (ROOT / path).exists() else link[0]

    return LINK.sub(for_the_site, markdown)


def on_page_content(html, page, **_):
    """A name is shown only if it has a docstring, or stands under "Attributes" in that of its class."""
    if page.file.src_uri != "api.md":
        return
    for name in re.findall(r"^(?:class )?nt\.([\w.]+)", (ROOT / "tests/public_api.txt").read_text(), re.M):
        if f'"npu_testkit.{name}"' not in html and f"<code>{name.partition('.')[2]}</code></b>" not in html:
            log.warning("the API reference lacks %s: list it in docs/api.md, and give it a docstring", name)
