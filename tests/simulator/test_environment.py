"""torch_npu's own environment variables."""

import pytest
import torch
import torch.distributed as dist

import npu_testkit as nt
from npu_testkit._base import chips
from npu_testkit._sim import environment
from tests.processes import run_python

pytestmark = pytest.mark.simulator


@pytest.fixture
def start_with(monkeypatch):
    for name in ("allocator", "has_jit_compiler", "task_queue_level"):
        monkeypatch.setattr(environment, name, getattr(environment, name))

    def start(chip="910B", **variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        environment.read(chips.parse(chip, "chip")[0])

    return start


def capture():
    with torch.npu.graph(torch.npu.NPUGraph()):
        pass


@pytest.mark.parametrize(
    ("variable", "good", "bad"),
    [
        ("TASK_QUEUE_ENABLE", "on", "3"),  # a word reads as 0
        ("ASCEND_GLOBAL_LOG_LEVEL", " 4", "7"),
        ("ACL_DEVICE_SYNC_TIMEOUT", "60s", "0"),
        ("NPU_ASD_ENABLE", "3", ""),
        ("TORCH_TRANSFER_TO_NPU", "0", "true"),
        ("INF_NAN_MODE_ENABLE", "2", "0"),
        ("PYTORCH_ALLOC_CONF", "", "backend:native"),
        ("PYTORCH_NPU_ALLOC_CONF", "expandable_segments: True", "expandable_segments:true"),
        ("PYTORCH_NPU_ALLOC_CONF", "max_split_size_mb:20,", "max_split_size_mb:19"),
        ("PYTORCH_NPU_ALLOC_CONF", "large_segment_size_mb:11,max_split_size_mb:12", "max_split_size_mb=32"),
        ("PYTORCH_NPU_ALLOC_CONF", "garbage_collection_threshold:0.9", "garbage_collection_threshold:much"),
        ("PYTORCH_NPU_ALLOC_CONF", "roundup_power2_divisions:[256:1,>:4]", "roundup_power2_divisions:3"),
        ("PYTORCH_NPU_ALLOC_CONF", "page_size:1g", "expandable_segments:True,max_split_size_mb:128"),
    ],
)
def test_values(start_with, variable, good, bad):
    start_with(**{variable: good})
    with pytest.raises(nt.DeviceError, match=f"torch_npu refuses {variable}="):
        start_with(**{variable: bad})


def test_a_value_that_depends_on_another_or_on_the_chip(start_with):
    start_with("310P", INF_NAN_MODE_ENABLE="0")
    start_with(INF_NAN_MODE_FORCE_DISABLE="1", TASK_QUEUE_ENABLE="3", ASCEND_LAUNCH_BLOCKING="1")
    with pytest.raises(nt.DeviceError, match="only one of them"):
        start_with(PYTORCH_ALLOC_CONF="", PYTORCH_NPU_ALLOC_CONF="")


def test_the_simulator_does_not_start_with_a_refused_value():
    done = run_python("-c", "import npu_testkit; npu_testkit.device()", TASK_QUEUE_ENABLE=3)
    assert "refuses TASK_QUEUE_ENABLE='3': give a whole number from 0 to 2" in done.stderr


def test_settings_that_forbid_a_capture(start_with):
    start_with(TASK_QUEUE_ENABLE="2")
    with pytest.raises(RuntimeError, match="TASK_QUEUE_ENABLE=2"):
        capture()
    start_with(ASCEND_LAUNCH_BLOCKING="1")
    capture()
    start_with(PYTORCH_NPU_ALLOC_CONF="pin_memory_expandable_segments:True")
    with pytest.raises(RuntimeError, match="pin_memory_expandable_segments"):
        capture()


def test_jit_compile_needs_the_compiler(start_with, use_chip):
    use_chip("910B")
    start_with(ACL_OP_INIT_MODE="2")
    with pytest.raises(RuntimeError, match="ACL_OP_INIT_MODE"):
        torch.npu.set_compile_mode(jit_compile=True)


def test_the_allocator_s_settings(start_with):
    start_with(PYTORCH_NPU_ALLOC_CONF="expandable_segments:True")
    before = torch.npu.memory_stats()["allocated_bytes.all.allocated"]
    torch.empty(11 * 2**20 - 32, dtype=torch.uint8, device="npu")
    assert torch.npu.memory_stats()["allocated_bytes.all.allocated"] - before == 11 * 2**20


@pytest.mark.parametrize(
    ("variable", "value"), [("HCCL_BUFFSIZE", "0"), ("MULTI_STREAM_MEMORY_REUSE", "4"), ("HCCL_DESYNC_DEBUG", "2")]
)
def test_hccl_reads_its_variables_on_first_use(start_with, variable, value):
    start_with(**{variable: value})
    dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with pytest.raises(RuntimeError, match=variable):
            dist.all_reduce(torch.ones(1).npu())
    finally:
        dist.destroy_process_group()
