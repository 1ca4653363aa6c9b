"""Standards for each output, for integers and for a whole project, and the published rules that a failure names."""

import pickle

import pytest
import torch

import npu_testkit as nt
from npu_testkit import standards
from npu_testkit._base.settings import STANDARD_VARIABLE
from npu_testkit._compare import api
from npu_testkit._compare.standards.parsing import parse_standard

RIGHT = torch.linspace(1, 2, 100)
NEAR = RIGHT * 1.01
LOOSE = standards.allclose(0.02, 0)


def failing(actual, expected, standard):
    return [leaf.path for leaf in nt.compare(actual, expected, standard=standard).failures]


@pytest.mark.parametrize(
    ("standard", "wanted"),
    [
        ((LOOSE, None), ["[1]['a']", "[1]['ab'][0]"]),
        ([LOOSE], ["[1]['a']", "[1]['ab'][0]"]),
        ({1: LOOSE}, ["[0]"]),
        ((None, {"a": LOOSE}), ["[0]", "[1]['ab'][0]"]),
        ((standards.exact, {"ab": [LOOSE]}), ["[0]", "[1]['a']"]),
        (standards.per_output({1: {"a": standards.exact()}}, others=LOOSE), ["[1]['a']"]),
        ((None, standards.per_output({"a": standards.exact()}, others=LOOSE)), ["[0]", "[1]['a']"]),
    ],
)
def test_each_output_gets_its_own(standard, wanted):
    assert failing((NEAR, {"a": NEAR, "ab": [NEAR]}), (RIGHT, {"a": RIGHT, "ab": [RIGHT]}), standard) == wanted


@pytest.mark.parametrize(
    ("key", "path", "other"),
    [
        (1, "output[1]", "output[10]"),
        (0, "output[0][3]", "gradient of argument 0[0]"),
        ("logits", "output['logits']", "output['x']['logits']"),
        ("loss", "output.loss", "output.loss_scale"),
        ("output", "output", "gradient of output"),
        ("gradient of argument 1", "gradient of argument 1", "gradient of argument 10"),
        ("argument 1 after the call", "argument 1 after the call", "argument 1"),
    ],
)
def test_the_paths_of_a_parity_check(key, path, other):
    standard = api.choose_standard({key: LOOSE})
    assert api.evaluate(NEAR, RIGHT, standard=standard, path=path)
    assert not api.evaluate(NEAR, RIGHT, standard=standard, path=other)
    standard._check_paths([other, path])
    with pytest.raises(ValueError, match="matches no output"):
        standard._check_paths([other])


def test_same_dtype_marks_only_its_own_outputs_and_keeps_their_rule():
    standard = api.choose_standard([standards.same_dtype(LOOSE), standards.same_dtype([None, LOOSE]), LOOSE])
    paths = "output[0]", "output[1][0]", "output[1][1]", "output[2]", "output[3]"
    assert [standard._at(path)._same_dtype for path in paths] == [True, True, True, False, False]
    assert failing([NEAR, [NEAR, NEAR], NEAR], [RIGHT, [RIGHT, RIGHT], RIGHT], standard) == ["[1][0]"]
    assert failing(NEAR, RIGHT, standards.same_dtype) == [""]


def test_an_entry_without_an_output_is_an_error():
    with pytest.raises(ValueError, match=r"standard\['logit'\] matches no output.*\['logits'\]"):
        nt.assert_close({"logits": NEAR}, {"logits": RIGHT}, standard={"logit": LOOSE})
    with pytest.raises(ValueError, match="one value"):
        nt.assert_close(RIGHT.clone(), RIGHT, standard=[LOOSE])
    with pytest.raises(nt.MismatchError, match="lengths differ"):
        nt.assert_close([NEAR], [RIGHT, RIGHT], standard=[LOOSE, LOOSE])


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: nt.compare([1], [1], standard=(1e-3, 1e-3)), r"standard\[0\] must come from"),
        (lambda: standards.per_output(LOOSE), "tuple, list or dict"),
        (lambda: standards.per_output([], others=[LOOSE]), "one standard"),
        (lambda: standards.integers(0.5), "whole number"),
        (lambda: standards.integers(-1), "at least 0"),
        (lambda: standards.integers(1, 2), "2% is 0.02"),
    ],
)
def test_misuse(make, text):
    with pytest.raises((TypeError, ValueError), match=text):
        make()


@pytest.mark.parametrize(
    ("count", "by", "text"), [(0, 1, ""), (20, 1, ""), (20, -1, ""), (21, 1, "and 20 may be"), (1, 2, "1 of 1000")]
)
@pytest.mark.parametrize("dtype", [torch.int8, torch.int64])
def test_integers(count, by, text, dtype):
    expected = (torch.arange(1000) % 100).to(dtype)
    actual = expected.clone()
    actual[:count] += by
    comparison = nt.compare(actual, expected, standard=standards.integers())
    assert comparison.passed == (not text)
    assert text in str(comparison)


def test_integers_spare_no_float_bool_or_wrap():
    rule = standards.integers(share=1)
    actual = torch.tensor([5, 7]), NEAR, torch.tensor([True]), torch.tensor([127], dtype=torch.int8)
    expected = torch.tensor([6, 8]), RIGHT, torch.tensor([False]), torch.tensor([-128], dtype=torch.int8)
    assert failing(actual, expected, rule) == ["[1]", "[2]", "[3]"]
    (weakness,) = nt.compare(torch.tensor([1, 0]), torch.tensor([1, 0]), standard=rule).weaknesses
    assert weakness.kind == "zeros_would_pass"


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("", standards.default()),
        (" Default ", standards.default()),
        ("allclose(rtol=1e-3, atol=1e-3)", standards.allclose(1e-3, 1e-3)),
        ('"ALLCLOSE (\n  RTOL=1E-3,\n  atol=2**-4,\n)"', standards.allclose(1e-3, 0.0625)),
        ("nt.standards.ulp(2, outliers=.01)", standards.ulp(2, outliers=0.01)),
        ("mixed-tolerance", standards.mixed_tolerance()),
        ("standards.mixed_tolerance(2, hf32=true)", standards.mixed_tolerance(2, hf32=True)),
        ("mere_mare(hf32='False')", standards.mere_mare()),
        ("three_way(L1)", standards.three_way("L1")),
        ("same_dtype(ulp(2))", standards.same_dtype(standards.ulp(2))),
        ("integers(off_by=2)", standards.integers(2)),
    ],
)
def test_text_that_spells_a_standard(text, wanted):
    assert parse_standard(text, "npu_standard") == wanted == pickle.loads(pickle.dumps(wanted))


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("alclose(1, 1)", "did you mean allclose"),
        ("1e-3", "valid values are default, allclose"),
        ("rtol=1e-3", "write one function"),
        ("allclose(rtol=1e-3", "write one function"),
        ("allclose(1e-3 1e-3)", "write one function"),
        ("exact()()", "write one function"),
        ("allclose(rtol=1e-3)", "without atol"),
        ("allclose(rtol=1, rtol=2, atol=1)", "twice"),
        ("allclose(tol=1)", "allclose takes rtol, atol"),
        ("allclose(-1, 0)", "at least 0"),
        ("relative_rms", "missing a required argument"),
        ("mere_mare(hf32=no)", "True or False"),
        ("ulp(len('ab'))", "not a number"),
        ("ulp(9**9**9)", "range"),
        ("per_output([])", "no standard for a project"),
    ],
)
def test_text_that_does_not(text, said):
    with pytest.raises(ValueError, match=f"^npu_standard is .*{said}"):
        parse_standard(text, "npu_standard")


def test_a_projects_default(monkeypatch):
    monkeypatch.setenv(STANDARD_VARIABLE, "allclose(0.02, 0)")
    nt.assert_close(NEAR, RIGHT)
    nt.assert_close((NEAR, 5), (RIGHT, 6), standard=standards.integers(share=1))
    assert failing((NEAR, NEAR), (RIGHT, RIGHT), [standards.default()]) == ["[0]"]
    assert not nt.compare(NEAR, RIGHT, rtol=0, atol=0)
    assert not api.evaluate(NEAR, RIGHT)
    monkeypatch.setenv(STANDARD_VARIABLE, "exact")
    with pytest.raises(nt.MismatchError, match=f"values must be equal.*\n(.*\n)*.*{STANDARD_VARIABLE}"):
        nt.assert_close(RIGHT.nextafter(NEAR), RIGHT)
    monkeypatch.setenv(STANDARD_VARIABLE, "nonsense")
    with pytest.raises(ValueError, match=STANDARD_VARIABLE):
        nt.assert_close(RIGHT.clone(), RIGHT)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_a_failure_names_the_published_rules_that_it_would_meet(dtype):
    generator, lines = torch.Generator().manual_seed(0), set()
    for size, error, count in [(s, e, c) for s in (1e-3, 30) for e in (4e-4, 9e-4, 0.05, 1) for c in (1, 2000)]:
        expected = torch.randn(2000, generator=generator, dtype=torch.float64) * size
        actual = torch.cat([expected[:count] * (1 + error), expected[count:]]).to(dtype)
        for leaf in nt.compare(actual, expected).failures:
            lines.add(line := leaf.notes[-1])
            for text in ("mixed_tolerance()", "mixed_tolerance(2)", "mere_mare()", "dual_thousandth()"):
                assert (text in line) == nt.compare(actual, expected, standard=parse_standard(text, "")).passed
    assert len(lines) > 1
    assert "of Ascend's published rules, it would meet none" in lines


def test_only_a_reported_failure_of_the_default_names_them():
    actual = RIGHT * (1 + 4e-4)
    (quiet,) = api.evaluate(actual, RIGHT).leaves
    (told,) = nt.compare(actual, RIGHT).leaves
    assert not quiet.notes
    assert api.with_published_rules(quiet, actual, RIGHT) == told
    assert "standards.mixed_tolerance(hf32=True), standards.mixed_tolerance(2), " in told.notes[0]
    (exact,) = nt.compare(actual, RIGHT, standard=standards.exact()).leaves
    assert not api.with_published_rules(exact, actual, RIGHT).notes
    assert "mixed_tolerance() (as zeros would)" in str(nt.compare(RIGHT * 2e-6, RIGHT * 1e-6))


def test_a_custom_standard_returns_a_bool_or_asserts():
    def same_ranking(actual, expected):
        return actual.argsort().equal(expected.argsort())

    def close(actual, expected):
        assert (actual.zero_() - expected).abs().max() < 0.5, "too far"

    x = torch.tensor([3.0, 1, 2])
    nt.assert_close(x * 100, x, standard=nt.standards.custom(same_ranking))
    nt.assert_parity(lambda x: x * 100, (x,), reference=torch.clone, standard=nt.standards.custom(same_ranking))
    with pytest.raises(nt.MismatchError, match="misses the standard same_ranking"):
        nt.assert_parity(torch.neg, (x,), reference=torch.clone, standard=nt.standards.custom(same_ranking))
    with pytest.raises(nt.MismatchError, match="misses my rule: too far"):
        nt.assert_close(x, x.clone(), standard=nt.standards.custom(close, "my rule"))
    assert x.tolist() == [3, 1, 2]


def test_a_custom_standard_that_says_nothing():
    x = torch.arange(1.0, 4)
    with pytest.warns(nt.WeakCheckWarning, match="zeros"):
        nt.assert_close(x, 2 * x, standard=nt.standards.custom(lambda actual, expected: True))
    with pytest.raises(TypeError, match="must return one bool"):
        nt.assert_close(x, x.clone(), standard=nt.standards.custom(torch.eq))
    with pytest.raises(TypeError, match="takes a function"):
        nt.standards.custom(1e-3)
