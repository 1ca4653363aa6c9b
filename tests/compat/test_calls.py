import json

import pytest

from tests.compat import calls
from tests.processes import run_code

pytestmark = pytest.mark.simulator


def test_each_call_of_the_table_does_what_it_did_on_the_real_torch_npu():
    code = """
        import json, npu_testkit as nt
        nt.compat.install()
        from tests.compat import calls
        print(json.dumps(calls.outcomes()))
        """
    variables = dict.fromkeys(("NPU_TESTKIT_DEVICE_COUNT", "SET_NPU_DEVICE", "NPU_TESTKIT_ALLOW"))
    done = run_code(code, cwd=calls.TABLE.parents[2], NPU_TESTKIT_CHIP="910B1", **variables)
    assert json.loads(done.stdout.splitlines()[-1]) == calls.recorded()
