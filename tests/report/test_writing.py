import os
import stat

import pytest
import torch
from torch import nn

import npu_testkit as nt
from npu_testkit._base.files import write_atomically

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX files")


@pytest.mark.parametrize("method", ["save_html", "save_json", "save_inputs"])
@pytest.mark.parametrize("error", [OSError("No space left on device"), KeyboardInterrupt()], ids=type)
def test_a_failed_write_keeps_the_earlier_file_and_none_replaces_the_users(tmp_path, monkeypatch, method, error):
    def fail(descriptor):
        raise error

    report = nt.compare_layers(nn.ELU(1), -torch.ones(2), reference=nn.ELU(2))
    path = tmp_path / "report"
    monkeypatch.setattr("npu_testkit._report.page._CHECKS_WITH_PICTURES", 0)
    path.write_text("the user's")
    with pytest.raises(FileExistsError, match="was kept"):
        getattr(report, method)(path)
    assert path.read_text() == "the user's"
    path.unlink()
    getattr(report, method)(path)
    earlier = path.read_bytes()
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(error)):
        getattr(report, method)(path)
    assert [(file, file.read_bytes()) for file in tmp_path.iterdir()] == [(path, earlier)]


@posix_only
def test_a_link_and_permissions_are_kept(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.touch(0o600)
    link.symlink_to(target)
    write_atomically(link, b"new", b"")
    assert (link.is_symlink(), target.read_bytes(), stat.S_IMODE(target.stat().st_mode)) == (True, b"new", 0o600)


@posix_only
def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    write_atomically(pipe, b"page", b"")
    assert (os.read(reader, 9), pipe.is_fifo()) == (b"page", True)
    os.close(reader)
