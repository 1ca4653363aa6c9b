import cProfile
import importlib.util
import itertools
import logging
import sys
import textwrap
import threading

import pytest
import torch
from torch import nn

import npu_testkit as nt
from tests.allowed import accepted
from tests.golden.edits import EDITS

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.*torch.jit.*", "ignore:The .grad attribute")

HEADER = (
    "import argparse, collections, contextvars, enum, functools, os, pathlib, typing, torch\nfrom torch import nn\n"
)


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """Load files as a fresh process would, each time from another folder and under another name."""
    numbers, loaded = itertools.count(), []
    monkeypatch.setenv("EDITED_FACTOR", "")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def unload():
        for name in [name for name in sys.modules if name.startswith("edited_")]:
            del sys.modules[name]
        for module in loaded:
            if library := vars(module).pop("library", None):
                library._destroy()

    def load(source, mode, ignore=(), **others):
        unload()
        folder = tmp_path / f"checkout{next(numbers)}"
        for name, text in {"main": source, **others}.items():
            path = folder / f"{name.replace('__DOT__', '/')}.py"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(HEADER + textwrap.dedent(text))
        monkeypatch.syspath_prepend(folder)
        spec = importlib.util.spec_from_file_location(f"edited_{folder.name}", folder / "main.py")
        loaded.append(module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
        module.recorded = nt.golden(tmp_path / "goldens", mode=mode, ignore=ignore)(module.reference)
        return module

    yield load
    unload()


def outcome(function):
    x = torch.ones(2, requires_grad=True)
    result = function(x)
    return result.tolist(), torch.autograd.grad(result.sum(), x)[0].tolist() if result.requires_grad else None


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_makes_the_entry_stale_and_a_move_does_not(checkout, name):
    if "jit" in EDITS[name] and not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    source = textwrap.dedent(EDITS[name])
    first = outcome(checkout(source.replace("KK", "2"), "auto").recorded)
    moved = checkout(f"# moved\ndef unrelated(): ...\n{source.replace('KK', '2')}", "replay")
    assert outcome(moved.recorded) == first == outcome(moved.reference)
    edited = checkout(source.replace("KK", "3"), "replay")
    with pytest.raises(ValueError, match="is stale"):
        outcome(edited.recorded)
    assert outcome(edited.reference) != first


IMPORTS = {
    "statement": "from edited_package.scaling import scale\n    return scale(x)",
    "dotted": "import edited_package.scaling\n    return edited_package.scaling.scale(x)",
    "by name": "import importlib\n    return importlib.import_module('edited_package.scaling').scale(x)",
}


def package(factor, comment=""):
    return {
        "edited_package__DOT____init__": "",
        "edited_package__DOT__scaling": f"from .values import FACTOR\ndef scale(x):\n {comment}\n return x * FACTOR",
        "edited_package__DOT__values": f"FACTOR = {factor}",
    }


@pytest.mark.parametrize("name", IMPORTS)
def test_what_the_body_imports_is_checked_without_importing_it(checkout, name):
    source = f"def reference(x):\n    {IMPORTS[name]}"
    assert checkout(source, "auto", **package(2)).recorded(1) == 2
    assert checkout(source, "replay", **package(2, "'A docstring.'")).recorded(1) == 2
    with pytest.raises(ValueError, match=r"stale: the module edited_package\.values changed"):
        checkout(source, "replay", **package(3)).recorded(1)
    assert "edited_package" not in sys.modules
    assert checkout(source, "replay", ["edited_package"], **package(3)).recorded(1) == 2
    patched = checkout(source, "replay", **package(2))
    importlib.import_module("edited_package.scaling").FACTOR = 3
    with pytest.raises(ValueError, match=r"stale: edited_package\.scaling\.FACTOR"):
        patched.recorded(1)


def test_entries_that_differ_in_a_module_that_is_not_loaded_are_not_guessed_between(checkout):
    source = "def reference(x):\n    import edited_values\n    return x * edited_values.FACTOR"
    recording = checkout(source, "record", edited_values="FACTOR = 2")
    for importlib.import_module("edited_values").FACTOR in (2, 3):
        recording.recorded(1)
    with pytest.raises(ValueError, match="not loaded here"):
        checkout(source, "replay", edited_values="FACTOR = 2").recorded(1)


def test_an_operator_in_another_module(checkout):
    source = "import edited_ops\ndef reference(x): return torch.ops.edits.other(x)"
    ops = """
        @torch.library.custom_op("edits::other", mutates_args=())
        def op(x: torch.Tensor) -> torch.Tensor: return x * FACTOR
        FACTOR, UNREAD = {}, {}
    """
    x = torch.ones(1)
    checkout(source, "auto", edited_ops=ops.format(2, 0)).recorded(x)
    assert checkout(source, "replay", edited_ops=ops.format(2, 1)).recorded(x) == 2
    with pytest.raises(ValueError, match=r"stale: edited_ops\.FACTOR"):
        checkout(source, "replay", edited_ops=ops.format(3, 0)).recorded(x)
    with accepted("unchecked", "not imported"):
        checkout(source.partition("\n")[2], "replay", edited_ops=ops.format(3, 0)).recorded(x)


UNKNOWN = {
    "steps": "steps = iter(range(2, 9))\ndef reference(x): return x * next(steps)",
    "generator": "generator = torch.Generator()\ndef reference(x): return torch.rand(1, generator=generator).item()",
    "optimizer.steps": """
        class Optimizer:
            steps = 0
            def update(self, results):
                self.steps += 1
                results.append(self.steps * 2)
        optimizer = Optimizer()
        def reference(x):
            optimizer.update(results := [])
            return results""",
    "register": """
        library = torch.library.Library("edits", "FRAGMENT")
        library.define("closed(int x) -> int")
        def register(factor):
            library.impl("closed", lambda x: x * factor, "CompositeImplicitAutograd")
        register(2)
        def reference(x): return torch.ops.edits.closed(x)""",
    "os.environ": "def reference(x): return x * ('PATH' in dict(os.environ))",
    "subprocess": "import subprocess\ndef reference(x): return x + subprocess.call(['true'])",
    "random": "def reference(x): return x + torch.rand(1).item()",
    "HUB_TOKEN": "def reference(x): return x + len(os.getenv('HUB_TOKEN', ''))",
}


@pytest.mark.parametrize("name", UNKNOWN)
def test_what_cannot_be_described_is_refused(checkout, name):
    cause = r"even after a change to (self\.steps|" + name + ")"
    with pytest.raises(ValueError, match=f"was not recorded.*{cause}"):
        checkout(UNKNOWN[name], "auto").recorded(1)
    for mode in ("auto", "replay"):
        with accepted("unchecked", cause) as caught:
            checkout(UNKNOWN[name], mode).recorded(1)
        assert caught[0].filename == __file__
    with pytest.raises(ValueError, match=f"is stale.*{cause}"):
        checkout(UNKNOWN[name], "replay").recorded(1)
    named = str(caught[0].message).partition("a change to ")[2].split()[0]
    checkout(UNKNOWN[name], "record", [named]).recorded(1)
    checkout(UNKNOWN[name], "replay", [named]).recorded(1)


def test_a_cache_that_fills_hides_nothing_else(checkout):
    source = """
        CACHE, FACTOR = {{}}, {}
        class Fn(torch.autograd.Function):
            @staticmethod
            def forward(context, x): return CACHE.setdefault("one", 1) * x * FACTOR
        def reference(x): return Fn.apply(x)
    """
    for mode in ("auto", "replay"):
        module = checkout(source.format(2), mode)
        with accepted("unchecked", "CACHE"):
            assert [module.recorded(torch.tensor(x)) for x in (1, 2)] == [2, 4]
    with pytest.raises(ValueError, match="stale"):
        checkout(source.format(3), "replay").recorded(torch.tensor(1))


def test_logs_locks_and_ignored_callbacks_do_not_count(tmp_path):
    logger, lock, seen, label = logging.getLogger("reference"), threading.Lock(), [], ["first"]

    @nt.golden(tmp_path, ignore=["report"])
    def reference(x, report):
        with lock:
            logger.debug("running")
            seen.append(x)
            report()
        return x

    for _ in range(2):
        reference(1, lambda: label.append(len(label)))
    assert (seen, len(label)) == ([1], 2)


def test_each_setting_keeps_its_own_entry(tmp_path, set_mode):
    settings = threading.local()
    reference = nt.golden(tmp_path)(lambda x: x * settings.factor)
    for mode in ("record", "record", "replay"):
        set_mode(mode)
        assert [reference(1) for settings.factor in (2, 3)] == [2, 3]
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("register", [nn.Module.register_forward_hook, None], ids=["argument", "global"])
def test_a_hook_added_after_recording(tmp_path, set_mode, register):
    def hook(module, args, output):
        return -output

    model, reference = nn.ReLU(), nt.golden(tmp_path)(lambda model, x: model(x))
    reference(model, torch.ones(1))
    set_mode("replay")
    handle = register(model, hook) if register else nn.modules.module.register_module_forward_hook(hook)
    with handle, pytest.raises(ValueError, match=r"stale: .*forward_hooks"):
        reference(model, torch.ones(1))
    assert reference(model, torch.ones(1)) == 1


def test_a_library_function_replaced_after_recording(tmp_path, set_mode, monkeypatch):
    reference = nt.golden(tmp_path)(lambda x: nn.functional.silu(x))
    reference(torch.ones(1))
    set_mode("replay")
    monkeypatch.setattr(nn.functional, "silu", lambda x: x)
    with pytest.raises(ValueError, match=r"stale: nn\.functional\.silu"):
        reference(torch.ones(1))


def test_a_tensors_hook_runs_once(tmp_path):
    weight = torch.ones(1, requires_grad=True)
    weight.register_hook(lambda grad: grad * 3)
    nt.golden(tmp_path)(lambda: weight * 2)().backward()
    assert weight.grad == 6


def test_a_profiler_and_an_interrupt_are_left_in_order(tmp_path):
    def interrupted():
        raise KeyboardInterrupt

    with cProfile.Profile():
        before = sys.getprofile()
        with pytest.raises(KeyboardInterrupt):
            nt.golden(tmp_path)(interrupted)()
        assert sys.getprofile() is before
