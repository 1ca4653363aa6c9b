"""Walking and rebuilding nested containers."""

import collections
import dataclasses
import types
from collections.abc import MutableMapping

import pytest
import torch

from npu_testkit._base import walker


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    value: object


class Frozen(dict):
    def __setitem__(self, key, value):
        raise TypeError("frozen")


class Wrapper(MutableMapping):
    def __init__(self, held):
        self.held = held

    def __getitem__(self, key):
        return self.held[key]

    def __setitem__(self, key, value):
        self.held[key] = value

    def __delitem__(self, key):
        del self.held[key]

    def __iter__(self):
        return iter(self.held)

    def __len__(self):
        return len(self.held)


def test_paths():
    value = {"a": [1, Record((2,))], 3: torch.Size([4])}
    assert list(walker.leaves(value, "x")) == [("x['a'][0]", 1), ("x['a'][1].value[0]", 2), ("x[3]", (4,))]


@pytest.mark.parametrize(
    ("value", "kind"),
    [
        ([1], None),
        ((1,), None),
        (collections.namedtuple("Named", "value")(1), None),
        (torch.return_types.max([1, 1]), None),
        (collections.deque([1], maxlen=1), None),
        (collections.defaultdict(list, a=1), None),
        (collections.UserDict(a=1), None),
        (Frozen(a=1), None),
        (Record(1), None),
        (types.MappingProxyType({"a": 1}), dict),
        (Wrapper({"a": 1}), dict),
    ],
)
def test_mapping_keeps_the_type_and_spares_the_original(value, kind):
    mapped = walker.map_leaves(lambda path, leaf: f"{path}={leaf}", value)
    assert type(mapped) is (kind or type(value))
    assert all(leaf == f"{path}=1" for path, leaf in walker.leaves(mapped))
    assert {leaf for _, leaf in walker.leaves(value)} == {1}


def test_a_container_may_repeat_but_not_hold_itself():
    inner = [1]
    assert len(list(walker.leaves([inner, inner]))) == 2
    inner.append(inner)
    with pytest.raises(ValueError, match=r"list at \[1\] contains itself"):
        walker.map_leaves(lambda _, leaf: leaf, inner)
