import itertools
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest

from npu_testkit import Format
from npu_testkit._plugin.usage import Usage
from tests.plugin.sessions import run_pytest

DRAWS = """
    import numpy as np, pytest
    from helpers import draw

    @pytest.fixture(scope="module")
    def shared():
        return draw()

    @pytest.fixture
    def own():
        return draw()

    def test_a(own, shared):
        print("\\nDREW a", own, shared, draw())

    def test_b(shared):
        print("\\nDREW b", shared, draw())
"""
HELPERS = """
    def draw():
        import npu_testkit as nt
        return nt.create_common_tensor([float, -1, ()], 0, 1, "cpu")[0].item()
"""
RESEEDING_PLUGIN = """
    import numpy as np

    def pytest_addoption(parser):
        parser.addoption("--reset", dest="randomly_reset_seed", default=True)

    def pytest_runtest_setup():
        np.random.seed()

    pytest_runtest_call = pytest_runtest_setup
"""


def draws(folder, *arguments, **files):
    outcome = run_pytest(folder, "-s", *arguments, **files)
    assert outcome.code == 0, outcome.output
    return {line.split()[1]: line.split()[2:] for line in outcome.output.splitlines() if line.startswith("DREW")}


@pytest.mark.parametrize("conftest", ["", RESEEDING_PLUGIN], ids=["alone", "beside_pytest_randomly"])
def test_inputs_do_not_depend_on_order(tmp_path, conftest):
    forward = draws(tmp_path, test_it=DRAWS, helpers=HELPERS, conftest=conftest)
    assert len(set(forward["a"])) == 3
    assert draws(tmp_path, "test_it.py::test_b", "test_it.py::test_a") == forward
    reseeded = draws(tmp_path, "--npu-seed=7")
    assert not set(reseeded["a"]) & set(forward["a"])
    assert list(map(float, reseeded["a"][::2])) == np.random.RandomState(7).rand(2).tolist()


def test_a_test_s_own_seed_has_the_last_word(tmp_path):
    source = """
        import numpy as np, pytest
        import npu_testkit

        @pytest.fixture(autouse=True)
        def seed():
            np.random.seed(3)

        def test_it(tmp_path):
            print("\\nDREW it", np.random.rand())
    """
    assert draws(tmp_path, test_it=source) == {"it": [str(np.random.RandomState(3).rand())]}


def test_only_tests_that_reach_the_library_are_seeded(tmp_path):
    conftest = """
        import pytest
        from npu_testkit import Format

        @pytest.fixture
        def layout(): ...
    """
    source = """
        import numpy as np

        def test_with(layout):
            print("\\nDREW with", np.random.rand())

        def test_without():
            print("\\nDREW without", np.random.rand())
    """
    stream = np.random.RandomState(666)
    assert draws(tmp_path, conftest=conftest, test_it=source) == {
        "with": [str(stream.rand())],
        "without": [str(stream.rand())],
    }


def test_a_long_chain_of_project_modules_is_followed_to_its_end(tmp_path):
    modules = [ModuleType(f"link{index}") for index in range(3000)]
    for module, following in itertools.pairwise([*modules, modules[0]]):
        vars(module).update(__file__=str(tmp_path / "absent.py"), following=following)
    item = SimpleNamespace(module=modules[0])
    assert not Usage(tmp_path).of(item)
    modules[-1].Format = Format
    assert Usage(tmp_path).of(item)
