import dataclasses
import enum
import functools
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import npu_testkit as nt

SOURCE = """
    import dataclasses, enum, functools

    SCALE = 2
    DEVICE = "cuda"
    calls = 0

    class Mode(enum.Enum):
        FAST = 10

    @dataclasses.dataclass
    class Settings:
        shift: int = 11
        unread: int = 12

    settings = Settings()

    class Layer(torch.nn.Module):
        _EPSILON = 13
        width = 19
        @property
        def gain(self):
            return 14
        @functools.cached_property
        def bias(self):
            return 15
        @staticmethod
        def forward(x):
            return x + 16

    @functools.lru_cache
    def cached():
        return 17

    @torch.no_grad()
    def helper(x, offset=18):
        return helper(x - 1) if x > 1 else x + offset + cached()

    @nt.golden
    def reference(x):
        "Its docstring."
        global calls
        calls += 1
        label = f"{DEVICE}:{Mode.FAST.value:>3}"
        return helper(x) * SCALE + settings.shift + Layer()(x)  # a comment
"""


@pytest.mark.parametrize(
    ("old", "new", "blamed"),
    [
        ("* SCALE", "/ SCALE", "its source"),
        ("SCALE = 2", "SCALE = 2.0", "SCALE"),
        ("+ offset", "- offset", "helper"),
        *[(str(number), "99", "helper") for number in (17, 18)],
        *[(str(number), "99", "Layer") for number in (13, 14, 15, 16, 19)],
        ("10", "99", "Mode"),
        ("11", "99", "settings.shift"),
    ],
)
def test_an_edit_that_matters_makes_the_entry_stale(load_source, set_mode, old, new, blamed):
    load_source(SOURCE).reference(1)
    edited = load_source(SOURCE.replace(old, new))
    set_mode("replay")
    with pytest.raises(ValueError, match=rf"is stale: {blamed} changed since .*goldens"):
        edited.reference(1)
    assert edited.calls == 0
    set_mode("auto")
    with pytest.warns(UserWarning, match="stale") as caught:
        edited.reference(1)
    assert (edited.calls, caught[0].filename) == (1, __file__)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("# a comment", "\n\n"),
        ("Its docstring", "Better"),
        ("helper(x) *", "(helper( x ))*"),
        ("calls = 0", "\n\n    calls = 5"),
        ('"cuda"', '"cpu"'),
        ("12", "99"),
        ("@nt.golden", "@nt.golden(mode='replay')"),
    ],
)
def test_other_edits_keep_the_entry(load_source, set_mode, old, new):
    recorded = load_source(SOURCE).reference(1)
    set_mode("replay")
    assert load_source(SOURCE.replace(old, new), name="moved").reference(1) == recorded


def test_a_file_edited_after_loading_cannot_mislabel_an_entry(load_source, set_mode, tmp_path):
    text = "def helper(): return 1001\n@nt.golden\ndef reference(): return helper()"
    running = load_source(text)
    edited = load_source(text.replace("1001", "2"))
    assert running.reference() == 1001
    set_mode("replay")
    with pytest.raises(ValueError, match="stale"):
        edited.reference()


def test_functions_without_usable_source(tmp_path):
    namespace = {"calls": []}
    for factor in (2, 3, 2):
        exec(f"f = lambda x: calls.append(1) or x in {{5, 6}} or [x * {factor} for _ in 'a']", namespace)
        assert nt.golden(tmp_path)(namespace["f"])(1) == [factor]
    assert len(namespace["calls"]) == 2
    assert [nt.golden(tmp_path)(function)(1) for function in (lambda x: x + 1, lambda x: x + 2)] == [2, 3]


class Colour(enum.Enum):
    RED = 1
    BLUE = 2


@dataclasses.dataclass
class Config:
    size: int


class Plain:
    def __init__(self, size):
        self.size = size
        self.itself = self

    def times(self, x):
        return self.size * x


def linear(fill):
    return nn.Linear(1, 1, bias=False).apply(lambda module: nn.init.constant_(module.weight, fill))


def distinct_arguments():
    ones = torch.ones(2000)
    return [
        *(1, 1.0, True, "1", None, 0.0, -0.0, (1,), [1], {1}, {1: 1}, {1: 2}, slice(1), slice(2), ((1,), 2), (1, (2,))),
        *(ones, ones.double(), ones.view(1, -1), ones.view(torch.int32), ones.index_fill(0, torch.tensor(1000), 2)),
        *(ones.to_sparse(), ones.clone().requires_grad_(), torch.float16, torch.bfloat16, "cpu", "cuda"),
        *(np.ones(2), np.zeros(2), np.float32(1), np.dtype("int8"), np.array([None]), np.add, np.subtract),
        *(Path("a"), Path("b"), Colour.RED, Colour.BLUE, Colour, Config(1), Config(2), Plain(1), Plain(2)),
        *(types.SimpleNamespace(a=1), types.SimpleNamespace(a=2), Plain(1).times, Plain(2).times, np, torch),
        *(linear(1), linear(2), linear(1).eval(), linear(1).forward, linear(2).forward, nn.ELU(1), nn.ELU(2)),
        *(torch.sin, torch.cos, nn.functional.silu, functools.partial(pow, 2), functools.partial(pow, 3)),
    ]


def test_arguments_share_an_entry_just_when_they_are_equal(tmp_path):
    calls = []

    @nt.golden(tmp_path, ignore=["log"])
    def reference(*values, log=None, **options):
        calls.append(1)

    for _ in range(2):
        for argument in distinct_arguments():
            reference(argument, log=object())
        assert len(calls) == len(distinct_arguments())
    calls.clear()
    reference(torch.eye(2), {"a", "b"}, torch.device("cpu"), p=1, q=2)
    reference(torch.eye(2).t(), {"b", "a"}, nt.device(), q=2, p=1)
    assert len(calls) == 1
    with torch.autocast("cpu"):
        reference(1)
    assert len(calls) == 2


@pytest.mark.parametrize("argument", [torch.Generator(), iter([]), torch.ones(1, device="meta")], ids=type)
def test_an_argument_without_a_readable_value_is_refused(tmp_path, argument):
    with pytest.raises(TypeError, match=r"argument x\[0\] is a"):
        nt.golden(tmp_path)(lambda x: 1)([argument])


@pytest.mark.filterwarnings("error")
def test_closures_differ_by_what_they_read(tmp_path):
    state = {"calls": 0}
    opaque = torch.Generator()

    def scaler(options):
        @nt.golden(tmp_path)
        def scale(x):
            state["calls"] += 1
            return x * options["factor"] if opaque and tmp_path else unassigned

        return scale

    assert [scaler({"factor": factor})(1) for factor in (2, 3, 2)] == [2, 3, 2]
    assert state["calls"] == 2
    unassigned = None


def test_methods_depend_on_the_attributes_they_read(tmp_path):
    class Case(nt.TestCase):
        calls = 0

        def factor(self):
            return self.size

        @nt.golden(tmp_path)
        def reference(self, x):
            self.calls += 1
            return x * self.factor() if x else self.absent

        @nt.golden(tmp_path)
        @staticmethod
        def fixed(x):
            return x + 1

    case = Case()
    for case.size, case.noise in [(2, 0), (3, 0), (2, 1)]:
        assert case.reference(5) == 5 * case.size
    assert (case.calls, case.fixed(1)) == (2, 2)


@pytest.mark.ascend
@pytest.mark.filterwarnings("ignore:Recorded")
def test_autocast_on_the_device_has_entries_of_its_own(tmp_path):
    @nt.golden(tmp_path, ignore=["cardless"])  # the kernels of the stand-in runtime are Python
    def reference(x):
        return (x.to("npu") @ x.to("npu")).cpu()

    for _ in range(2):
        with torch.autocast("npu", torch.float16):
            assert reference(torch.eye(8)).dtype == torch.float16
        assert reference(torch.eye(8)).dtype == torch.float32
    assert len(list(tmp_path.glob("*.safetensors"))) == 2


def test_the_mask_of_an_array_counts(tmp_path):
    mean = nt.golden(tmp_path)(lambda values: float(values.mean()))
    assert [mean(np.ma.array([1.0, 3.0], mask=mask)) for mask in ([0, 1], [1, 0])] == [1, 3]
