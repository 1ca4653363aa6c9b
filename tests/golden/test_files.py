import json
import shutil
import threading
from pathlib import Path

import pytest
import safetensors.torch
import torch

import npu_testkit as nt
from npu_testkit._base.walker import DEEPEST
from npu_testkit._storage import trees
from tests.allowed import accepted
from tests.processes import run_python

SHIFT = 0.5


def kept(x, sizes, *, name="first"):
    """Its golden in recorded/ is from the first release. Never record it again, and never edit this body."""
    parts = [part * 2 + SHIFT for part in torch.split(x, sizes)]
    return {f"{name}!": parts, "count": len(parts), "half": x.to(torch.bfloat16), "complex": x.detach() * 1j}


@pytest.mark.filterwarnings("error")
def test_the_first_format_and_its_keys_are_still_read():
    x = torch.arange(3.0, requires_grad=True)
    result = nt.golden(Path(__file__).parent / "recorded", mode="replay")(kept)(x, [1, 2])
    assert [part.tolist() for part in result["first!"]] == [[0.5], [2.5, 4.5]]
    assert (result["count"], result["half"].dtype, result["complex"].tolist()) == (2, torch.bfloat16, [0, 1j, 2j])
    result["first!"][1].backward(torch.tensor([1.0, 3.0]))
    assert x.grad.tolist() == [0, 2, 6]


class Tripled(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 3


def kept_in_part(x):
    """Its golden in recorded/ is from the first release too, which did not look behind `apply`."""
    return Tripled.apply(x)


def test_an_entry_of_the_first_release_is_stale_if_it_does_not_cover_all(tmp_path, set_mode, monkeypatch):
    reference = nt.golden(shutil.copytree(Path(__file__).parent / "recorded", tmp_path / "copy"))(kept_in_part)
    set_mode("replay")
    with pytest.raises(ValueError, match=r"is stale.*Tripled\.apply.*not covered by the release"):
        reference(torch.ones(1))
    with accepted("unchecked", r"Tripled\.apply"):
        assert reference(torch.ones(1)) == 3
    set_mode("auto")
    with pytest.warns(UserWarning, match="again, since its golden was stale"):
        assert reference(torch.ones(1)) == 3
    set_mode("replay")
    monkeypatch.setattr(Tripled, "forward", staticmethod(lambda context, x: x))
    with pytest.raises(ValueError, match="is stale"):
        reference(torch.ones(1))


@pytest.fixture
def recorded(tmp_path):
    function = nt.golden(tmp_path)(torch.neg)
    function(torch.ones(64))
    (path,) = tmp_path.iterdir()
    return function, path


def metadata_of(path):
    with safetensors.safe_open(path, "pt") as file:
        return file.metadata()


def test_metadata_names_the_format_device_and_versions(recorded):
    metadata = metadata_of(recorded[1])
    assert (metadata["format_version"], metadata["torch"]) == ("1", torch.__version__)
    assert (metadata["device"].split(",")[0], metadata["npu_testkit"]) == ("cpu", nt.__version__)


@pytest.mark.simulator
def test_a_simulated_recording_says_so(tmp_path):
    assert nt.golden(tmp_path)(torch.neg)(torch.ones(1, device=nt.device())).is_cpu
    assert "SIMULATED" in metadata_of(next(tmp_path.iterdir()))["device"]


def rewrite(path, **changes):
    tensors = safetensors.torch.load(path.read_bytes())
    safetensors.torch.save_file(tensors, path, metadata_of(path) | changes)


def swap_in_another(path):
    nt.golden(path.parent / "other")(torch.neg)(torch.zeros(64))
    shutil.copy(next((path.parent / "other").iterdir()), path)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-8]), "truncated"),
        (lambda path: path.write_bytes(b""), "truncated"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1] + b"\0"), "checksum"),
        (lambda path: torch.save(torch.ones(1), path), "not a safetensors file"),
        (lambda path: safetensors.torch.save_file({"w": torch.ones(1)}, path), "not an npu-testkit golden"),
        (lambda path: rewrite(path, format_version="2"), "format version 2"),
        (lambda path: rewrite(path, tensors=json.dumps([["float32", [5]]])), "damaged"),
        (lambda path: rewrite(path, tensors=json.dumps([["load", [64]]])), "no dtype 'load'"),
        (swap_in_another, "another call"),
    ],
)
def test_a_bad_file_is_named_and_kept_until_recorded_again(recorded, set_mode, damage, cause):
    function, path = recorded
    damage(path)
    for mode in ("auto", "replay"):
        set_mode(mode)
        with pytest.raises(ValueError, match=f"{path.name}.*{cause}"):
            function(torch.ones(64))
    set_mode("record")
    assert function(torch.ones(64)).tolist() == [-1] * 64


def test_a_directory_that_cannot_be_written(recorded):
    with pytest.raises(ValueError, match="Cannot write the golden"):
        nt.golden(recorded[1])(torch.neg)(torch.ones(1))


@pytest.mark.parametrize("extra", [{"base": "tuple"}, {"base": "object"}, {"base": "object", "keys": ["args"]}])
def test_a_class_named_in_a_file_is_never_called(extra):
    record = trees.decode({"class": ["subprocess", "Popen"], "fields": {"args": "text"}, **extra}, [])
    assert record.args == "text"
    assert not hasattr(record, "poll")


def test_writers_of_one_entry_do_not_disturb_each_other(tmp_path):
    function, results = nt.golden(tmp_path, mode="record")(torch.neg), []
    threads = [
        threading.Thread(target=lambda: results.extend(function(torch.ones(9999)).sum() for _ in range(5)))
        for _ in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [-9999] * 20
    assert len(list(tmp_path.iterdir())) == 1


def test_a_process_killed_mid_write_leaves_earlier_goldens_whole(tmp_path):
    pytest.importorskip("resource")
    # The kernel kills the process at the moment that a file passes the size limit.
    code = f"""if True:
        import resource, signal, torch, npu_testkit as nt
        record = nt.golden({str(tmp_path)!r}, mode="record")(torch.neg)
        record(torch.ones(3)), record(torch.ones(100_000))
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
        record(torch.ones(100_000))
    """
    assert run_python("-c", code, COVERAGE_PROCESS_CONFIG=None).returncode < 0
    assert [path.stat().st_size for path in tmp_path.glob(".*.partial")] == [200_000]
    replay = nt.golden(tmp_path, mode="replay")(torch.neg)
    assert [replay(torch.ones(size)).sum() for size in (3, 100_000)] == [-3, -100_000]


def test_a_record_with_keys_is_not_given_a_class_that_has_none():
    node = {"class": ["nowhere", "Gone"], "fields": {"value": 1}, "base": "object"}
    plain = trees.decode(node, [])
    assert trees.decode({**node, "keys": ["value"]}, [])["value"] == plain.value


def nested(depth, wrap):
    value = 1
    for _ in range(depth):
        value = wrap(value)
    return value


@pytest.mark.parametrize("wrap", [lambda value: [value], lambda value: {"key": value}], ids=["lists", "dicts"])
def test_results_nest_to_the_limit_and_no_further(tmp_path, wrap):
    assert nt.golden(tmp_path)(nested)(DEEPEST, wrap) == nested(DEEPEST, wrap)
    with pytest.raises(ValueError, match=str(DEEPEST)):
        nt.golden(tmp_path)(nested)(DEEPEST + 1, wrap)
