"""The files and folders that a reference can reach by a path. They are found without running it, at every call.

So it does not matter what reads them, or whether a cache has done that already.
"""

from __future__ import annotations

import contextlib
import fnmatch
import glob
import itertools
import os
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path, PurePath

from npu_testkit._golden import project
from npu_testkit._golden.fingerprint import digest

_LISTING = {"iterdir", "listdir", "scandir", "walk"}
_ASKING = {"exists", "is_file", "isfile", "is_dir", "isdir", "FileNotFoundError", "OSError", "ConfigParser"}
_CLIMBING = {"parent", "parents", "dirname", "with_name", "with_suffix", "with_stem"}
_FILE_LIKE = re.compile(r"\S*\.\w{1,12}")
_ENDING = re.compile(r"\.[a-z]\w+")
_FILE_NAME = re.compile(r"(?<![\w./-])[\w./-]+\.[a-z]\w+")
_WILD = re.compile(r"[*?{%]")
_FIELD = re.compile(r"\{.*?\}|%\d*[ds]")
_NAMING_OTHERS = {".cfg", ".ini", ".json", ".toml", ".yaml", ".yml"}
_LARGEST_INDEX = 2**24


class Paths:
    """A folder counts as a whole. Of those that hold the reference, and of the working one, only what the code names.

    Args:
        texts: The paths and strings among the reference's values, and the strings in its code.
        names: Those of the variables and attributes in its code.
        home: The reference's folder.
    """

    def __init__(self, texts: Collection[str | PurePath], names: Collection[str], home: Path) -> None:
        self._names, self._home, self._root = set(names), home, project.root_of(home)
        usable = [each for each in texts if len(str(each)) < 4096 and not re.search(r"[\0\n]", str(each))]
        self._pieces = {part for each in usable for part in PurePath(each).parts} - {os.sep, ".."}
        self._groups: dict[Path, set[Path]] = {}
        self._seen: set[Path] = set()
        for each in usable:
            with contextlib.suppress(OSError, RuntimeError):  # too long for a name, or no such user's home
                self._start_at(Path(each).expanduser(), is_certain=isinstance(each, PurePath))
        # The code may build a name that has no folder.
        self._patterns_in(Path.cwd(), [f"*{each}" for each in map(str, usable) if _ENDING.fullmatch(each)])

    @property
    def asks_what_exists(self) -> bool:
        return not _ASKING.isdisjoint(self._names)

    def digests(self, ignore: Collection[str], unknown: dict[str, str]) -> dict[str, str]:
        """Return what is there, by names that are the same on every machine."""
        found: dict[str, list[str]] = {}
        for label, members in self._groups.items():
            name = project.relative(label, self._home) or label.name
            try:
                kept = [] if {name, label.name} & set(ignore) else sorted(members)
                contents = [(each.name, project.path_digest(each, ignore)) for each in kept]
            except (OSError, OverflowError) as error:
                unknown[name] = str(error)
                continue
            if contents := [each for each in contents if each[1]]:
                found.setdefault(name, []).append(digest(contents))
        return {name: digest(sorted(each))[:20] for name, each in found.items()}

    def _start_at(self, path: Path, *, is_certain: bool) -> None:
        """A plain word such as "data" is rarely meant as a path, and a lone slash joins others."""
        if path.is_absolute() and len(path.parts) <= 2 and not is_certain:
            return
        if is_certain or len(path.parts) > 1 or _FILE_LIKE.fullmatch(path.name):
            self._follow_template(path)
        elif path.name and path.is_dir():
            self._follow(path.absolute(), is_whole=not _LISTING.isdisjoint(self._names))
        if path.is_absolute() and not (path.exists() and _CLIMBING.isdisjoint(self._names)):
            for parent in (path.parent, *(each for each in path.parents if each.is_relative_to(self._root))):
                self._follow(parent, is_whole=False)

    def _follow_template(self, path: Path) -> None:
        fixed = list(itertools.takewhile(lambda part: not _WILD.search(part), path.parts))
        start, rest = Path(*fixed).absolute(), path.parts[len(fixed) :]
        if all(map(_WILD.search, rest)):
            self._follow(start, is_whole=not rest)
            return
        # As in "data/*/w.bin". `**` must not search the whole machine.
        pattern = _FIELD.sub("?*", "/".join(rest))
        for match in glob.glob(pattern, root_dir=start, recursive=start != start.parent):  # noqa: PTH207
            self._follow(start / match, is_whole=True)

    def _follow(self, path: Path, *, is_whole: bool) -> None:
        path = Path(os.path.normpath(path))
        holds_code = path.is_dir() and self._home.is_relative_to(path.resolve())
        if not project.may_be_data(path) or (path.suffix == ".py" and "__file__" in self._names):
            return
        if is_whole and not holds_code:
            if path not in self._groups:
                self._groups[path] = {path}
                self._follow_names_in(path)
        elif path.is_dir() and path not in self._seen:
            self._seen.add(path)
            children = [each for each in path.iterdir() if each.suffix != ".py" or each.name in self._pieces]
            for child in (each for each in children if each.name in self._pieces):
                self._follow(child, is_whole=True)
            self._patterns_in(path, self._patterns(is_whole=is_whole))
            for child in children if {"rglob", "**"} & (self._names | self._pieces) else ():
                self._follow(child, is_whole=False) if child.is_dir() else None

    def _follow_names_in(self, file: Path) -> None:
        """An index or a settings file names other files, as that of a sharded checkpoint does."""
        if file.suffix in _NAMING_OTHERS and file.is_file() and file.stat().st_size < _LARGEST_INDEX:
            for name in set(_FILE_NAME.findall(file.read_text(encoding="utf-8", errors="replace"))):
                for named in filter(os.path.isfile, {file.parent / name, Path(name).absolute()}):
                    self._follow(named, is_whole=True)

    def _patterns_in(self, folder: Path, patterns: Iterable[str]) -> None:
        for pattern in patterns:
            matches = (each for each in folder.iterdir() if fnmatch.fnmatchcase(each.name, pattern))
            data = (each for each in matches if each.suffix != ".py" or each.name in self._pieces)
            self._groups[folder / pattern] = set(filter(project.may_be_data, data))

    def _patterns(self, *, is_whole: bool) -> Iterator[str]:
        """Yield patterns for the names that the code may build, as from the parts of an f-string."""
        if not _LISTING.isdisjoint(self._names) or (is_whole and not any(map(_FILE_LIKE.fullmatch, self._pieces))):
            yield "*"
        for piece in self._pieces:
            if _WILD.search(piece) and not re.search(r"\s", piece) and piece != "**":
                yield _FIELD.sub("*", piece)
            elif re.fullmatch(r"[._-]\S*\w\w", piece):
                yield f"*{piece}"
            elif re.fullmatch(r"\w\w\S*[._-]", piece):
                yield f"{piece}*"
