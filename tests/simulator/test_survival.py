import json

import pytest

from tests.processes import run_code, run_python
from tests.simulator import hazards

pytestmark = pytest.mark.simulator


def test_no_hazard_kills_the_process():
    done = run_python(hazards.__file__)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == dict.fromkeys(hazards.HAZARDS, 0), done.stderr


def test_start_up_refuses_clearly_and_can_be_tried_again():
    done = run_code(
        """
        import os, pytest, torch, npu_testkit as nt
        with pytest.raises(ValueError, match="NPU_TESTKIT_CHIP is '910Z'; valid values are 910B"):
            nt.device()
        os.environ["NPU_TESTKIT_CHIP"] = "310p"
        with pytest.MonkeyPatch.context() as patch, pytest.raises(nt.DeviceError, match="needs torch 2.10 or newer"):
            patch.setattr(torch, "__version__", type(torch.__version__)("2.9.1"))
            nt.device()
        with pytest.MonkeyPatch.context() as patch, pytest.raises(nt.DeviceError, match="'cuda' has taken it"):
            patch.setattr(torch._C, "_get_privateuse1_backend_name", lambda: "cuda")
            nt.device()
        torch.manual_seed(7)
        with torch.inference_mode():
            nt.device()
        assert torch.npu.initial_seed() == 7
        """,
        NPU_TESTKIT_CHIP="910Z",
    )
    assert done.stderr.count("SIMULATED npu:0 (Ascend310P1)") == 1
