"""`inputs=`, `roles=`, `may_refuse=` and undefined parts, and the failure that asks for them."""

import ast
import contextlib
import re

import pytest
import torch

import npu_testkit as nt
from tests.parity.kernels import read_as_contiguous, with_backward


def double(x):
    return x * 2


def failure(*args, **options):
    with pytest.raises(nt.MismatchError) as caught:
        nt.assert_parity(*args, **options)
    return str(caught.value)


def packed(sequences=2, length=6, width=8):
    if width % 2:
        raise ValueError("the width is even")
    return torch.randn(sequences * length, width), torch.arange(sequences + 1) * length


def segment_sums(x, ends):
    return torch.cat([x[:0], *(part.cumsum(0) for part in x.tensor_split(ends[1:-1].tolist()))])


def test_an_inputs_function_gives_every_size(capsys):
    seen = set()

    def kernel(x, ends):
        assert ends[-1] == len(x) and x.shape[1] and x.shape[1] % 2 == 0
        seen.add((len(ends) - 1, *x.shape))
        return segment_sums(x, ends)

    nt.assert_parity(kernel, inputs=packed, reference=segment_sums, probes="sizes")
    assert {(0, 0, 8), (17, 102, 8), (2, 34, 8), (2, 12, 192)} < seen
    assert "rules it out: inputs(width=1)" in capsys.readouterr().err


def test_a_failure_names_the_size_and_its_rerun_line_works():
    def kernel(x, ends):
        return segment_sums(x, ends) * bool((ends.diff() <= 16).all())

    text = failure(kernel, inputs=packed, reference=segment_sums, roles={"ends": "fixed"}, probes="sizes: unaligned")
    assert "fails only with inputs(length=17)" in text and "argument 0 (17, 2), argument 1 (2,)" in text
    names = {"assert_parity": nt.assert_parity, "inputs": packed, "segment_sums": segment_sums, "kernel": kernel}
    with pytest.raises(nt.MismatchError, match="length=17"):
        eval(re.search("rerun just this case: (.*)", text)[1], names)


def test_an_inputs_function_is_seeded_and_may_give_keywords():
    seen, state = [], torch.get_rng_state()
    for _ in range(2):
        nt.assert_parity(lambda x: seen.append(x[0].item()) or x, inputs=lambda n=3: {"x": torch.randn(n)})
    assert seen[0] == seen[-1] and torch.equal(state, torch.get_rng_state())


def test_the_decorators_take_a_contract():
    def first_block(x):
        return 2 * x * (torch.arange(len(x), device=x.device) < 16 if x.device.type != "cpu" else 1)

    options = {"inputs": lambda size=4: torch.randn(size), "probes": "sizes: unaligned"}

    class Layer:
        @nt.dual_execution(**options)
        def forward(self, x):
            return first_block(x)

    @nt.dual_test(**options)
    def body(device, fixture, x):
        assert x.device.type == device.type
        return first_block(x) * fixture

    for call in (lambda: Layer().forward(torch.randn(5)), lambda: body(fixture=3)):
        with pytest.raises(nt.MismatchError, match="size=17"):
            call()


def test_a_port_surrounds_the_device_s_runs_alone():
    factor = [2]

    @contextlib.contextmanager
    def port():
        factor[0] = 3
        yield
        factor[0] = 2

    assert "elements are off" in failure(lambda x: x * factor[0], (torch.randn(4),), port=port)
    tripled = nt.dual_execution(reference=lambda x: 3 * x, port=port)(lambda x: x * factor[0])
    assert tripled(torch.ones(1)).item() == 3


@pytest.mark.parametrize("key", ["out", 1, -1])
def test_an_output_argument_is_poisoned(key):
    args, reference = (torch.randn(4, 8), torch.zeros(4, 8)), lambda x, out: out.copy_(2 * x)
    nt.assert_parity(lambda x, out: out.add_(2 * x), args, reference=reference)
    assert "nan" in failure(lambda x, out: out.add_(2 * x), args, reference=reference, roles={key: "output"})


def test_an_output_argument_is_resized_with_the_rest_and_never_expanded():
    def kernel(x, *, out):
        assert x.shape == out.shape and 0 not in out.stride()
        return out.copy_(2 * x)

    call = kernel, (torch.randn(4, 8),), {"out": torch.zeros(4, 8)}
    options = {"reference": lambda x, out: torch.mul(x, 2, out=out), "probes": ["sizes", "layouts", "memory"]}
    nt.assert_parity(*call, roles={"out": "output"}, **options)


def test_scratch_is_not_compared_and_grows_with_the_input():
    def kernel(x, space):
        space[: x.numel()] = x.flatten()
        return 2 * x

    args, options = (torch.randn(4, 8), torch.zeros(40)), {"reference": lambda x, space: 2 * x, "probes": "sizes"}
    assert "mutated" in failure(kernel, args, **options)
    nt.assert_parity(kernel, args, roles={"space": "scratch"}, **options)


def test_fixed_values_are_never_varied():
    def kernel(x, scale):
        assert ((scale == 2) | (scale == 4)).all()
        return x * scale

    args, options = (torch.randn(3, 2), torch.tensor([2.0, 4.0])), {"reference": torch.mul}
    assert "refused" in failure(kernel, args, probes="values: tiny", **options)
    nt.assert_parity(
        kernel, args, roles={"scale": "fixed"}, probes=["values", "layouts", "sizes: unaligned"], **options
    )


def test_an_undefined_part_may_differ_even_between_runs():
    def reference(x, count):
        return nt.undefined(2 * x, torch.arange(len(x)) >= count)

    def kernel(x, count):
        return torch.cat([2 * x[:count], torch.rand(len(x) - count).to(x)])

    x = torch.randn(8, requires_grad=True)
    nt.assert_parity(kernel, (x, 5), reference=reference, probes="repeat")
    assert "1 of 8" in failure(lambda x, count: kernel(x, count - 1), (x, 5), reference=reference)


def picky(x):
    assert x.numel()
    if not x.is_contiguous():
        raise ValueError("contiguous only")
    return torch.cat([2 * x[:32], 0 * x[32:]])


def test_a_failure_has_a_line_for_each_probe_and_the_line_to_paste():
    args = (torch.randn(4, 8),)
    text = failure(picky, args, reference=double, probes="all")
    table = re.findall(r"^  (\w+) +(wrong|refused|passed|skipped) ", text, re.MULTILINE)
    assert table[:3] == [("sizes", "wrong"), ("layouts", "refused"), ("sizes", "refused")]
    assert {probe for probe, _ in table} == {"layouts", "formats", "sizes", "values", "memory", "repeat", "opcheck"}
    assert "elements are off" in text.splitlines()[0]
    assert text.count("ValueError at ") == 1
    assert f"test_contracts.py:{picky.__code__.co_firstlineno + 3}" in text
    pasted = ast.parse(f"f({re.search('if that is intended, add: (.*)', text)[1]})").body[0].value.keywords
    options = {keyword.arg: ast.literal_eval(keyword.value) for keyword in pasted}
    assert options["may_refuse"] == ["layouts", "sizes: empty"]
    nt.assert_parity(picky, args, reference=double, probes=["layouts", "sizes"], **options)


def test_may_refuse_never_accepts_a_wrong_result():
    def refusing_backward(gradient, x):
        assert x.is_contiguous()
        return gradient * 2

    options = {"reference": double, "probes": "layouts: transposed", "may_refuse": "all"}
    x = torch.randn(4, 8, requires_grad=True)
    nt.assert_parity(with_backward(double, refusing_backward), (x,), **options)
    careless = with_backward(lambda x: read_as_contiguous(x) * 2, refusing_backward)
    assert "layouts  wrong" in failure(careless, (x,), **options)


def test_a_project_sets_defaults(monkeypatch):
    monkeypatch.setenv("NPU_TESTKIT_PROBES", "sizes: empty, layouts")
    args = (torch.randn(4, 8),)
    assert "sizes    refused" in failure(picky, args, reference=double)
    nt.assert_parity(picky, args, reference=double, probes=())
    monkeypatch.setenv("NPU_TESTKIT_MAY_REFUSE", "sizes: empty")
    monkeypatch.setenv("NPU_TESTKIT_SKIP_PROBES", "layouts")
    monkeypatch.setenv("NPU_TESTKIT_ROLES", "out=output")
    nt.assert_parity(picky, args, reference=double)
    assert "layouts  refused" in failure(picky, args, reference=double, probes="layouts")
    assert "nan" in failure(lambda x, out: out.add_(x), (*args, 0 * args[0]), reference=lambda x, out: out.copy_(x))


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"may_refuse": ["size"]}, ValueError, "may_refuse names an unknown probe"),
        ({"may_refuse": ["sizes: emtpy"], "probes": "sizes"}, ValueError, "the classes of sizes are empty, one"),
        ({"skip_probes": ["layouts: argument 3 stepped"]}, ValueError, "skip_probes names the variant"),
        ({"roles": {"y": "output"}}, ValueError, "roles names 'y'.*parameters x"),
        ({"roles": {1: "fixed"}}, ValueError, "roles names 1"),
        ({"roles": {"x": "input"}}, ValueError, "valid roles are output, scratch, fixed"),
        ({"roles": ["x"]}, TypeError, "roles must be a dict"),
        ({"inputs": packed}, TypeError, "either args or inputs"),
        ({"inputs": lambda rows: (), "args": ()}, TypeError, "rows has none"),
        ({"inputs": lambda rows=1: None, "args": ()}, TypeError, "must return a tuple"),
        ({"inputs": (1, 2), "args": ()}, TypeError, "inputs must be a function"),
    ],
)
def test_a_mistake_in_the_contract_is_named(options, error, text):
    with pytest.raises(error, match=text):
        nt.assert_parity(double, **{"args": (torch.randn(4),), **options})


@pytest.mark.parametrize(("multiple", "kept", "found"), [(8, lambda n: n // 16 * 16, 24), (128, lambda n: 256, 384)])
def test_a_size_that_is_ruled_out_gives_way_to_an_odd_multiple(multiple, kept, found):
    def inputs(width=128):
        if width % multiple:
            raise ValueError("the width is aligned")
        return torch.randn(2, width)

    def kernel(x):
        return x[:, : kept(x.shape[1])].sum(-1)

    with pytest.raises(nt.MismatchError, match=rf"inputs\(width={found}\)"):
        nt.assert_parity(kernel, inputs=inputs, reference=lambda x: x.sum(-1), probes="sizes: unaligned")


def test_a_refusal_after_a_write_to_an_input_is_not_clean():
    def kernel(x):
        if not x.is_contiguous():
            x.zero_()
            raise ValueError("contiguous only")
        return 2 * x

    options = {"reference": lambda x: 2 * x, "probes": "layouts: transposed", "may_refuse": "layouts"}
    with pytest.raises(nt.MismatchError, match="no clean refusal"):
        nt.assert_parity(kernel, (torch.randn(4, 8),), **options)


def test_a_bool_output_whose_answer_is_the_poison_is_still_compared():
    def positive(x, out):
        out.copy_(x > 0)

    args, roles = (torch.ones(8), torch.zeros(8).bool()), {"out": "output"}
    nt.assert_parity(positive, args, roles=roles)
    with pytest.raises(nt.MismatchError):
        nt.assert_parity(lambda x, out: None, args, reference=positive, roles=roles)


def test_log_probabilities_are_not_made_tiny_but_the_other_arguments_are(capsys):
    def divergence(log_q, log_p, weight):
        return (log_p.exp() * (log_p - ((log_p.exp() + log_q.exp()) / 2).log())).sum(-1) * weight

    def flushing(log_q, log_p, weight):
        return divergence(log_q, log_p, weight * (weight.abs() > 1e-4))

    torch.manual_seed(0)
    args = *torch.randn(2, 6, 64).log_softmax(-1), torch.rand(6) + 1
    nt.assert_parity(lambda *given: divergence(*given), args, reference=divergence, probes="values: tiny")
    assert "log-probabilities are never all tiny" in capsys.readouterr().err
    assert "tiny values in argument 2" in failure(flushing, args, reference=divergence, probes="values: tiny")
