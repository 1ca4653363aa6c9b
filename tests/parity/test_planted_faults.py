import functools
import re

import pytest

import npu_testkit as nt
from npu_testkit._device.selection import backend
from tests.parity.planted_faults import FAULTS


def params():
    return [
        pytest.param(f, id=name, marks=[pytest.mark.ascend] * ("formats" in (f.probe or "")))
        for name, f in FAULTS.items()
    ]


def check(fault, broken, probes):
    nt.assert_parity(functools.partial(fault.kernel, broken), fault.inputs(), reference=fault.reference, probes=probes)


@pytest.mark.parametrize("fault", params())
@pytest.mark.usefixtures("internal_formats")
def test_the_fault_is_caught_by_its_probe_and_explained(fault):
    if backend().info.kind == "no card" and ("C1HWC0" in fault.says or "read_as_nd" in fault.kernel.__name__):
        pytest.skip("the stand-in runtime does not compute the layout of a format")
    with pytest.raises(nt.MismatchError) as caught:
        check(fault, True, fault.probe.split() if fault.probe else ())
    assert re.search(fault.says, str(caught.value)), caught.value


@pytest.mark.parametrize("fault", params())
@pytest.mark.usefixtures("internal_formats")
def test_the_corrected_twin_passes_that_probe(fault):
    check(fault, False, fault.probe.split() if fault.probe else ())


@pytest.mark.parametrize("fault", params()[::12])
def test_all_probes_together_tell_the_twins_apart(fault):
    """`checks/probe_calibration.py` does this for every fault."""
    check(fault, False, "all")
    with pytest.raises(nt.MismatchError):
        check(fault, True, "all")


def test_the_collection_covers_every_probe():
    assert len(FAULTS) >= 40
    probes = {name for fault in FAULTS.values() for name in (fault.probe or "").split()}
    assert probes == {"layouts", "formats", "sizes", "values", "memory", "repeat"}
