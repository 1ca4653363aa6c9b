import importlib.util
import textwrap

import pytest


@pytest.fixture(autouse=True)
def set_mode(monkeypatch):
    monkeypatch.delenv("NPU_TESTKIT_GOLDEN", raising=False)
    return lambda mode: monkeypatch.setenv("NPU_TESTKIT_GOLDEN", mode)


@pytest.fixture
def load_source(tmp_path):
    """Load text as the file references.py, again and again, as a person who edits it between runs would."""

    def load(text, name="references"):
        path = tmp_path / f"{name}.py"
        path.write_text("import torch\nimport npu_testkit as nt\n" + textwrap.dedent(text))
        module = importlib.util.module_from_spec(importlib.util.spec_from_file_location(name, path))
        exec(compile(path.read_text(), path, "exec"), vars(module))
        return module

    return load
