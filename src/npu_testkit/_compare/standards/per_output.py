"""Standards that stand for others: one for each output of a tuple, a dict or a dataclass, and `same_dtype`."""

from __future__ import annotations

import copy
import inspect
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from npu_testkit._base.walker import check_depth
from npu_testkit._compare.pairs import Pair
from npu_testkit._compare.standard import Standard, Verdict
from npu_testkit._compare.standards.linear import Default

_PATHS_SHOWN = 12

Keys = tuple[object, ...]


class _Chooser(Standard):
    def _judge(self, pair: Pair) -> Verdict:
        return self._at(pair.path)._judge(pair)


@dataclass(frozen=True)
class PerOutput(_Chooser):
    """Standards by the keys that lead to their outputs. None stands for `others`."""

    entries: tuple[tuple[Keys, Standard | None], ...]
    others: Standard | None = None

    def _at(self, path: str) -> Standard:
        chosen = next((standard for keys, standard in self.entries if _leads_to(keys, path)), None)
        return (chosen or self.others or Default())._at(path)

    def _check_paths(self, paths: Collection[str]) -> None:
        for keys, standard in self.entries:
            if standard and not any(_leads_to(keys, path) for path in paths):
                shown = [path or "one value, in no container" for path in list(paths)[:_PATHS_SHOWN]]
                listed = ", ".join(shown + ["..."] * (len(paths) > _PATHS_SHOWN)) or "nothing"
                entry = "".join(f"[{key!r}]" for key in keys)
                raise ValueError(f"standard{entry} matches no output; the check compares {listed}")

    def _with_default(self, default: Standard) -> Standard:
        entries = tuple((keys, standard and standard._with_default(default)) for keys, standard in self.entries)
        return PerOutput(entries, self.others._with_default(default) if self.others else default)


@dataclass(frozen=True)
class SameDtype(_Chooser):
    """Asks a parity check to take the CPU's run at the device's dtype as the truth."""

    inner: Standard | None

    def _at(self, path: str) -> Standard:
        # A marked copy, not a wrapper, so that a check can still tell which kind of standard it has.
        marked = copy.copy((self.inner or Default())._at(path))
        object.__setattr__(marked, "_same_dtype", True)
        return marked

    def _with_default(self, default: Standard) -> Standard:
        return SameDtype(self.inner._with_default(default) if self.inner else default)


def _leads_to(keys: Keys, path: str) -> bool:
    """Tell whether a path is that of the value under these keys, or of something inside that value."""
    steps = [re.escape(f"[{key!r}]") + (rf"|\.{re.escape(key)}" if isinstance(key, str) else "") for key in keys]
    steps[0] = f"(?:output)?(?:{steps[0]})" + (f"|{re.escape(keys[0])}" if isinstance(keys[0], str) else "")
    return re.match("".join(f"(?:{step})" for step in steps) + r"(?:$|[.\[])", path) is not None


def as_standard(given: object, name: str = "standard") -> Standard:
    """Return the standard that a user's argument stands for, or say what is wrong with it."""
    if isinstance(given, Standard):
        return given
    if inspect.isfunction(given) and given.__module__ == "npu_testkit.standards":
        return as_standard(given())
    if isinstance(given, (tuple, list, Mapping)):
        return PerOutput(tuple(entries_of(given)))
    raise TypeError(f"{name} must come from npu_testkit.standards, such as standards.exact(), not {given!r}")


def entries_of(given: object, keys: Keys = ()) -> Iterator[tuple[Keys, Standard | None]]:
    if isinstance(given, (tuple, list, Mapping)):
        check_depth(len(keys))
        for key, item in given.items() if isinstance(given, Mapping) else enumerate(given):
            yield from entries_of(item, (*keys, key))
        return
    name = "standard" + "".join(f"[{key!r}]" for key in keys)
    standard = None if given is None else as_standard(given, name)
    if isinstance(standard, PerOutput):
        yield from ((keys + inner, item or standard.others) for inner, item in standard.entries)
        standard = standard.others
    yield keys, standard
