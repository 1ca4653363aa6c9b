import os
import subprocess
import sys
import threading
import unittest
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import npu_testkit as nt
from npu_testkit import distributed_test
from npu_testkit._testing.distributed import decorator, launch, registry


class Failing(nt.TestCase):
    __test__ = False

    def setUp(self):
        self.answer = 41 + int(os.environ.get("RANK", 0))

    @distributed_test(2)
    def body(self, folder):
        helper = subprocess.Popen(["sleep", "600"])
        (folder / str(dist.get_rank())).write_text(f"{os.getpid()} {helper.pid}")
        assert self.answer == 41
        dist.all_reduce(torch.ones(3, device=self.npu_device))


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True, check=False).stdout
    return state.strip()[:1] not in ("", "Z")


@pytest.mark.simulator
def test_a_failure_names_the_rank_and_where_the_others_were_and_leaves_no_process(tmp_path):
    with pytest.raises(AssertionError) as failure:
        Failing("body").body(tmp_path)
    failed, waiting = str(failure.value).split("Rank 0 of 2 ")
    assert failed.startswith("Rank 1 of 2 failed:")
    assert f'"{__file__}", line' in failed
    assert "assert 42 == 41" in failed
    assert waiting.startswith("waited in all_reduce(float32, SUM) of shape [3] on npu:0")
    assert "dist.all_reduce(torch.ones(3" in waiting
    assert "SIMULATED" in str(failure.value)
    pids = " ".join(file.read_text() for file in tmp_path.iterdir()).split()
    assert len(pids) == 4
    assert not any(map(is_running, pids))


@pytest.fixture
def play(monkeypatch):
    """Run the decorator with small programs for ranks, which report the given messages and import no torch."""
    start = subprocess.Popen

    def run(*scripts, **options):
        def start_script(command, env, **rest):
            script = scripts[int(env["RANK"])]
            program = (
                "import itertools, os, pickle, sys, time; from multiprocessing.connection import Connection\n"
                "from npu_testkit._testing.distributed.messages import *\n"
                "parent = Connection(int(sys.argv[1])); parent.recv()\n"
                f"for message in {script}: parent.send(message); time.sleep(0.01)\n"
                "parent.recv()"
            )
            return start([sys.executable, "-c", program, command[-1]], env=env, **rest)

        monkeypatch.setattr(launch.subprocess, "Popen", start_script)
        distributed_test(len(scripts), **options)(lambda: None)()

    return run


@pytest.mark.simulator
class TestEndings:
    def test_a_deadlock(self, play):
        with pytest.raises(AssertionError, match=r"(?s)deadlock.*0 of 2 waited in recv, at\nhere.*1 of 2 had finished"):
            play("itertools.repeat(Heartbeat('here', 'recv', 7))", "[Outcome()]")

    def test_progress_is_no_deadlock_but_has_a_time_limit(self, play):
        with pytest.raises(AssertionError, match=r"did not finish within 0\.5 s"):
            play("(Heartbeat('here', 'recv', n) for n in itertools.count())", timeout=0.5)

    def test_a_crash(self, play):
        with pytest.raises(AssertionError, match=r"1 of 2 failed:\nIts process ended with signal Killed"):
            play("[Outcome()]", "[os.kill(os.getpid(), 9)]")

    def test_an_exit_is_no_pass(self, play):
        with pytest.raises(AssertionError, match="ended with exit code 0"):
            play("[os._exit(0)]")

    def test_a_skip(self, play):
        with pytest.raises(unittest.SkipTest, match="not today"):
            play("itertools.repeat(Heartbeat('here', 'recv', 7))", "[Outcome('skipped', 'not today')]")

    def test_a_skip_hides_no_later_failure(self, play):
        with pytest.raises(AssertionError, match="wrong sum"):
            play("[*[Heartbeat('here')] * 30, Outcome('failed', 'wrong sum')]", "[Outcome('skipped', 'not today')]")

    def test_warnings_reach_the_test_once(self, play):
        with pytest.warns(FutureWarning, match="soon") as caught:
            play(*["[Outcome(warned=[(pickle.dumps(FutureWarning), 'soon', 'file.py', 1)])]"] * 2)
        assert len(caught) == 1


class TestMisuse:
    @pytest.mark.parametrize(
        ("options", "error"),
        [
            ({"world_size": 0}, ValueError),
            ({"world_size": 2.0}, TypeError),
            ({"timeout": float("nan")}, ValueError),
            ({"backend": 1}, TypeError),
        ],
    )
    def test_options(self, options, error):
        with pytest.raises(error, match=next(iter(options))):
            distributed_test(**options)

    def test_what_would_never_run_is_refused(self):
        async def coroutine(): ...

        for test in (coroutine, lambda: (yield), Failing):
            with pytest.raises(TypeError, match="plain test function"):
                distributed_test(test)

    def test_an_argument_that_cannot_be_sent(self):
        with pytest.raises(TypeError, match="The argument 'lock' cannot be pickled"):
            distributed_test(1)(lambda size, lock: None)(size=1, lock=threading.Lock())

    def test_a_test_that_a_rank_cannot_find(self):
        with pytest.raises(LookupError, match="defined when its module is imported"):
            registry.find((__file__, "inner", 1))

    def test_too_few_real_cards_skip(self, monkeypatch):
        card = SimpleNamespace(
            info=SimpleNamespace(kind="hardware"), device=torch.device("meta"), device_count=lambda: 1
        )
        monkeypatch.setattr(decorator, "device_under_test", lambda: card)
        with pytest.raises(unittest.SkipTest, match="needs 2 devices, and sees 1"):
            distributed_test(lambda: None)()


def test_more_ranks_than_the_limit_are_refused_at_once():
    with pytest.raises(ValueError, match="the limit is 64"):
        nt.distributed_test(world_size=65)
