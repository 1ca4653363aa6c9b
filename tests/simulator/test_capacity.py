import os

import pytest
import torch

from npu_testkit._base import settings
from npu_testkit._sim import machine, usage
from tests.processes import run_code

pytestmark = pytest.mark.simulator
MIB = 1 << 20


@pytest.fixture
def little_room():
    torch.npu.set_per_process_memory_fraction((torch.npu.memory_allocated() + 8 * MIB) / usage.capacity)
    yield
    torch.npu.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize(
    "allocate",
    [
        lambda x: torch.empty(4 * MIB, device="npu"),
        lambda x: torch.zeros(MIB, MIB, device="npu"),
        lambda x: x.expand(4 * MIB).contiguous(),
        lambda x: x.expand(MIB, 1) + x.expand(MIB),
        lambda x: torch.empty(4 * MIB).npu(),
        lambda x: x.clone().resize_(4 * MIB),
    ],
)
def test_memory_runs_out_in_the_vendors_words(little_room, allocate):
    x = torch.ones(1, device="npu")
    with pytest.raises(torch.OutOfMemoryError, match=r"NPU out of memory. Tried to allocate .*iB \(NPU 0; .* allowed;"):
        allocate(x)
    assert x.expand(MIB).sum().item() == MIB


def test_freed_memory_can_be_used_again(little_room):
    for _ in range(3):
        assert torch.empty(6 * MIB, dtype=torch.uint8, device="npu").is_npu


def test_the_cards_together_have_no_more_than_the_host(monkeypatch):
    monkeypatch.setattr(usage, "capacity", usage.capacity)
    monkeypatch.setattr(usage, "of_card", [usage.Usage(card) for card in range(4)])
    monkeypatch.setattr(machine, "count", 4)
    assert machine.host_memory() <= os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for host, card in ((16 << 30, 2 << 30), (1 << 50, usage._CHIPS)):
        monkeypatch.setattr(machine, "host_memory", lambda host=host: host)
        usage.start()
        assert torch.npu.get_device_properties().total_memory == card


def test_the_setting_gives_the_size():
    code = """
        import npu_testkit as nt, pytest, torch
        nt.device()
        assert torch.npu.mem_get_info() == (64 << 20, 64 << 20)
        with pytest.raises(torch.OutOfMemoryError, match="64.00 MiB total capacity.*NPU_TESTKIT_MEMORY sets"):
            torch.empty(65 << 20, dtype=torch.uint8, device="npu")
    """
    run_code(code, NPU_TESTKIT_MEMORY="64MiB")


@pytest.mark.parametrize("text", ["2GiB", " 2 gb ", "2G", "2048MiB", "2147483648", "2.0Gi", '"2GiB"', "\uff12GiB"])
def test_sizes_as_people_type_them(text):
    assert settings.parse_size(text, "size") == 2 << 30


@pytest.mark.parametrize("text", ["64", "0", "-2GiB", "2,5GiB", "lots", "2GiB each"])
def test_a_size_that_is_unclear_is_refused(text):
    with pytest.raises(ValueError, match="such as 512MiB or 2GiB"):
        settings.parse_size(text, "size")
