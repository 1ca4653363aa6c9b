"""The settings that the plugin hands to the library through the environment."""

import os

import pytest

import npu_testkit as nt
from npu_testkit._base import probe_settings
from tests.plugin.sessions import run_pytest

SHOW = """
    import os

    def test_show():
        print({name.removeprefix("NPU_TESTKIT_"): value for name, value in os.environ.items() if "NPU_TESTKIT" in name})
"""


def test_ini_settings_reach_the_library_and_end_with_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr("npu_testkit._base.current_run.device_info", None)
    for name in ("CHIP", "DEVICE_COUNT", "TRITON_COMPILE"):
        monkeypatch.delenv(f"NPU_TESTKIT_{name}", raising=False)
    (tmp_path / "card.json").touch()
    (tmp_path / "pytest.ini").write_text(
        "[pytest]\nnpu_chip = '310p'\nnpu_device_count = 02 # two\nnpu_survey = card.json\nnpu_triton_compile = Off\n"
        "npu_standard = allclose(rtol=1e-3, atol=0)\nnpu_may_refuse =\n  layouts\n  sizes: empty\n"
        "npu_roles = out=output\nnpu_reproducers = found\nnpu_probes = sizes\n"
    )
    shown = run_pytest(tmp_path, "-s", "--npu-probes=all", test_it=SHOW).output
    wanted = {
        "CHIP": "310p",
        "DEVICE_COUNT": "2",
        "SURVEY": str(tmp_path / "card.json"),
        "TRITON_COMPILE": "0",
        "STANDARD": "allclose(rtol=1e-3, atol=0)",
        "MAY_REFUSE": "layouts\nsizes: empty",
        "ROLES": "out=output",
        "REPRODUCERS": str(tmp_path / "found"),
        "PROBES": "all",
    }
    for name, value in wanted.items():
        assert f"{name!r}: {value!r}" in shown
    assert "NPU_TESTKIT_PROBES" not in os.environ


@pytest.mark.parametrize(
    ("argument", "text"),
    [
        ("--npu-chip=999", "--npu-chip is '999'; valid values are 910B"),
        ("--npu-device-count=0", "--npu-device-count is '0'; valid values are whole numbers"),
        ("--npu-survey=none.json", "none.json, which is not a file"),
        ("--npu-standard=alclose", "did you mean allclose?"),
        ("--npu-triton-compile=maybe", "valid values are 1, true"),
        ("--npu-probes=size", "--npu-probes names 'size'; valid values are all"),
        ("--npu-may-refuse=sizes: emtpy", "sizes has the classes empty, one"),
        ("--npu-roles=out", "such as out=output"),
        ("--npu-roles=out=result", "the role of out in --npu-roles is 'result'"),
        ("--npu-reproducers=pytest.ini", "a file; give a folder"),
        pytest.param("--npu-device-count=7", "already started the simulator", marks=pytest.mark.simulator),
    ],
)
def test_a_wrong_value_stops_the_run(tmp_path, argument, text):
    nt.device()
    outcome = run_pytest(tmp_path, argument)
    assert outcome.code == pytest.ExitCode.USAGE_ERROR
    assert text in outcome.output


@pytest.mark.parametrize(
    "text",
    ["layouts, sizes: empty", "Layouts\r\n SIZES :Empty", '["layouts", "sizes: empty"]', "layouts; sizes:\u00a0empty,"],
)
def test_names_may_be_written_in_several_ways(text):
    assert probe_settings.parse_names(text, "it") == ("layouts", "sizes: empty")


def test_roles_may_be_written_as_in_python():
    assert probe_settings.parse_roles('{"Out": "Output"}, w = scratch', "it") == {"Out": "output", "w": "scratch"}
