"""A recording watches the threads that its reference starts, whatever other threads do meanwhile."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import npu_testkit as nt


class Pause:
    """Holds a reference in the middle of its recording."""

    def __init__(self):
        self.reached, self.over = threading.Event(), threading.Event()

    def wait(self):
        self.reached.set()
        assert self.over.wait(60)


def scale_by_variable(x, name, pause):
    pause.wait()
    with ThreadPoolExecutor(1) as pool:
        return x * pool.submit(lambda: float(os.environ[name])).result()


def golden(folder, mode):
    return nt.golden(folder, mode=mode, ignore=["pause"])(scale_by_variable)


def start_recording(pool, folder, name):
    pause = Pause()
    result = pool.submit(golden(folder, "record"), torch.ones(2), name, pause)
    assert pause.reached.wait(60)

    def finish():
        pause.over.set()
        return result.result()

    return finish


def test_a_thread_that_other_code_starts_is_no_dependency(tmp_path, monkeypatch):
    monkeypatch.setenv("FIRST_SCALE", "2")
    with ThreadPoolExecutor(1) as pool:
        finish = start_recording(pool, tmp_path, "FIRST_SCALE")
        (other := threading.Thread(target=lambda: os.getenv("UNRELATED"))).start()
        other.join()
        finish()
    monkeypatch.setenv("UNRELATED", "changed")
    assert golden(tmp_path, "replay")(torch.ones(2), "FIRST_SCALE", None).tolist() == [2, 2]


@pytest.mark.parametrize("order", [(0, 1), (1, 0)], ids=["first ends first", "first ends last"])
def test_recordings_that_overlap_each_keep_their_own_threads(tmp_path, monkeypatch, order):
    names, hook = ("FIRST_SCALE", "SECOND_SCALE"), threading.getprofile()
    for name in names:
        monkeypatch.setenv(name, "2")
    with ThreadPoolExecutor(2) as pool:
        finishes = [start_recording(pool, tmp_path, name) for name in names]
        for index in order:
            finishes[index]()
    assert threading.getprofile() is hook
    for changed, other in (names, names[::-1]):
        monkeypatch.setenv(changed, "3")
        monkeypatch.setenv(other, "2")
        assert golden(tmp_path, "replay")(torch.ones(2), other, None).tolist() == [2, 2]
        with pytest.raises(ValueError, match=f"stale.*{changed}"):
            golden(tmp_path, "replay")(torch.ones(2), changed, None)


def test_the_users_profiler_still_gets_the_other_threads(tmp_path, monkeypatch):
    def profiler(frame, event, result):
        pass

    monkeypatch.setenv("FIRST_SCALE", "2")
    monkeypatch.setattr(threading, "_profile_hook", profiler)
    with ThreadPoolExecutor(2) as pool:
        finish = start_recording(pool, tmp_path, "FIRST_SCALE")
        found = pool.submit(sys.getprofile).result()
        finish()
    assert found is profiler
