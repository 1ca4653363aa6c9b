import json
import os

import pytest
import torch

import npu_testkit as nt
from npu_testkit._cli.survey import cases, command, disagreements, trial
from npu_testkit._device import selection
from npu_testkit._sim import state
from npu_testkit._sim.limits import survey
from npu_testkit._sim.limits.survey import Result, Survey
from tests.limits.calls import on
from tests.processes import run_python

pytestmark = pytest.mark.simulator


def take(dtypes):
    results = {}
    for case in cases.CASES:
        for name in dtypes:
            if (truth := trial.truth_of(case, getattr(torch, name))) is not None:
                row = results.setdefault(case.name, {})
                row[name] = trial.attempt(case, getattr(torch, name), truth, selection.backend())
    return Survey(state.chip.name, True, {}, results)


def outcomes(taken):
    return {(name, dtype): result.outcome for name, row in taken.results.items() for dtype, result in row.items()}


@pytest.fixture
def load(tmp_path, monkeypatch, use_chip):
    def use(taken, chip="910B"):
        path = tmp_path / f"{len([*tmp_path.iterdir()])}.json"
        path.write_bytes(taken.encode())
        assert survey.read(path) == taken
        monkeypatch.setenv("NPU_TESTKIT_SURVEY", str(path))
        use_chip(chip)

    return use


@pytest.mark.parametrize(("surveyed", "simulated"), [("310P", "910B"), ("910B", "310P")])
def test_a_survey_gives_its_chips_refusals_to_another(use_chip, load, surveyed, simulated):
    dtypes = ("bfloat16", "float32", "int32")
    use_chip(surveyed)
    taken = take(dtypes)
    assert taken.results.keys() == {case.name for case in cases.CASES}
    assert [taken.results[name]["int32"].passes for name in ("aten::add", "aten::exp")] == [True, False]
    assert 0 < taken.results["aten::exp"]["float32"].steps <= 1
    use_chip(simulated)
    assert outcomes(take(dtypes)) != outcomes(taken)
    load(taken, simulated)
    assert outcomes(take(dtypes)) == outcomes(taken)


def test_each_trial_is_the_operator_that_it_names(load):
    refusals = {case.name: dict.fromkeys(("float16", "int32"), Result("refused")) for case in cases.CASES}
    load(Survey("Ascend910B3", False, {}, refusals))
    for case in cases.CASES:
        dtype = torch.int32 if "bitwise" in case.name else torch.float16
        arguments = torch.utils._pytree.tree_map_only(
            torch.Tensor, torch.Tensor.npu, case.arguments(cases.Inputs(dtype))
        )
        with pytest.raises(nt.UnsupportedError, match=f"^{case.name} is refused.*survey 0.json of an Ascend910B3"):
            trial._first_result(case.operator(), arguments)


def test_what_a_card_did_overrules_the_tables(load):
    results = {
        "aten::mm": {"float64": Result("runs")},
        "aten::fmax": {"float16": Result("runs")},
        "aten::exp": {"float16": Result("falls back")},
        "aten::mul": {"float32": Result("crashed")},
    }
    load(Survey("Ascend910B3", False, {}, results))
    wide, half = on(2, 2, dtype=torch.float64), on(2)
    assert (wide @ wide).dtype == torch.float64 and torch.fmax(half, half).dtype == torch.float16
    with pytest.warns(nt.PortabilityWarning, match="falls back"):
        half.exp()
    with pytest.warns(nt.PortabilityWarning, match="kernel list"):
        torch.fmax(wide, wide)
    assert (half * half.float()[0]).dtype == torch.float16
    with pytest.raises(nt.UnsupportedError, match="crashed"):
        half * half.float()


WHOLE = json.loads(Survey("Ascend910B3", False, {}, {"aten::add": {"bool": Result("runs")}}).encode())


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (None, "No such file"),
        (b"", "not JSON"),
        (b"\x80\x02\xff", "not JSON"),
        (json.dumps(WHOLE)[:-9].encode(), "cut short"),
        ([1], "other JSON"),
        (WHOLE | {"version": 2}, "version 2"),
        (WHOLE | {"chip": None}, "'chip'"),
        (WHOLE | {"results": {}}, "no results"),
        (WHOLE | {"results": {"aten::add": []}}, "aten::add"),
        (WHOLE | {"results": {"add": {"bool": {"outcome": "runs"}}}}, "'add' is not"),
        (WHOLE | {"results": {"aten::add": {"fp16": {"outcome": "runs"}}}}, "'fp16'"),
        (WHOLE | {"results": {"aten::add": {"bool": {"outcome": "ok"}}}}, "'ok'"),
        (WHOLE | {"results": {"aten::add": {"bool": {"outcome": "runs", "steps": "1"}}}}, "'steps'"),
    ],
)
def test_a_damaged_or_foreign_file_is_named(tmp_path, capsys, content, problem):
    path = tmp_path / "card.json"
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    assert command.main(["--read", str(path)]) == 1
    message = capsys.readouterr().err
    assert str(path) in message and problem in message


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_is_read(tmp_path, encoding):
    (tmp_path / "card.json").write_text(json.dumps(WHOLE, indent=1), encoding=encoding, newline="\r\n")
    assert survey.read(tmp_path / "card.json").chip == "Ascend910B3"


def test_a_bad_output_path_fails_before_the_survey(tmp_path, capsys):
    assert command.main(["-o", str(tmp_path)]) == 1
    assert "is a folder" in capsys.readouterr().err


def test_rounding_steps():
    truth = torch.tensor([1.0, 1.5], dtype=torch.float64)
    assert trial.rounding_steps(truth.half() + torch.tensor([3 * 2**-10, 0]).half(), truth) == 3
    assert trial.rounding_steps(torch.tensor([1, 5]), torch.tensor([1, 3])) == 2
    assert trial.rounding_steps(torch.tensor([1, torch.nan]), truth) is None


def test_the_report_names_what_differs():
    fine = {"float16": Result("runs", 0.5, True), "float32": Result("runs", 9e3, False)}
    found = {
        "aten::add": dict.fromkeys(fine, Result("refused", message="no | kernel")),
        "aten::mm": {"float16": Result("runs", 40, False, "too far"), "float32": fine["float32"]},
    }
    text = disagreements.report(
        Survey("Ascend310P3", False, {"cann": "8.3"}, found),
        Survey("Ascend310P1", True, {}, dict.fromkeys(found, fine)),
    )
    assert "| `aten::add` | float16, float32 | refused | runs | no / kernel |" in text
    assert "| `aten::mm` | float16 | 40 | too far |" in text
    assert "9000" not in text and "cann 8.3" in text and "SIMULATED" not in text


FAULTY_CARD = """
import os, sys, time

if "--multiprocessing-fork" in sys.orig_argv:
    import torch, npu_testkit as nt

    @nt.sim.stand_in("aten::bitwise_not")
    def faulty(x):
        if os.environ["NPU_TESTKIT_CHIP"] != "910B3":  # the simulator with which the survey is compared
            return ~x
        if x.dtype == torch.int8:
            os._exit(70)
        if x.dtype == torch.bool:
            time.sleep(600)
        return x if x.dtype == torch.int32 else ~x
"""


def test_the_command_survives_a_crash_and_a_hang(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(FAULTY_CARD)
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    options = ["survey", "--only", "bitwise_not", "--timeout", "3"]
    done = run_python("-m", "npu_testkit", *options, cwd=tmp_path, PYTHONPATH=path, NPU_TESTKIT_CHIP="910B3")
    assert done.returncode == 0, done.stderr
    taken = survey.read(tmp_path / "npu-survey.json")
    row = taken.results["aten::bitwise_not"]
    assert taken.simulated and taken.chip == "Ascend910B3" and "SIMULATED" in done.stdout
    assert [name for name, result in row.items() if result.outcome == "crashed"] == ["int8", "bool"]
    assert "code 70" in row["int8"].message and "no answer" in row["bool"].message
    assert (row["int32"].passes, row["int64"].passes) == (False, True)
    assert "| `aten::bitwise_not` | int8 | crashed | runs |" in done.stdout and "6/6" in done.stderr
