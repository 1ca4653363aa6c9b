"""Folders of streamed safetensors files."""

import json
import re

import pytest
import torch

from npu_testkit._storage import folders, shards


def write(path, tensors, document=None):
    with folders.writing(path) as writer:
        numbers = [writer.number_of(writer.add(tensor)) for tensor in tensors]
        writer.commit("test", 1, document or {"numbers": numbers})


def read(path):
    with folders.reading(path, "test", 1) as folder:
        return [folder.tensors[number].load() for number in folder.document["numbers"]]


def only_shard(path):
    (shard,) = path.glob("*.safetensors")
    return shard


TENSORS = [
    torch.tensor([True, False, True]),
    torch.arange(24.0).view(1, 2, 3, 4).contiguous(memory_format=torch.channels_last),
    torch.tensor(3, dtype=torch.int8),
    torch.arange(6, dtype=torch.bfloat16).view(2, 3).T,
    torch.empty(0, 3),
    torch.tensor([1 + 2j], dtype=torch.complex128),
]


def test_values_dtypes_and_layouts_come_back(tmp_path):
    write(tmp_path, TENSORS)
    torch.testing.assert_close(read(tmp_path), TENSORS, rtol=0, atol=0, check_stride=True)


def test_the_safetensors_library_reads_the_files(tmp_path):
    library = pytest.importorskip("safetensors.torch")
    write(tmp_path, TENSORS[:5])
    loaded = library.load_file(only_shard(tmp_path))
    torch.testing.assert_close([loaded[str(number)] for number in range(5)], TENSORS[:5], rtol=0, atol=0)


def test_equal_tensors_are_stored_once_and_nearly_equal_ones_twice(tmp_path):
    first = torch.zeros(10_000)
    second = first.clone()
    second[1] = 1
    write(tmp_path, [first, first.clone(), second])
    assert 80_000 < only_shard(tmp_path).stat().st_size < 120_000
    torch.testing.assert_close(read(tmp_path), [first, first, second], rtol=0, atol=0)


def test_a_full_file_is_followed_by_another(tmp_path, monkeypatch):
    tensors = [torch.tensor([number]) for number in range(400)]
    write(tmp_path, tensors)
    assert len(list(tmp_path.glob("*.safetensors"))) == 2 and read(tmp_path) == tensors
    monkeypatch.setattr(shards, "_LARGEST_FILE", 8)
    write(tmp_path, tensors[:3])
    assert len(list(tmp_path.glob("*.safetensors"))) == 3 and read(tmp_path) == tensors[:3]


def test_a_failed_writing_keeps_the_earlier_contents_and_the_users_files(tmp_path):
    (tmp_path / "model.safetensors").write_text("mine")
    write(tmp_path, [torch.ones(1)])
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.raises(KeyboardInterrupt), folders.writing(tmp_path) as writer:
        writer.add(torch.zeros(1))
        raise KeyboardInterrupt
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before and len(before) == 3


def test_two_writers_at_one_path_are_refused(tmp_path):
    with folders.writing(tmp_path), pytest.raises(OSError, match="another process is writing there"):
        write(tmp_path, [])


def flip(position):
    def damage(file):
        content = bytearray(file.read_bytes())
        content[position] ^= 1
        file.write_bytes(content)

    return damage


def edit(**changes):
    return lambda file: file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize(
    ("pattern", "damage", "cause"),
    [
        ("*.safetensors", lambda file: file.write_bytes(file.read_bytes()[:-1]), "it is truncated"),
        ("*.safetensors", lambda file: file.unlink(), "it is missing"),
        ("*.safetensors", flip(-1), "its contents do not match its checksum"),
        ("*.safetensors", flip(20), "its contents do not match its checksum"),
        ("*.json", lambda file: file.write_bytes(file.read_bytes()[:50]), "it is truncated"),
        ("*.json", lambda file: file.write_text("[1]"), "it is damaged"),
        ("*.json", edit(document={"numbers": []}), "its contents do not match its checksum"),
        ("*.json", edit(format="other"), "it is not an npu-testkit test"),
        ("*.json", edit(format_version=2), "it has format version 2"),
    ],
)
def test_damage_is_refused_with_the_name_of_the_file(tmp_path, pattern, damage, cause):
    write(tmp_path, TENSORS)
    (file,) = tmp_path.glob(pattern)
    damage(file)
    with pytest.raises(ValueError, match=re.escape(f"Cannot read {file}: {cause}")):
        read(tmp_path)
