"""A reproducer takes no more than it needs, and no output harms a file of the user's."""

import argparse
import types
import typing
from pathlib import Path

import pytest
import torch
from torch import nn

import npu_testkit as nt
from tests.plugin.sessions import run_pytest
from tests.processes import run_code

SECRET = "made-up-secret"
X = torch.linspace(-1, 1, 32).view(4, 8)


class Settings(typing.NamedTuple):
    scale: int
    key: str


class Client(nn.Module):
    def __init__(self, secret):
        super().__init__()
        self.options, self.password = {"mode": "triple", "token": secret}, secret

    def forward(self, x):
        return x * (3 if self.options["mode"] == "triple" else 2)


def mismatch(kernel, *args, **kwargs):
    with pytest.raises(nt.MismatchError) as caught:
        nt.assert_parity(kernel, (X, *args), kwargs, reference=lambda x, *_, **__: 2 * x)
    return caught.value


def rerun(script):
    """Return the exit status of a reproducer."""
    with pytest.raises(SystemExit) as caught, pytest.MonkeyPatch.context() as patch:
        patch.setattr("sys.argv", ["reproduce.py", "cpu"])
        exec(compile(script.read_text("utf-8"), script, "exec"), {"__file__": str(script), "__name__": "script"})
    return caught.value.code


def test_it_holds_no_text_that_the_kernel_does_not_use(tmp_path):
    config = {"scale": 3, "hub": {"token": SECRET}}
    nested = types.SimpleNamespace(model=types.SimpleNamespace(scale=3, key=SECRET))
    calls = (lambda x: x * config["scale"],), (lambda x, c: x * c.model.scale, nested), (Client(SECRET),)
    for kind, secret in ((argparse.Namespace, SECRET), (Settings, SECRET), (types.SimpleNamespace, Path(SECRET))):
        calls += ((lambda x, c: x * c.scale, kind(scale=3, key=secret)),)
    for number, call in enumerate(calls):
        script = mismatch(*call).save_reproducer(tmp_path / str(number))
        assert not any(SECRET.encode() in file.read_bytes() for file in script.parent.iterdir())
        assert rerun(script) == 1


@pytest.mark.parametrize("name", ["class", "a-b", "ﬁ", '"""\nraise KeyError\\', "\0"], ids=ascii)
def test_any_name_stays_text(tmp_path, name):
    def kernel(x, **options):
        return x * next(iter(options.values()))

    kernel.__qualname__ = name
    assert rerun(mismatch(kernel, **{name: 3}).save_reproducer(tmp_path)) == 1


def test_it_replaces_its_own_files_but_no_edit(tmp_path):
    error = mismatch(lambda x: 3 * x)
    script = error.save_reproducer(error.save_reproducer(tmp_path).parent)
    script.write_text(edited := script.read_text() + "# a note\n")
    with pytest.raises(FileExistsError, match="was kept"):
        error.save_reproducer(tmp_path)
    assert script.read_text() == edited
    script.unlink()
    (tmp_path / "tensors.safetensors").write_text("weights")
    with pytest.raises(FileExistsError, match="was kept"):
        error.save_reproducer(tmp_path)


def test_a_report_in_place_of_another_file_stops_the_run_at_once(tmp_path):
    (tmp_path / "index.html").write_text("<!DOCTYPE html><title>Our site</title>")
    outcome = run_pytest(tmp_path, "--npu-report=index.html", test_it="def test_it(): ...")
    assert (outcome.code, "was kept" in outcome.output) == (pytest.ExitCode.USAGE_ERROR, True)


def test_the_plugin_keeps_out_of_an_old_pytest():
    code = """
        import pytest, sys
        pytest.__version__ = "6.2.5"
        from npu_testkit._plugin import hooks
        assert not hasattr(hooks, "pytest_plugins") and "npu_testkit._plugin.session" not in sys.modules
        print(hooks.npu_device)
    """
    assert "npu_device" in run_code(code).stdout
