import dataclasses

import pytest

import npu_testkit as nt
from npu_testkit._base import chips
from npu_testkit._device.selection import backend
from npu_testkit._sim import machine, startup, state


@pytest.fixture(autouse=True)
def npu(monkeypatch):
    """The simulated device. Its switches are put back after each test, and its once-only warnings are fresh."""
    monkeypatch.setattr(state, "_warned", set())
    for field in dataclasses.fields(state.switches):
        value = getattr(state.switches, field.name)
        monkeypatch.setattr(state.switches, field.name, dict(value) if isinstance(value, dict) else value)
    state.switches.allow_internal_format = state.chip.family.internal_formats  # A3 starts with them off
    return nt.device()


@pytest.fixture
def torch_npu(npu):
    return startup.start()["torch_npu"]


@pytest.fixture
def use_chip(npu, monkeypatch):
    def use(name):
        monkeypatch.setattr(state, "chip", chips.parse(name, "chip")[0])
        monkeypatch.setattr(backend(), "_chip", state.chip)
        for field, value in vars(state.Switches()).items():
            setattr(state.switches, field, value)

    return use


@pytest.fixture
def three_cards(npu, monkeypatch):
    from npu_testkit._sim.patches import current_card

    installed = len(current_card.libraries)
    if machine.count == 1:
        monkeypatch.setattr(machine, "count", 3)
        current_card.install()
    monkeypatch.setattr(machine, "count", 3)
    monkeypatch.setattr(machine.chosen, "card", 0)
    yield
    while len(current_card.libraries) > installed:
        current_card.libraries.pop()._destroy()
