"""What a recorded call depended on beyond its key. This is stored in the entry, and checked before it is replayed.

The objects that the reference can reach are digested afresh at each call (`State`). What was found only by watching
it run is stored as a `Fact`, which says where to look again.
"""

from __future__ import annotations

import ast
import collections
import contextlib
import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, Literal, NamedTuple

import torch

from npu_testkit._base.source import names_read, nested_code, parse_file, read_source
from npu_testkit._execution.randomness import host_streams
from npu_testkit._golden import project
from npu_testkit._golden.fingerprint import MISSING, Fingerprinter, Met, digest, plain_digest
from npu_testkit._golden.key import Reference
from npu_testkit._golden.overlooked import Overlooked
from npu_testkit._golden.paths import Paths
from npu_testkit._golden.state import State
from npu_testkit._golden.tracing import Trace

NOT_COVERED = "not covered by the release that recorded this entry"

_Place = tuple[str, str, int]
_INDIRECT = {("globals",), ("open",), ("os", "environ"), ("os", "getenv"), ("torch", "ops")}
_UNWATCHED = {"ctypes", "socket", "subprocess"}
_VARIABLE_READ = re.compile(r"(?:environ\[|environ\.get\(|getenv\()'(\w+)'")
_SECRET = re.compile(r"(?i)(?<![a-z])(token|secret|passw(or)?d|credentials?|(api|access|private)_?key)(?![a-z])")


class Fact(NamedTuple):
    kind: Literal["variable", "file", "module", "function", "global"]
    name: str
    module: str = ""
    """Empty for the reference's own, whose name depends on how it was started."""
    file: str = ""
    """Relative to the reference's folder. Outside its project, it is empty for code and absolute for data."""

    def __str__(self) -> str:
        if self.kind in ("function", "global"):
            return ".".join(filter(None, (self.module, self.name or "<lambda>")))
        return f"the {'environment variable' if self.kind == 'variable' else self.kind} {self.name}"


@dataclass(frozen=True)
class Record:
    """The stored form. `changing` names what the reference changes as it runs, which replaying cannot follow.

    `paths` has an empty digest for a file that the reference only writes, and is None in an entry of release 0.2.0.
    """

    state: dict[str, str] = field(default_factory=dict)
    facts: list[list[str]] = field(default_factory=list)
    changing: list[str] = field(default_factory=list)
    unknown: dict[str, str] = field(default_factory=dict)
    paths: dict[str, str] | None = None


class Dependencies:
    """Those of one call.

    Args:
        key: What digested the call.
        reference: What is called.
    """

    def __init__(self, key: Fingerprinter, reference: Reference) -> None:
        self._key, self._changing = key, reference.changing
        self._states: dict[frozenset[str], State] = {}
        functions = sorted((met.value for met in _functions([key])), key=lambda found: found is not reference.inner)
        self._own: dict[str, Any] = functions[0].__globals__ if functions else {}
        self._folder = Path(self._own.get("__file__") or "reference").resolve().parent
        self._trace = Trace(key.is_users_file, self._on_code)
        self._environment, self._autocast = dict(os.environ), _device_autocast()
        self._covered: set[_Place] = set()
        self._found: dict[Fact, State | None] = {}  # with a global's state before its first use
        self._unknown: dict[str, str] = {}
        self._rewritten: set[str] = set()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Run the reference, or its backward pass, inside this."""
        before = State(self._key).add_overlooked(self._key.met)
        ignored = [State(self._key).add_whole(Met("", value)) for value in (*self._key.ignored, *before.ignored)]
        for met in _functions([self._key, before, *ignored]):
            self._covered.update(map(_place, nested_code(met.value.__code__)))
        files, streams = self._paths().digests(self._key.ignore, {}), _streams()
        try:
            with self._trace.watching():
                yield
        finally:
            after = self._paths().digests(self._key.ignore, {})
            self._rewritten |= {name for name in files | after if files.get(name) != after.get(name)}
            if streams != _streams() and not {"manual_seed", "seed"} & self._names():
                self._unknown["random"] = "it draws from a global generator that it does not seed"
            self._changing |= State(self._key).add_overlooked(self._key.met).changed_from(before)
            for fact, earlier in self._found.items():
                if earlier and (now := self._global(fact, (), structure_only=True)):
                    self._changing |= now.changed_from(earlier)

    def record(self) -> dict[str, Any]:
        changing = sorted(self._changing)
        state = self._state(changing)
        unknown = self._unknown | state.unknown | dict.fromkeys(changing, "changed by the reference as it runs")
        trace, variables = self._trace, self._trace.variables
        if trace.lists_variables:
            variables, unknown["os.environ"] = set(), "read as a whole"
        secrets = set(filter(is_secret, variables))
        unknown |= dict.fromkeys(secrets, "it may be a secret, of which not even a digest is stored")
        unknown |= dict.fromkeys(trace.unwatched, "what it reads cannot be watched")
        facts = {*self._found, *self._imported(state)}
        facts |= {Fact("variable", name) for name in variables | self._variables_named(facts) if not is_secret(name)}
        outputs = {self._relative(file) or Path(file).name for file in trace.written_files - trace.read_files}
        changed_files = self._rewritten - outputs
        for file in self._files_read():
            if str(file) in trace.written_files:
                changed_files.add(file.name)
            facts.add(Fact("file", file.name, file=self._relative(file) or str(file)))
        unknown |= dict.fromkeys(changed_files, "changed by the reference as it runs")
        paths = self._paths().digests(self._key.ignore, unknown)
        paths |= dict.fromkeys(self._rewritten | (outputs & paths.keys()), "")
        observed = [(fact, self._observe(fact, changing, unknown)) for fact in sorted(facts)]
        stored = [[*fact, found] for fact, found in observed if found]
        return asdict(Record(state.digests, stored, changing, self._not_ignored(unknown), paths))

    def compare(self, stored: Mapping[str, Any]) -> tuple[list[str], dict[str, str]]:
        """Return what has changed since an entry was recorded, and what cannot be checked, with the reason."""
        record = Record(**stored)
        now, unknown = self._state(record.changing).digests, dict(record.unknown)
        changed = [name for name in sorted({*now, *record.state}) if now.get(name) != record.state.get(name)]
        facts = {Fact._make(fields): found for *fields, found in record.facts}
        modules = {fact.module for fact in facts if fact.kind == "module"}
        for fact, recorded in facts.items():
            if (found := self._observe(fact, record.changing, {})) not in (None, recorded):
                changed.append(str(fact))
            elif not found and fact.kind == "global" and fact.module not in modules and self._file(fact):
                unknown[str(fact)] = "in a module that is not imported"
        appeared = (fact for fact in self._imported(self._state(record.changing)) if fact.kind == "module")
        changed += [str(fact) for fact in appeared if record.paths is not None and fact.module not in modules]
        paths = self._paths()
        there = paths.digests(self._key.ignore, unknown)
        if record.paths is None:
            opened = {fact.file for fact in facts if fact.kind == "file"}
            unknown |= dict.fromkeys((there.keys() - opened) | (_UNWATCHED & self._names()), NOT_COVERED)
        else:  # the machine that replays need not have the files
            gone = record.paths.keys() - there.keys() - set(self._key.ignore) if paths.asks_what_exists else set()
            names = sorted(there.keys() | gone)
            changed += [f"the file {name}" for name in names if record.paths.get(name) not in ("", there.get(name))]
        return [name for name in dict.fromkeys(changed) if name not in self._key.ignore], self._not_ignored(unknown)

    def beyond_key(self) -> dict[str, str]:
        """Name what can be seen, without running the reference, to lie outside its key."""
        state = self._state(())
        reads = {chain[:2] for met in _functions([self._key]) for chain in read_source(met.value.__code__).reads}
        names = {".".join(chain) for chain in reads & _INDIRECT} | self.compare({"state": state.digests})[1].keys()
        modules = (fact.name for fact in self._imported(state) if fact.kind == "module")
        return self._not_ignored(dict.fromkeys({*state.digests, *state.unknown, *modules, *names}, NOT_COVERED))

    def _not_ignored(self, unknown: Mapping[str, str]) -> dict[str, str]:
        return {name: why for name, why in sorted(unknown.items()) if name not in self._key.ignore}

    def _code(self) -> list[CodeType]:
        return [code for met in _functions([self._key, self._state(())]) for code in nested_code(met.value.__code__)]

    def _names(self) -> set[str]:
        return {name for code in self._code() for name in code.co_names}

    def _paths(self) -> Paths:
        constants = [each for code in self._code() for each in code.co_consts]
        constants += [each for several in constants if isinstance(several, tuple | frozenset) for each in several]
        texts = {*self._key.texts, *self._state(()).texts, *(each for each in constants if isinstance(each, str))}
        return Paths(texts, self._names(), self._folder)

    def _variables_named(self, facts: Collection[Fact]) -> set[str]:
        """Find the variables that an import or a cache may have read before the recording began."""
        files = (self._file(fact) or "" for fact in facts if fact.kind == "module")
        trees: list[ast.AST | None] = [parse_file(file)[0] for file in files if file.endswith(".py")]
        trees += [read_source(code).node for code in self._code() if {"environ", "getenv"} & set(code.co_names)]
        return {name for tree in trees if tree for name in _VARIABLE_READ.findall(ast.unparse(tree))}

    def _files_read(self) -> Iterator[Path]:
        """Outside the project, libraries read files of their own. There only those count that the user's code names."""
        trace = self._trace
        names = trace.read_files | (set() if trace.lists_variables else trace.named_files)
        on_the_way = {parent for name in names | trace.written_files for parent in Path(name).parents}
        for name in (name for name in names if Path(name) not in on_the_way):
            with contextlib.suppress(OSError, ValueError):  # a string that is no path
                file = Path(name).resolve()
                is_output = str(file) in trace.written_files - trace.read_files
                is_data = file.exists() and file.suffix != ".py" and project.may_be_data(file)
                is_wanted = (name in trace.named_files or self._relative(file)) and len(file.parts) > 2
                if is_data and is_wanted and not (is_output or self._folder.is_relative_to(file)):
                    yield file

    def _state(self, changing: Collection[str]) -> State:
        if (names := frozenset(changing)) not in self._states:
            self._states[names] = State(self._key, names).add_overlooked(self._key.met)
            self._states[names].digests.update(self._autocast)
        return self._states[names]

    def _on_code(self, frame: FrameType) -> None:
        """Note where to find code that is about to run, unless an object that the reference can reach holds it."""
        code, namespace = frame.f_code, frame.f_globals
        is_generated = code.co_filename.startswith("<") and (namespace is not self._own or code.co_name[:2] == "__")
        if _place(code) in self._covered or is_generated or code.co_name.startswith(("__del__", "torch_dynamo_")):
            return
        source = read_source(code)
        if source.node is None and code.co_name.isidentifier() and _place(code)[:2] in {p[:2] for p in self._covered}:
            return  # a copy that was rewritten, as by Triton's interpreter
        self._covered.update(map(_place, nested_code(code)))
        name = project.definition_at(code.co_filename, code.co_firstlineno)
        module = "" if namespace is self._own else namespace["__name__"]
        function = Fact("function", name, module, self._relative(code.co_filename) if module else "")
        if {name, code.co_name, module, module.partition(".")[0], str(function)} & set(self._key.ignore):
            return
        if source.node is None:
            self._unknown[code.co_name] = "code that ran, and whose source cannot be read"
            return
        if hidden := self._hidden_variables(frame):
            self._unknown[name or code.co_name] = f"code that ran, and reads {', '.join(hidden)}"
        self._found[function] = None
        statements = project.statements_about(code.co_filename, name)
        for chain in {*source.receivers, *(chain for node in statements for chain in names_read(node))}:
            is_log = chain in source.receivers and Overlooked(self._key).is_log(namespace.get(chain[0]))
            if chain[0] in namespace and chain[0] not in code.co_varnames and not is_log:
                fact = function._replace(kind="global", name=".".join(chain))
                self._found.setdefault(fact, self._global(fact, (), structure_only=True))
                if self._found[fact] is None and self._namespace(fact) is None:
                    self._unknown[str(fact)] = "in a module that is not in sys.modules"

    def _hidden_variables(self, frame: FrameType) -> list[str]:
        """Name what code reads from a closure or from a `self`, to which no name leads when it does not run."""
        code = frame.f_code
        if frame.f_globals.get("__name__") in self._trace.modules:
            return []
        owner = frame.f_locals.get("self")
        is_known = any(owner is known for known in self._key.namespaces)
        attributes = () if is_known else getattr(owner, "__dict__", ())
        reads = read_source(code).reads
        names = {chain[0] for chain in reads if chain[0] in code.co_freevars}
        return sorted(names | {f"self.{c[1]}" for c in reads if c[0] == "self" and c[1:] and c[1] in attributes})

    def _imported(self, state: State) -> Iterator[Fact]:
        """Yield the user's modules that are imported inside a function, those that they import, and what is read."""
        pending = list(self._trace.modules)
        for met in _functions([self._key, state]):
            source, package = read_source(met.value.__code__), met.value.__globals__.get("__package__")
            if any(chain[:2] == ("sys", "modules") for chain in source.reads):
                pending += [each for each in met.value.__code__.co_consts if each in sys.modules]
            for bound, module, taken in project.imports(source.node, package) if source.node else ():
                pending.append(module)
                if file := self._users_module(module):
                    chains = ((*taken, *chain[1:]) for chain in source.reads if chain[0] == bound)
                    yield from (Fact("global", ".".join(c), module, self._relative(file)) for c in chains if c)
        done = set()
        while pending:
            if (module := pending.pop()) not in done and (file := self._users_module(module)):
                done.add(module)
                yield Fact("module", module, module, self._relative(file))
                package = module if Path(file).stem == "__init__" else module.rpartition(".")[0]
                if file.endswith(".py"):
                    pending += [name for _, name, _ in project.imports(parse_file(file)[0], package)]

    def _users_module(self, name: str) -> str | None:
        if {name, name.partition(".")[0]} & set(self._key.ignore) or not self._key.is_users_file(name, "."):
            return None
        file = project.find_module(name)
        return file if file and self._key.is_users_file(name, file) else None

    def _observe(self, fact: Fact, changing: Collection[str], unknown: dict[str, str]) -> str | None:
        """Digest what a fact points to, or give None if it is ignored or this process does not have it."""
        if {fact.name, fact.module, fact.module.partition(".")[0], str(fact)} & set(self._key.ignore):
            return None
        found: object = None
        if fact.kind == "variable":
            text = self._environment.get(fact.name)
            found = plain_digest(Path(text) if text and Path(text).is_absolute() else text, True)
        elif fact.kind == "global" and (state := self._global(fact, changing)):
            found = sorted(state.digests.items())
            unknown |= state.unknown
        elif fact.kind == "function" and (file := self._file(fact)):
            found = [project.tree_digest(node) for node in project.statements_about(file, fact.name)]
        elif fact.kind in ("file", "module") and (file := self._file(fact)):
            try:
                found = project.path_digest(Path(file), self._key.ignore) or None
            except OverflowError as error:
                unknown[fact.name] = str(error)
        return None if found is None else digest(found)[:20]

    def _global(self, fact: Fact, changing: Collection[str], *, structure_only: bool = False) -> State | None:
        root, *attributes = fact.name.split(".")
        state = State(self._key, changing, structure_only=structure_only)
        met = state.follow(root, (self._namespace(fact) or {}).get(root, MISSING), attributes)
        return state.add_whole(met) if met else None

    def _namespace(self, fact: Fact) -> dict[str, Any] | None:
        if not fact.module:
            return self._own
        file = Path(self._file(fact) or "")
        known = [met.value.__globals__ for met in _functions([self._key])]
        names = [fact.module, *(name for name in list(sys.modules) if name.endswith(file.stem))]
        for namespace in (*known, *(getattr(sys.modules.get(name), "__dict__", {}) for name in names)):
            if Path(namespace.get("__file__") or "-").resolve() == file.resolve():
                return dict(namespace)
        return None

    def _file(self, fact: Fact) -> str | None:
        if not (fact.file or fact.module):
            return self._own.get("__file__")
        if fact.file and (nearby := self._folder / fact.file).exists():
            return str(nearby)
        return project.find_module(fact.module) if fact.module else None

    def _relative(self, file: str | Path) -> str:
        return project.relative(file, self._folder)


def is_secret(name: str) -> bool:
    return bool(_SECRET.search(name))


def disagreements(stored: Sequence[Mapping[str, Any]]) -> list[str]:
    """Name the facts on which entries differ."""
    facts = {tuple(fact) for record in stored for fact in record["facts"]}
    counts = collections.Counter(Fact._make(fact[:-1]) for fact in facts)
    paths = [set(record["paths"].items()) for record in stored if record.get("paths")]
    files = {f"the file {name}" for name, _ in set.union(*paths) - set.intersection(*paths)} if paths else set()
    return sorted({str(fact) for fact, count in counts.items() if count > 1} | files)


def _streams() -> object:
    return host_streams(), sum(generator.get_offset() for generator in torch.cuda.default_generators)


def _device_autocast() -> dict[str, str]:
    """The key holds the CPU's autocast, which a parity check sets to the device's. Any device counts alike."""
    devices = () if torch.is_autocast_enabled("cpu") else ("cuda", "xpu", torch._C._get_privateuse1_backend_name())
    enabled = next(filter(torch.is_autocast_enabled, devices), None)
    return {"autocast": str(torch.get_autocast_dtype(enabled))} if enabled else {}


def _functions(walks: Sequence[Fingerprinter]) -> Iterable[Met]:
    return (met for walk in walks for met in walk.met if met.read == "source")


def _place(code: CodeType) -> _Place:
    return code.co_filename, code.co_name, code.co_firstlineno  # not the object, which torch.compile replaces
