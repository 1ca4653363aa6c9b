"""A file counts by its content, however the reference comes by its path and reads it."""

import sys

import numpy as np
import pytest

HEAD = """
import functools, os, threading, numpy as np
from pathlib import Path
HERE = Path(__file__).parent
def byte(path): return int(torch.from_file(str(path), size=1, dtype=torch.uint8))
"""
IN_A_THREAD = """
def read(into):
    with open(f'{HERE}/' + 'w.bin'[::-1], 'rb') as file: into += file.read()
def by_thread():
    (thread := threading.Thread(target=read, args=(found := [],))).start()
    thread.join()
    return found[0]
"""
READERS = {
    "joined strings": ("w.bin", "FOLDER = str(HERE)", "byte(os.path.join(FOLDER, 'w.bin'))"),
    "an f-string": ("part-3.bin", "", "byte(f'{HERE}/part-{1 + 2}.bin')"),
    "beside a file": ("w.bin", "CONFIG = HERE / 'config.json'", "byte(CONFIG.with_name('w.bin'))"),
    "a whole folder": ("model/deep/w", "MODEL = HERE / 'model'", "sum(map(byte, MODEL.glob('*/*')))"),
    "a search": ("a/b/w.bin", "", "sum(map(byte, HERE.rglob('*.bin')))"),
    "a listing": ("w", "", "sum(byte(HERE / n) for n in os.listdir(HERE) if len(n) == 1)"),
    "the working folder": ("data/w.bin", "", "byte('data/' + 'w.bin')"),
    "a template for a folder": ("data/a/w.bin", "", "byte('data/{}/w.bin'.format('a'))"),
    "a pattern for folders": ("a/b/c/w.bin", "import glob", "byte(*glob.glob('a/**/w.bin', recursive=True))"),
    "outside the project": ("../far/w.bin", "FILE = HERE.parent / 'far/w.bin'", "int(np.fromfile(FILE, 'u1')[0])"),
    "a computed name": ("nib.w", "", "byte(HERE / 'w.bin'[::-1])"),
    "a variable": ("../w.bin", "os.environ['W_FILE'] = str(HERE.parent / 'w.bin')", "byte(os.getenv('W_FILE'))"),
    "a built name without a folder": ("part3.bin", "", "byte(f'part{1 + 2}.bin')"),
    "an index": ("w.bin", "Path('i.json').write_text('\"w.bin\"')", "byte(Path('i.json').read_text()[1:-1])"),
    "an open file": ("w", "FILE = open('w', 'rb', 0)", "os.pread(FILE.fileno(), 1, 0)[0]"),
    "a thread": ("nib.w", IN_A_THREAD, "by_thread()"),
}


@pytest.fixture
def project(tmp_path, monkeypatch, load_source):
    """Return a function that loads a reference with this body, in a project that is the working folder."""
    (root := tmp_path / "project").mkdir()
    (root / "pyproject.toml").touch()
    monkeypatch.chdir(root)
    monkeypatch.setenv("W_FILE", "")

    def load(setup, body, ignore=()):
        source = f"{HEAD}{setup}\n@nt.golden(ignore={ignore})\ndef reference():\n return {body}"
        return load_source(source, "project/references").reference

    return root, load


def put(path, number):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.uint8([number]).tofile(path)


@pytest.mark.parametrize("name", READERS)
def test_a_changed_file_makes_it_stale(project, set_mode, name):
    (root, load), (file, *source) = project, READERS[name]
    put(root / file, 2)
    assert load(*source)() == 2
    set_mode("replay")
    assert load(*source)() == 2
    put(root / file, 3)
    with pytest.raises(ValueError, match="is stale: the file"):
        load(*source)()


def test_other_files_an_ignored_one_and_one_that_this_machine_lacks_do_not(project, set_mode):
    root, load = project
    source = "", "(HERE / 'log.txt').write_text('x') * byte(HERE / 'w.bin') + 0 * byte(HERE / 'v.bin')", ["v.bin"]
    put(root / "w.bin", 2), put(root / "v.bin", 2)
    assert load(*source)() == 2
    set_mode("replay")
    for file in ("other.bin", "notes.txt", "log.txt", "v.bin", "test_new.py"):
        put(root / file, 9)
    assert load(*source)() == 2
    (root / "w.bin").unlink()
    assert load(*source)() == 2


def test_a_template_for_a_folder_counts_only_what_it_matches(project, set_mode):
    root, load = project
    put(root / "a/w.bin", 2)
    assert load("", "byte('{}/w.bin'.format('A'.lower()))")() == 2
    set_mode("replay")
    put(root / "a/other.bin", 3), put(root / "notes.txt", 3)
    assert load("", "byte('{}/w.bin'.format('A'.lower()))")() == 2


def test_a_file_that_it_asks_for_counts_by_being_there(project, set_mode):
    root, load = project
    put(root / "override.txt", 1)
    assert load("", "(HERE / 'override.txt').exists()")()
    (root / "override.txt").unlink()
    set_mode("replay")
    with pytest.raises(ValueError, match=r"is stale: the file override\.txt"):
        load("", "(HERE / 'override.txt').exists()")()


def test_a_file_that_it_reads_and_changes_is_refused(project):
    root, load = project
    (root / "count.txt").write_text("1")
    with pytest.raises(ValueError, match=r"not recorded.*count\.txt"):
        load("COUNT = HERE / 'count.txt'", "COUNT.write_text(COUNT.read_text() + '1')")()
    assert not (root / "goldens").exists()


def test_no_secret_is_stored(project):
    root, load = project
    assert load("", "2")() == 2
    stored = next((root / "goldens").iterdir())
    stored.unlink()
    module = load("@nt.golden\ndef fetch(api_key): return 3", "0").__wrapped__.__globals__
    assert module["fetch"]("made-up-key") == 3
    assert b"made-up-key" not in next((root / "goldens").iterdir()).read_bytes()


VARIABLES = {
    "a warm cache": ("read = functools.cache(lambda: os.getenv('W_FILE'))\nread()", "read()"),
    "a text": ("", "os.path.expandvars('$W_FILE')"),
    "bytes": ("", "os.environb[b'W_FILE'].decode()"),
    "an import": ("def read():\n import w_settings\n return w_settings.TEXT", "read()"),
}


@pytest.mark.parametrize("name", VARIABLES)
def test_a_changed_variable_makes_it_stale(project, set_mode, monkeypatch, name):
    root, load = project
    (root / "w_settings.py").write_text("import os\nTEXT = os.environ['W_FILE']")
    monkeypatch.syspath_prepend(root)
    monkeypatch.setenv("W_FILE", "2")
    try:
        assert load(*VARIABLES[name])() == "2"
        set_mode("replay")
        monkeypatch.setenv("W_FILE", "3")
        with pytest.raises(ValueError, match="is stale: the environment variable W_FILE"):
            load(*VARIABLES[name])()
    finally:
        sys.modules.pop("w_settings", None)


def test_an_optional_module_counts_once_it_is_there(project, set_mode, monkeypatch):
    root, load = project
    source = "def read():\n try: from w_optional import N\n except ImportError: N = 2\n return N", "read()"
    assert load(*source)() == 2
    (root / "w_optional.py").write_text("N = 3")
    monkeypatch.syspath_prepend(root)
    set_mode("replay")
    with pytest.raises(ValueError, match="is stale: the module w_optional"):
        load(*source)()
