import html
import os
import shutil
import sys

import pytest
import torch
from torch import nn

import npu_testkit as nt
from npu_testkit._base import current_run
from npu_testkit._report import page
from tests.layers.models import Function

MARKUP = '<img src="x" onerror="document.title=1"></pre><script>document.title=2</script> {{ 7*7 }} $\\bad$ 测试'
SIMULATOR = {"kind": "simulated", "device": "npu:0", "name": "Ascend910B1", "reason": ""}
CARD = {"kind": "hardware", "device": "npu:1", "name": "Ascend910B3", "reason": ""}


def wrong_tail():
    expected = torch.linspace(1, 2, 400).view(10, 40)
    return nt.compare({MARKUP: expected * (1 + (torch.arange(40) >= 32) / 10)}, {MARKUP: expected})


def using(share):
    return nt.compare(torch.tensor([1.0 + share / 100]), torch.ones(1), rtol=0, atol=0.01)


def layers(factor):
    reference = nn.Sequential(nn.Linear(4, 4), Function(lambda self, x: x * 1))
    model = nn.Sequential(reference[0], Function(lambda self, x: x * factor))
    return nt.compare_layers(model, torch.ones(2, 4), reference=reference)


def written(tmp_path, checks, **options):
    path = tmp_path / "new" / "report.html"
    page.write(path, [{"test": name, "record": result._record()} for name, result in checks], **options)
    return path


def require_browser():
    """Return Chromium's path and Playwright. In CI, which installs them, their absence is a failure."""
    missing = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if chromium is None:
        missing("Chromium is not on PATH")
    try:
        from playwright import sync_api
    except ImportError:
        missing("Playwright is not installed")
    return chromium, sync_api


def test_the_page_in_a_browser(tmp_path):
    chromium, playwright = require_browser()
    checks = [(MARKUP, wrong_tail()), ("test_model", layers(1.03)), ("test_near", using(0.9))]
    path = written(tmp_path, checks, devices=[SIMULATOR])
    complaints, requests = [], []
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])
        tab = browser.new_page(viewport={"width": 420, "height": 800})
        tab.on("console", lambda message: complaints.append(message.text))
        tab.on("pageerror", complaints.append)
        tab.on("request", lambda request: requests.append(request.url))
        tab.goto(path.as_uri())
        assert tab.title() == "npu-testkit report (simulated)"
        assert "no Ascend hardware" in tab.inner_text("#environment")
        assert tab.locator("h3").all_inner_texts() == [MARKUP, "test_model"]
        assert tab.locator("script").count() == 0
        widths = tab.eval_on_selector_all("img", "images => images.map(image => image.naturalWidth)")
        assert len(widths) == 3
        assert min(widths) > 500
        assert "90%" in tab.inner_text("#closest")
        tab.click("summary")
        assert tab.locator("td.wrong").first.inner_text() == "3.0e-02 wrong"
        assert tab.evaluate("document.documentElement.scrollWidth <= window.innerWidth")
        browser.close()
    assert complaints == []
    assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]


def test_names_and_messages_stay_text(tmp_path):
    text = written(tmp_path, [(MARKUP + "\udc80", wrong_tail())]).read_text("utf-8")
    assert "<script" not in text
    assert text.count("<img") == 1
    assert MARKUP in html.unescape(text)


def test_the_closest_passes_come_first_and_only_twenty(tmp_path):
    checks = [(f"test_{percent}_", using(percent / 100)) for percent in range(1, 31)]
    same = torch.full((2,), torch.nan)
    text = written(tmp_path, [*checks, ("test_weak", nt.compare(same, same.clone()))]).read_text("utf-8")
    assert text.index("test_weak") < text.index("test_30_") < text.index("test_29_") < text.index("test_11_")
    assert "test_10_" not in text
    assert "31 passed, 1 of them weak" in text


@pytest.mark.parametrize(
    ("devices", "words", "simulated"),
    [
        ([CARD], "Ascend hardware npu:1", False),
        ([CARD, SIMULATOR], "SIMULATED npu:0", True),
        (None, "no device", False),
    ],
)
def test_the_environment(tmp_path, monkeypatch, devices, words, simulated):
    monkeypatch.setattr(current_run, "device_info", None)
    text = written(tmp_path, [], devices=devices).read_text("utf-8")
    assert words in text
    assert f"torch {torch.__version__.partition('+')[0]}" in text
    assert ("Simulated run" in text) == simulated


@pytest.mark.parametrize(
    ("result", "pictures"),
    [
        (lambda: nt.compare(torch.tensor(torch.nan), torch.tensor(1.0)), 1),
        (lambda: nt.compare(torch.zeros(2, 2, 2).long(), torch.ones(2, 2, 2).long()), 1),
        (lambda: nt.compare(torch.ones(2), torch.ones(3)), 0),
        (lambda: layers(1), 1),
        (lambda: layers(torch.inf), 2),
    ],
    ids=["nan", "integers", "shapes", "clean model", "infinite model"],
)
@pytest.mark.filterwarnings("error")
def test_results_save_their_own_page(tmp_path, result, pictures):
    result().save_html(tmp_path / "page.html")
    assert (tmp_path / "page.html").read_text("utf-8").count("<img") == pictures


def test_a_flood_of_failures_is_listed_but_not_all_drawn(tmp_path, monkeypatch):
    monkeypatch.setattr(page, "_CHECKS_WITH_PICTURES", 1)
    text = written(tmp_path, [("test_a", wrong_tail()), ("test_b", wrong_tail())]).read_text("utf-8")
    assert (text.count("<img"), text.count("<article"), text.count("Only the first")) == (1, 2, 1)


@pytest.mark.parametrize("module", ["jinja2", "matplotlib"])
def test_a_missing_extra_is_named(tmp_path, monkeypatch, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf"needs {module}.*\[report\]"):
        wrong_tail().save_html(tmp_path / "page.html")


def test_a_models_allowances_are_shown_as_text(tmp_path, monkeypatch):
    monkeypatch.setattr(page, "_CHECKS_WITH_PICTURES", 0)
    record = layers(1)._record() | {"allowances": [{"where": MARKUP, "allowance": "ties", "error": "3 of 8 differ"}]}
    page.write(tmp_path / "page.html", [record], findings=[current_run.Finding(*[MARKUP] * 5)])
    text = (tmp_path / "page.html").read_text("utf-8")
    assert "<td>3 of 8 differ</td><td>ties</td>" in text
    assert ("<script" in text, html.unescape(text).count(MARKUP)) == (False, 6)
