"""A saved failure fails with the fault in place, and passes with it mended."""

import importlib
import pickle
import runpy
import sys

import pytest
import torch
from torch import nn

import npu_testkit as nt
from npu_testkit._device.selection import backend
from tests.processes import run_python

KERNELS = """
import itertools
import torch

BROKEN = True
launches = itertools.count()

def cells(x):
    return torch.empty(0, dtype=x.dtype, device=x.device).set_(x.untyped_storage())

def tail(x):
    return 2 * x * (torch.arange(x.shape[-1], device=x.device) < 16 if BROKEN else 1)

def strides(x):
    return 2 * (cells(x)[x.storage_offset() :][: x.numel()].view(x.shape) if BROKEN else x)

def unwritten(x):
    blank = torch.empty_like(x)
    return torch.where(blank.isnan().all() & BROKEN, blank, 2 * x)

def overrun(x):
    y = 2 * x
    cells(y)[y.numel() :][: 2 * BROKEN] = 1
    return y

def gaps(x):
    if BROKEN and not x.is_contiguous():
        cells(x)[1] = 0
    return 2 * x

def refusal(x):
    assert x.numel() or not BROKEN
    return 2 * x

def gradient(x):
    return x + (x.detach() if BROKEN else x)

def mutation(x):
    return x.mul_(2).clone() if BROKEN else 2 * x

def unsteady(x):
    return 2 * x * (1 + BROKEN * 2e-7 * (next(launches) % 2))
"""


def double(x):
    return 2 * x


@pytest.fixture
def kernels(tmp_path, monkeypatch):
    (tmp_path / "sent_kernels.py").write_text(KERNELS)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("sent_kernels")
    del sys.modules["sent_kernels"]


def saved(folder, *args, **options):
    with pytest.raises(nt.MismatchError) as caught:
        nt.assert_parity(*args, **options)
    return caught.value.save_reproducer(folder / "saved")


def passes(script, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [str(script), *(arguments or ["cpu"])])
    with pytest.raises((SystemExit, AssertionError)) as ended:
        runpy.run_path(str(script))
    return getattr(ended.value, "code", 1) == 0


@pytest.mark.parametrize(
    ("name", "probes"),
    [
        ("tail", "sizes: unaligned"),
        ("strides", "layouts: transposed"),
        pytest.param("unwritten", "memory", marks=pytest.mark.simulator),  # a caching allocator keeps old poison
        ("overrun", "memory"),
        ("gaps", "layouts: stepped"),
        ("refusal", "sizes: empty"),
        ("gradient", ()),
        ("mutation", ()),
        ("unsteady", "repeat"),
    ],
)
def test_each_kind_of_failure_is_reproduced(kernels, tmp_path, monkeypatch, name, probes):
    x = torch.randn(4, 8, requires_grad=name == "gradient")
    script = saved(tmp_path, getattr(kernels, name), (x,), reference=double, probes=probes)
    assert not passes(script, monkeypatch)
    kernels.BROKEN = False
    assert passes(script, monkeypatch)


def test_a_fresh_process_needs_no_npu_testkit_and_gets_the_smallest_input(kernels, tmp_path):
    script = saved(tmp_path, kernels.tail, (torch.randn(4, 8).half(),), reference=double, probes="sizes: unaligned")
    code = f"import runpy, sys; sys.modules['npu_testkit'] = None; runpy.run_path({str(script)!r})"
    done = run_python("-c", code, cwd=tmp_path)
    assert done.returncode == 1 and "1 elements are off; at (0, 16)" in done.stdout, done.stderr


def test_a_kernel_from_a_test_file_is_copied_with_what_it_uses(tmp_path, monkeypatch):
    class Scaled(nn.Linear):
        def forward(self, x):
            return double(nn.Linear.forward(self, x))

    layer, factor = Scaled(8, 2), 1.5
    script = saved(tmp_path, lambda x: layer(x) * factor, (torch.randn(4, 8),), reference=lambda x: layer(x))
    assert "npu_testkit" not in script.read_text() and not passes(script, monkeypatch)
    script.write_text(script.read_text().replace("factor = 1.5", "factor = 1"))
    assert passes(script, monkeypatch)


@pytest.mark.simulator
def test_a_format_is_kept(kernels, tmp_path, monkeypatch):
    if not backend().has_internal_formats():
        pytest.skip("internal formats are off")
    script = saved(tmp_path, kernels.strides, (torch.randn(4, 8),), reference=double, probes="formats")
    monkeypatch.setitem(sys.modules, "torch_npu", type("Vendor", (), {"npu_format_cast": nt.formats.cast}))
    assert not passes(script, monkeypatch, "npu")
    kernels.BROKEN = False
    assert passes(script, monkeypatch, "npu")


def test_a_setting_saves_every_failure_in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setenv("NPU_TESTKIT_REPRODUCERS", str(tmp_path))
    for _ in range(2):
        with pytest.raises(nt.MismatchError, match=r"Reproducer: .*test_a_setting_saves.*reproduce.py") as caught:
            nt.assert_parity(torch.sin, (torch.randn(4),), reference=torch.cos)
    assert len(list(tmp_path.glob("*/tensors.safetensors"))) == 2
    monkeypatch.setenv("NPU_TESTKIT_REPRODUCERS", __file__)
    with pytest.raises(nt.MismatchError, match="No reproducer was written"):
        nt.assert_parity(torch.sin, (torch.randn(4),), reference=torch.cos)
    with pytest.raises(ValueError, match="in the process that raised it"):
        pickle.loads(pickle.dumps(caught.value)).save_reproducer(tmp_path)
