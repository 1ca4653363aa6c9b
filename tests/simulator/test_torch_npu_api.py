import gc
import pickle

import pytest
import torch

from npu_testkit._base import chips
from npu_testkit._sim import state
from tests.processes import run_code

pytestmark = pytest.mark.simulator


def test_the_card_describes_itself(torch_npu, use_chip, monkeypatch):
    use_chip("A2")
    npu = torch_npu.npu
    assert npu is torch.npu
    assert torch_npu.__version__.endswith("+simulated")
    assert "npu_rms_norm" in dir(torch_npu)
    assert (npu.is_available(), npu.device_count(), npu.current_device()) == (True, 1, 0)
    assert (npu.get_device_name("npu:0"), npu.get_soc_version()) == ("Ascend910B1", 220)
    assert not npu.can_device_access_peer(0, 0)
    with pytest.raises(AssertionError, match="Invalid device id"):
        npu.get_device_name(1)
    with pytest.raises(ValueError, match="Expected a npu device"):
        npu.set_device("cpu")
    with npu.device(-1), npu.device_of(torch.ones(1)), pytest.warns(UserWarning, match="no capability"):
        assert npu.get_device_capability() is None
    monkeypatch.setenv("TORCH_NPU_DEVICE_CAPABILITY", "8.0")
    assert npu.get_device_capability() == (8, 0)


@pytest.mark.parametrize(
    ("text", "name"), [(" a2", "Ascend910B1"), ("Ascend910b3", "Ascend910B3"), ("A3", "Ascend910_9391")]
)
def test_chip_spellings(monkeypatch, text, name):
    monkeypatch.setenv("NPU_TESTKIT_CHIP", text)
    assert chips.simulated_chip().name == name


def test_options(torch_npu):
    options = {"ACL_OP_DEBUG_LEVEL": 2, "ALLOW_CONV_HF32": "disable"}
    torch.npu.set_option(options)
    assert (options["ACL_OP_DEBUG_LEVEL"], torch.npu.conv.allow_hf32) == ("2", False)
    read = torch_npu._C._npu_getOption
    assert [read(name) for name in (*options, "UNSET")] == [b"2", b"disable", None]
    with pytest.raises(TypeError, match="must be a dict"):
        torch.npu.set_option([])
    with pytest.raises(ValueError, match="high_performance, high_precision"):
        torch.npu.set_option({"ACL_OP_SELECT_IMPL_MODE": "fast"})
    torch.npu.use_compatible_impl(True)
    assert torch.npu.are_compatible_impl_enabled()


def test_versions_and_overflow():
    utils = torch.npu.utils
    assert [utils._is_gte_cann_version(v) for v in ("8.3.RC1", utils.get_cann_version(), "10.0.0")] == [
        True,
        True,
        False,
    ]
    with pytest.raises(RuntimeError, match="compares only versions"):
        utils._is_gte_cann_version("8.0.0")
    assert [utils.npu_check_overflow(torch.tensor([v]).npu()) for v in (1.0, float("inf"))] == [False, True]
    with pytest.raises(RuntimeError, match="INF_NAN"):
        utils.get_npu_overflow_flag()
    with pytest.warns(UserWarning, match="INF_NAN"):
        utils.clear_npu_overflow_flag()


def test_streams_nest():
    default, first, second = torch.npu.default_stream(), torch.npu.Stream(), torch.npu.Stream(priority=1)
    with torch.npu.stream(first):
        with second, torch.npu.stream(None):
            second.wait_stream(first)
            torch.ones(1).npu().record_stream(second)
            assert torch.accelerator.current_stream() == second != first
        assert torch.npu.current_stream().npu_stream == first.npu_stream
    first.synchronize()
    torch.accelerator.synchronize()
    assert (torch.npu.current_stream(), first.query(), torch.npu.is_current_stream_capturing()) == (
        default,
        True,
        False,
    )


def test_events():
    start, end = torch.npu.Event(enable_timing=True), torch.npu.Event(enable_timing=True)
    start.record()
    with pytest.raises(RuntimeError, match="must be recorded"):
        start.elapsed_time(end)
    torch.npu.current_stream().record_event(end).synchronize()
    assert start.elapsed_time(end) == -end.elapsed_time(start) >= 0
    assert end.query()
    with pytest.raises(RuntimeError, match="enable_timing"):
        start.elapsed_time(torch.npu.Event())


def test_memory_counters_count(npu):
    gc.collect()
    torch.npu.empty_cache()
    torch.npu.reset_peak_memory_stats()
    torch.npu.reset_accumulated_memory_stats()
    before = torch.npu.memory_allocated()
    tensor = torch.empty(1000, device=npu)
    view = tensor[1:]
    del tensor
    assert torch.npu.memory_allocated() == torch.accelerator.memory_allocated() == before + 4096
    del view
    assert torch.npu.memory_allocated() == before
    assert torch.npu.max_memory_allocated() == torch.npu.memory_reserved() == before + 4096
    stats = torch.npu.memory_stats()
    assert (stats["allocation.all.allocated"], stats["allocated_bytes.all.freed"]) == (1, 4096)
    torch.npu.empty_cache()
    free, total = torch.npu.mem_get_info()
    assert (total - free, torch.npu.max_memory_reserved()) == (before, before + 4096)
    assert "Simulated" in torch.npu.memory_summary()


def test_legacy_tensor_types(npu):
    tensor = torch.npu.FloatTensor([1, 2])
    assert (tensor.device, tensor.type(), tensor.tolist()) == (npu, "torch.npu.FloatTensor", [1, 2])
    assert isinstance(tensor.type(torch.npu.IntTensor), torch.npu.IntTensor)
    assert not isinstance(tensor.cpu(), torch.npu.FloatTensor)


def test_core_counts_follow_the_chip(use_chip):
    use_chip("910B3")
    assert torch.npu.get_device_limit(0) == {"cube_core_num": 20, "vector_core_num": 40}
    assert torch.npu.get_device_properties().multi_processor_count == 40


def test_the_allocator_s_own_calls(tmp_path):
    gc.collect()
    before = torch.npu.memory_allocated()
    address = torch.npu.caching_allocator_alloc(992, 0)
    torch.npu.memory._dump_snapshot(tmp_path / "snapshot")
    segments = pickle.loads((tmp_path / "snapshot").read_bytes())["segments"]
    assert {each["address"]: each["total_size"] for each in segments}[address] == 992
    assert torch.npu.memory_allocated() == before + 1024
    torch.npu.caching_allocator_delete(address)
    assert torch.npu.memory_allocated() == before
    with pytest.raises(RuntimeError, match="invalid device pointer"):
        torch.npu.caching_allocator_delete(address)
    with pytest.raises(ValueError, match="from 0 to 1"):
        torch.npu.set_per_process_memory_fraction(1.5)
    with pytest.raises(NotImplementedError, match=r"lib\.so, which needs a card"):
        torch.npu.memory.NPUPluggableAllocator("lib.so", "allocate", "free")


def test_a_resized_storage_is_counted_once(npu):
    gc.collect()
    before = torch.npu.memory_allocated()
    _held = torch.empty(128, device=npu).resize_(1000)
    assert torch.npu.memory_allocated() == before + 4096


def test_the_950_pads_no_block():
    code = """
        import torch, npu_testkit as nt
        held = torch.empty(512, dtype=torch.uint8, device=nt.device())
        assert (torch.npu.memory_allocated(), torch.npu.get_device_name()) == (512, "Ascend950DT")
        """
    run_code(code, NPU_TESTKIT_CHIP="950DT")


@pytest.mark.parametrize(("chip", "gib"), [("910B3", 64), ("910B4", 32), ("910B4-1", 64), ("950", 128), ("950DT", 96)])
def test_memory_follows_the_model(use_chip, chip, gib):
    use_chip(chip)
    assert state.chip.memory_gib == gib


def test_a_model_of_the_950_is_no_other():
    wanted = [chips.parse(text, "chip") for text in ("950", "950PR", "950DT")]
    assert [chips.matches("Ascend950PR_9599", each) for each in wanted] == [True, True, False]


@pytest.mark.parametrize(("chip", "claims"), [("910A", False), ("310P", False), ("310B", True), ("A3", True)])
def test_the_claim_of_bf16_follows_the_chip_s_number(use_chip, chip, claims):
    use_chip(chip)
    assert torch.npu.is_bf16_supported() == (torch.bfloat16 in torch.npu.get_amp_supported_dtype()) == claims


@pytest.mark.parametrize("name", ["OutOfMemoryError", "get_cann_version", "is_support_inf_nan", "npu_check_overflow"])
def test_names_that_the_real_torch_npu_lacks(name):
    with pytest.raises(AttributeError, match=r"no public name of the real torch_npu\.npu either"):
        getattr(torch.npu, name)


@pytest.mark.parametrize("draw", [torch.rand_like, torch.bernoulli, torch.nn.functional.dropout])
def test_the_seed_and_the_offset_decide_a_draw(draw):
    halves, generator = torch.full((64,), 0.5).npu(), torch.npu.default_generators[torch.npu.current_device()]
    torch.manual_seed(3)
    first, offset, second = draw(halves).tolist(), generator.get_offset(), draw(halves).tolist()
    assert first != second
    assert torch.equal(torch.get_rng_state(), torch.Generator().manual_seed(3).get_state())
    generator.manual_seed(3).set_offset(offset)
    assert draw(halves).tolist() == second
    torch.npu.set_rng_state(torch.tensor([3, 0]).view(torch.uint8))
    assert draw(halves).tolist() == first


def test_seeds_that_pack_a_rank_and_a_step_give_different_draws():
    seeds = [rank << 32 | step for rank in range(4) for step in range(4)]
    draws = {
        tuple(torch.rand(4, device="npu", generator=torch.Generator("npu").manual_seed(s)).tolist()) for s in seeds
    }
    assert len(draws) == len(seeds)


def test_a_random_operator_that_draws_nothing_leaves_the_offset():
    before = torch.npu.get_rng_state()
    torch.native_dropout(torch.ones(4).npu(), 0.5, False)
    assert torch.equal(torch.npu.get_rng_state(), before)
