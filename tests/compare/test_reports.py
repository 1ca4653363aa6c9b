"""What a failure says, as text and as data."""

import pytest
import torch

import npu_testkit as nt
from npu_testkit._compare import api

EXPECTED = torch.randn(3, 5, 20, 37, generator=torch.Generator().manual_seed(0))
NOISE = torch.randn(3, 5, 20, 37, generator=torch.Generator().manual_seed(1))


def changed(index, value=None, source=EXPECTED):
    made = source.clone()
    made[index] = made[index] + NOISE[index] if value is None else value
    return made


ALL = slice(None)
FLAT_TAIL = torch.cat([EXPECTED.flatten()[:-12], torch.zeros(12)])
PATTERNS = {
    "last columns": (changed((..., slice(32, None))), EXPECTED, "tail_block", "indices 32 to 36 of dimension 3"),
    "last rows": (changed((..., slice(16, None), ALL), 0), EXPECTED, "tail_block", "dimension 2); actual is zero"),
    "last elements": (FLAT_TAIL.view(-1, 4), EXPECTED.view(-1, 4), "tail_block", "last partial block of 16"),
    "flat tail": (FLAT_TAIL.view(-1, 5), EXPECTED.view(-1, 5), "tail_block", "block of 16"),
    "a channel": (changed((ALL, 2)), EXPECTED, "one_slice", "only channel 2 (dimension 1)"),
    "a row": (changed((1, 1, 4))[1, 1], EXPECTED[1, 1], "one_slice", "only row 4 (dimension 0)"),
    "a column": (changed((..., 7)), EXPECTED, "one_slice", "only column 7 (dimension 3)"),
    "a sample": (changed(1), EXPECTED, "one_slice", "only sample 1 (dimension 0)"),
    "zeros": (EXPECTED * 0, EXPECTED, "zeros", "actual is all zeros"),
    "a reference of zeros": (EXPECTED, EXPECTED * 0, "zeros", "expected is all zeros"),
    "NaN": (changed((ALL, 1), torch.nan), EXPECTED, "nan", "2220 only in actual; only channel 1"),
    "infinity": (changed((0, 0, 0, 0), torch.inf), EXPECTED, "infinity", "actual has an infinity"),
    "saturated": ((EXPECTED * 5e4).clamp(-65504, 65504).half(), EXPECTED * 5e4, "saturated", "actual is saturated"),
    "saturated at inf": (torch.tensor([65504.0]).half(), torch.tensor([torch.inf]).half(), "saturated", "65504"),
    "a factor": (EXPECTED / 8, EXPECTED, "factor", "0.125 times expected"),
    "a sign": (-EXPECTED.half(), EXPECTED, "factor", "-1 times expected"),
    "a slight factor": ((EXPECTED.sign() * 1.025).bfloat16(), EXPECTED.sign(), "factor", "1.023 times"),
    "an offset": (EXPECTED + 0.5, EXPECTED, "offset", "plus 0.5"),
    "an integer offset": (torch.arange(1, 99), torch.arange(98), "offset", "plus 1"),
    "transposed": (EXPECTED[0, 0, :, :20].T, EXPECTED[0, 0, :, :20], "transposed", "dimensions 0 and 1"),
    "written transposed": (EXPECTED.mT.reshape(EXPECTED.shape), EXPECTED, "transposed", "dimensions 2 and 3"),
    "read transposed": (EXPECTED, EXPECTED.mT.reshape(EXPECTED.shape), "transposed", "dimensions 2 and 3"),
    "rounding noise": ((EXPECTED + NOISE * 2e-3).half(), EXPECTED, "noise", "plain rounding noise"),
    "a narrower type": (EXPECTED.half().float(), EXPECTED, "noise", "HF32"),
    "garbage": (NOISE, EXPECTED, None, ""),
    "one element": (changed((2, 4, 19, 3)), EXPECTED, None, ""),
    "bools": (NOISE > 0, EXPECTED > 0, None, ""),
}


@pytest.mark.parametrize("name", PATTERNS)
def test_patterns(name):
    actual, expected, pattern, text = PATTERNS[name]
    comparison = nt.compare(actual, expected)
    (leaf,) = comparison.failures
    assert leaf.pattern == pattern
    assert text in leaf.reading
    assert leaf.reading in str(comparison)


def test_the_facts_of_a_failure():
    expected = torch.tensor([[1.0, 2.0, 4.0], [8.0, 0.0, 100.0]])
    actual = torch.tensor([[1.5, 2.0, 4.0], [8.0, 0.0, 104.0]])
    with pytest.raises(nt.MismatchError) as raised:
        nt.assert_close({"y": actual}, {"y": expected}, rtol=0.01, atol=0.0, msg="CTX")
    assert str(raised.value).splitlines()[:2] == [
        "CTX: assert_close: ['y']: 2 of 6 elements are off (33.3%)",
        "  worst at index (0, 0): actual 1.5, expected 1 (50 times the limit)",
    ]
    (leaf,) = raised.value.comparison.failures
    assert (leaf.path, leaf.size, leaf.mismatched, leaf.dtypes) == ("['y']", 6, 2, ("float32", "float32"))
    assert (leaf.max_abs_error, leaf.max_rel_error, leaf.limit_used) == (4, 0.5, 50)
    assert leaf.passing_tolerance == {"rtol": 0.51, "atol": 0}
    (record,) = raised.value.comparison._record()["leaves"]
    assert record["error_map"] == {
        "rows": 2,
        "columns": 3,
        "off": [[1, 0, 0], [0, 0, 1]],
        "worst": [[50, 0, 0], [0, 0, 4]],
    }
    filled = {
        edge: n for edge, n in zip(record["histogram"]["edges"][1:], record["histogram"]["counts"], strict=True) if n
    }
    assert filled == {2**-7: 4, 4: 1, 64: 1}


@pytest.mark.parametrize("options", [{}, {"rtol": 0, "atol": 0}, {"standard": nt.standards.cosine(0.99999)}])
@pytest.mark.parametrize("size", [1e-2, 10])
def test_the_suggested_tolerance_passes(options, size):
    actual = EXPECTED + NOISE * size
    (leaf,) = nt.compare(actual, EXPECTED, **options).failures
    assert nt.compare(actual, EXPECTED, **leaf.passing_tolerance)
    assert not nt.compare(actual, EXPECTED, **{name: value * 0.8 for name, value in leaf.passing_tolerance.items()})


def test_no_tolerance_is_suggested_for_nans_or_integers():
    comparison = nt.compare([torch.tensor([torch.nan, 2]), 1], [torch.ones(2), 2])
    assert [leaf.passing_tolerance for leaf in comparison.failures] == [None, None]


@pytest.mark.parametrize(("count", "named"), [(2, 2), (8, 8), (60, 60), (400, 90)])
def test_many_failures_fit_one_screen(count, named):
    comparison = nt.compare([*[torch.ones(2)] * count, 1], [*[torch.zeros(2)] * count, 1])
    text = str(comparison)
    assert text.startswith(f"{count} of {count + 1} values differ")
    assert len(text.splitlines()) <= 27
    assert all(f"[{index}]" in text for index in range(named))
    assert len(comparison.failures) == count
    assert len(comparison._record()["leaves"]) <= 50


def test_the_map_of_a_large_failure_is_small():
    (record,) = nt.compare(NOISE.repeat(1, 1, 2, 3), EXPECTED.repeat(1, 1, 2, 3))._record()["leaves"]
    off = torch.tensor(record["error_map"]["off"])
    assert (off.shape, off.sum()) == ((32, 64), record["mismatched"])
    assert sum(record["histogram"]["counts"]) == record["size"]


def test_a_pass_tells_its_headroom():
    comparison = nt.compare([1, torch.tensor([1.25])], [1, torch.ones(1)], rtol=0, atol=0.5)
    assert repr(comparison) == "<Comparison: passed, using 50% of the limit>"
    assert comparison.limit_used == 0.5
    assert nt.compare("a", "a").limit_used is None


@nt.allow("unchecked")
def test_many_weaknesses_are_cut_short():
    comparison = nt.compare([NOISE] * 9, [NOISE] * 9)
    assert "and 3 more" in str(comparison)
    assert comparison._record()["weaknesses"][8]["path"] == "[8]"


def test_an_engine_names_the_sides():
    comparison = api.evaluate([1.0], [2.0], path="output", names=("npu", "cpu"))
    assert "output[0]" in str(comparison)
    assert "npu 1, cpu 2" in str(comparison)


@pytest.mark.simulator
def test_a_simulated_failure_says_so():
    with pytest.raises(nt.MismatchError, match="SIMULATED"):
        nt.assert_close(torch.ones(1, device=nt.device()), torch.zeros(1))


def test_save_html(tmp_path):
    pytest.importorskip("matplotlib")
    pytest.importorskip("jinja2")
    nt.compare({"logits": NOISE}, {"logits": EXPECTED}).save_html(tmp_path / "page.html")
    assert "logits" in (tmp_path / "page.html").read_text(encoding="utf-8")
