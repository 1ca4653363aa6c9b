import copy
import dataclasses
import inspect
import re
from pathlib import Path

import pytest
import torch

import npu_testkit as nt
from npu_testkit._sim import stand_ins
from npu_testkit._sim.operators import catalogue, schemas
from tests.operators.harness import close, on_device, ops, same
from tests.processes import run_code

pytestmark = pytest.mark.simulator


@pytest.fixture(autouse=True)
def _forget_stand_ins():
    before = dict(stand_ins._users)
    yield
    for name in stand_ins._users.keys() - before.keys():
        del stand_ins._users[name]
        vars(torch.ops.npu).pop(name, None)


@pytest.fixture
def torch_npu():
    from npu_testkit._sim import startup

    return startup.start()["torch_npu"]


def test_a_bare_stand_in_runs_on_the_cpu_and_has_a_gradient(torch_npu):
    def npu_triple(x, *, parts):
        assert x.is_cpu and parts[0].is_cpu
        return {"sum": 3 * x + parts[0], "count": 1}

    assert nt.sim.stand_in(npu_triple) is npu_triple
    x = torch.ones(2, device="npu", requires_grad=True)
    for operator in (torch_npu.npu_triple, torch.ops.npu.npu_triple, torch.ops.npu.npu_triple.default):
        result = operator(x, parts=[x.detach()])
        assert result["count"] == 1 and result["sum"].is_npu
        assert result["sum"].tolist() == [4, 4]
        assert torch.autograd.grad(result["sum"].sum(), x)[0].tolist() == [3, 3]


@pytest.mark.parametrize("name", ["npu_named", "npu::npu_named", "torch_npu.npu_named"])
def test_a_name_may_be_given_either_way(torch_npu, name):
    nt.sim.stand_in(name)(lambda: torch.zeros(1))
    assert torch_npu.npu_named().is_npu
    nt.sim.stand_in(torch.ones, name=name)
    assert torch_npu.npu_named(1).item() == 1


@pytest.mark.parametrize("prefix", ["", "npu_shift", "npu::npu_shift"])
def test_a_schema_checks_arguments_and_fills_in_defaults(prefix):
    @nt.sim.stand_in(schema=f"{prefix}(Tensor x, int by=2, *, float scale=3.0) -> Tensor")
    def npu_shift(x, by, scale=100):
        return (x + by) * scale

    assert ops.npu_shift(torch.zeros(1)).item() == 6
    assert ops.npu_shift(torch.zeros(1), by=1, scale=2).item() == 2
    with pytest.raises(RuntimeError, match="'by'"):
        ops.npu_shift(torch.zeros(1), "two")


@pytest.mark.parametrize("schema", [None, "(Tensor x) -> Tensor"])
def test_a_built_in_can_be_replaced_after_it_was_imported_and_used(torch_npu, schema):
    imported, x = torch_npu.npu_silu, torch.ones(1, device="npu")
    assert imported(x).item() == pytest.approx(0.7311, abs=1e-4)
    nt.sim.stand_in(name="npu_silu", schema=schema)(lambda x: -x)
    assert imported(x).item() == torch.ops.npu.npu_silu(x).item() == -1


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("write", [lambda t: t.fill_(7), lambda t: t.numpy().fill(7), lambda t: t.data.fill_(7)])
def test_writes_reach_the_device_through_a_view(mode, write):
    @nt.sim.stand_in
    def npu_write(target, untouched):
        write(target)
        return target, untouched

    with mode():
        base, other = torch.zeros(2, 2, device="npu"), torch.full((1,), torch.nan, device="npu").expand(3)
        view = base[:, 1]
        written, copied = torch.ops.npu.npu_write(view, other)
        assert written is view and copied is not other
        assert base.tolist() == [[0, 7], [0, 7]]


@pytest.mark.parametrize("view", [lambda t: t[::3], lambda t: t[:0], lambda t: t[0], lambda t: (t * 1j).conj()])
def test_odd_views_pass_through_untouched(view):
    nt.sim.stand_in(lambda x: x * 2, name="npu_twice")
    x = view(torch.ones(3, device="npu"))
    same(torch.ops.npu.npu_twice(x).cpu(), 2 * x.cpu())
    assert x._version == 0


def test_a_body_sees_neither_autocast_nor_a_default_device():
    nt.sim.stand_in(lambda x: x @ torch.eye(2), name="npu_plain")
    x = torch.ones(2, 2, device="npu")
    with torch.autocast("cpu"), torch.autocast("npu"), torch.device("npu"):
        assert torch.ops.npu.npu_plain(x).dtype == torch.ops.npu.npu_linear(x, x).dtype == torch.float32


def test_an_operator_without_a_derivative_runs_but_refuses_backward():
    nt.sim.stand_in(lambda x: x + 1, name="npu_forward_only", differentiable=False)
    x = torch.ones(2, 2, device="npu", requires_grad=True)
    npu = torch.ops.npu
    for result in (npu.npu_forward_only(x), npu.npu_transpose(x, [1, 0]), npu.npu_moe_gating_top_k_softmax(x)[0]):
        with pytest.raises(RuntimeError, match=r"derivative for npu::npu_\w+ is not implemented"):
            result.sum().backward()


def test_overwriting_an_input_without_a_derivative_blocks_its_gradient():
    leaf, table = torch.ones(2, 2, device="npu", requires_grad=True), torch.ones(2, device="npu")
    query = leaf * 2
    returned = torch.ops.npu.npu_apply_rotary_pos_emb(query, leaf.detach().requires_grad_(), table, table)
    assert returned[0] is query
    for result in returned:
        with pytest.raises(RuntimeError, match="derivative for npu::npu_apply_rotary_pos_emb"):
            result.sum().backward()


def test_overloads_are_reached_through_torch_npu(torch_npu):
    operator = torch_npu.npu_transpose
    assert operator.out is torch.ops.npu.npu_transpose.out and not hasattr(operator, "_private")
    assert repr(copy.deepcopy(operator)) == "<simulated torch_npu.npu_transpose>"


def test_a_kernel_for_a_library_operator(new_library):
    library = new_library("stand_in_test")
    library.define("negate(Tensor x) -> Tensor")
    nt.sim.stand_in("stand_in_test::negate.default")(lambda x: torch.from_numpy(-x.numpy()))
    result = torch.ops.stand_in_test.negate(torch.ones(1, device="npu"))
    assert result.is_npu and result.item() == -1


def test_operators_that_others_define_are_still_found(new_library):
    library = new_library("npu")
    library.define("someone_elses(Tensor x) -> Tensor")
    library.impl("someone_elses", torch.neg, "CompositeImplicitAutograd")
    assert ops.someone_elses(torch.ones(1)).item() == -1


def test_registering_early_starts_nothing_and_takes_effect_later():
    run_code("""
        import sys
        import npu_testkit as nt
        import torch

        nt.sim.stand_in(lambda x: x + 1, name="npu_early")
        nt.sim.stand_in(lambda x, mask, scale: x - 1, name="aten::_masked_scale")
        assert not hasattr(torch.ops.npu, "npu_early") and not hasattr(torch, "npu")
        assert "npu_testkit._sim.state" not in sys.modules
        x = torch.ones(1, device=nt.device())
        assert "npu_testkit._sim.operators.norms" not in sys.modules
        assert torch.ops.npu.npu_early(x).item() == 2
        assert torch._masked_scale(x, x, 1.0).item() == 0
    """)


@pytest.mark.parametrize(
    ("error", "text", "args", "options"),
    [
        (TypeError, "takes a function", [3], {}),
        (TypeError, "two names", ["a"], {"name": "b"}),
        (TypeError, "name must be a string", [abs], {"name": 3}),
        (ValueError, "no operator's name", [lambda: None], {}),
        (ValueError, "own storage", [abs], {"name": "npu_format_cast"}),
        (ValueError, "define it first", [abs], {"name": "nowhere::op"}),
        (ValueError, "its overloads are .*Tensor", [abs], {"name": "aten::add.Tnesor"}),
        (ValueError, "from torch", [abs], {"name": "aten::abs", "differentiable": False}),
        (ValueError, "must begin with", [abs], {"schema": "other(Tensor x) -> Tensor"}),
        (ValueError, "malformed", [abs], {"schema": "(Tensor x"}),
    ],
)
def test_misuse(error, text, args, options):
    with pytest.raises(error, match=text):
        nt.sim.stand_in(*args, **options)


def test_a_missing_operator_says_how_to_add_it(torch_npu):
    for owner in (torch_npu, torch.ops.npu):
        assert not hasattr(owner, "npu_rms_nrom") and not hasattr(owner, "__wrapped__")
        with pytest.raises(AttributeError, match=r"(?s)it has 'npu_rms_norm'.*@nt.sim.stand_in\s+def npu_rms_nrom\("):
            owner.npu_rms_nrom  # noqa: B018


def test_meta_tensors_give_shapes_and_dtypes(torch_npu):
    x = torch.empty(4, 8, dtype=torch.float16, device="meta")
    y, rstd = torch_npu.npu_rms_norm(x, x[0])
    assert (y.shape, y.dtype, rstd.shape, rstd.dtype) == (x.shape, x.dtype, (4, 1), torch.float32) and y.is_meta
    nt.sim.stand_in(lambda x: x + torch.ones(8), name="npu_increment")
    assert torch_npu.npu_increment(x).is_meta


def test_cpu_tensors_are_refused(torch_npu):
    x = torch.ones(2, 2)
    with pytest.raises(RuntimeError, match="Expected NPU tensor"):
        torch_npu.npu_swiglu(x)
    with pytest.raises(RuntimeError, match=r"Expected all tensors to be on the same device.*npu:0 and cpu"):
        torch_npu.npu_rms_norm(x.npu(), x)


def test_an_unmodelled_option_raises_unless_it_has_its_default():
    x = torch.ones(2, 2)
    assert ops.npu_dynamic_quant(x, quant_mode="pertoken")[0].tolist() == [[127, 127]] * 2
    with pytest.raises(NotImplementedError, match="quant_mode"):
        ops.npu_dynamic_quant(x, quant_mode="pertensor")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_halves_are_rounded_once(dtype):
    x = torch.randn(64, 64).to(dtype)
    same(ops.npu_swiglu(x), ops.npu_swiglu(x.float()).to(dtype))


def test_inputs_in_an_internal_format():
    x = torch.randn(5, 18)
    close(torch.ops.npu.npu_swiglu(nt.formats.cast(on_device(x), nt.Format.FRACTAL_NZ)).cpu(), ops.npu_swiglu(x))


def test_the_limits_of_the_chip_apply(monkeypatch):
    from npu_testkit._sim import state

    monkeypatch.delenv("NPU_TESTKIT_ALLOW")
    x = torch.full((1, 2), 1000.0)
    assert ops.npu_swiglu(x.half()).item() == torch.inf
    with pytest.raises(RuntimeError, match="float8_e5m2"):
        ops.npu_dynamic_quant(x.half(), dst_type=torch.float8_e5m2)
    family = dataclasses.replace(state.chip.family, bf16=False, fp8=True)
    monkeypatch.setattr(state, "chip", dataclasses.replace(state.chip, family=family))
    monkeypatch.setattr(state, "switches", dataclasses.replace(state.switches, saturate=True))
    assert ops.npu_swiglu(x.half()).item() == 65504
    assert ops.npu_dynamic_quant(x.half(), dst_type=torch.float8_e4m3fn)[0].float().tolist() == [[448, 448]]
    with pytest.raises(RuntimeError, match="bfloat16"):
        ops.npu_swiglu(x.bfloat16())


def test_dtype_constants(torch_npu):
    assert (torch_npu.int4, torch_npu.hifloat8, torch_npu.float8_e4m3fn) == (285, 290, 292)
    assert ops.npu_dtype_cast(torch.ones(1), torch_npu.bfloat16).dtype == torch.bfloat16
    with pytest.raises(NotImplementedError, match="hifloat8"):
        ops.npu_dtype_cast(torch.ones(1), torch_npu.hifloat8)


def test_every_built_in_can_be_defined_and_keeps_its_defaults():
    for name, operator in catalogue.built_in().items():
        for overload in list(operator.signatures())[:1]:
            arguments = getattr(
                getattr(getattr(torch.ops, schemas.namespace_of(name)), name), overload or "default"
            )._schema.arguments
            defaults = {argument.name: argument.default_value for argument in arguments}
            for parameter in inspect.signature(operator.body).parameters.values():
                default = list(parameter.default) if isinstance(parameter.default, tuple) else parameter.default
                assert default in (parameter.empty, defaults.get(parameter.name), []), (name, parameter)


def test_the_manual_lists_every_built_in():
    page = (Path(__file__).parents[2] / "docs/operators.md").read_text(encoding="utf-8")
    assert catalogue.built_in().keys() <= set(re.findall(r"`(\w+)`", page))


def test_none_for_a_tensor_is_named(torch_npu):
    with pytest.raises(RuntimeError, match="npu_rms_norm needs a tensor for 'gamma'"):
        torch_npu.npu_rms_norm(torch.ones(2, 2).npu(), None)


def test_a_replaced_stand_in_keeps_the_limits_of_the_operator(torch_npu):
    nt.sim.stand_in(lambda x: x, name="npu_swiglu")
    with pytest.warns(nt.PortabilityWarning, match="float64"):
        torch_npu.npu_swiglu(torch.ones(2).double().npu())


def compiled_with_its_graphs(function):
    from torch._dynamo.backends.common import aot_autograd

    graphs = []

    def keep(traced, inputs):
        graphs.append([str(node.target) for node in traced.graph.nodes if node.op == "call_function"])
        return torch._functorch.aot_autograd.make_boxed_func(traced)

    return torch.compile(function, backend=aot_autograd(fw_compiler=keep), fullgraph=True, dynamic=True), graphs


def test_a_compiled_stand_in_is_one_node_and_keeps_its_gradient(torch_npu):
    def norm(x, weight):
        return torch_npu.npu_rms_norm(x, weight)[0]

    (compiled, graphs), weight = compiled_with_its_graphs(norm), torch.randn(8).npu().requires_grad_()
    for rows in (2, 3):
        x = torch.randn(rows, 8).npu().requires_grad_()
        actual, expected = (torch.autograd.grad(f(x, weight).square().sum(), (x, weight)) for f in (compiled, norm))
        nt.assert_close(actual, expected, rtol=0, atol=0)
    assert len(graphs) == 2 and graphs[0][0] == "npu.npu_rms_norm.default"
    assert not any("_to_copy" in target for graph in graphs for target in graph)


def test_compiled_stand_ins_that_read_values_or_work_in_place(torch_npu):
    mask = torch.ones(2048, 2048, dtype=torch.bool).triu(1).npu()

    def step(q, cache, rows):
        options = {"num_heads": 2, "input_layout": "BNSD", "atten_mask": mask, "sparse_mode": 3}
        attended = torch_npu.npu_fused_infer_attention_score(q, q, q, **options)[0]
        return torch_npu.npu_scatter_nd_update_(cache, rows, attended[0, 0, :2]) + 1

    compiled, graphs = compiled_with_its_graphs(step)
    q, rows = torch.randn(1, 2, 4, 16).half().npu(), torch.tensor([[2], [0]]).npu()
    caches = torch.zeros(2, 3, 16).half().npu().unbind()
    nt.assert_close(compiled(q, caches[0].clone(), rows), step(q, caches[1], rows), rtol=0, atol=0)
    assert {"npu.npu_fused_infer_attention_score.default", "npu.npu_scatter_nd_update.default"} <= set(graphs[0])
