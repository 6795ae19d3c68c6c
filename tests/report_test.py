"""The HTML report, as a browser shows it."""

import html
import json
import re
import subprocess

import pytest

from arm import aot_compiler
from arm.base.installed import find_program

NAME = "<img src=x onerror=alert(1)>"
MODEL = f"""\
import torch
from torch import nn
NAME = "{NAME}"
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.small, self.head = nn.Conv2d(2, 32, 1), nn.Conv2d(48, 2, 1)
        self.add_module(NAME, nn.Conv2d(32, 48, 5, padding=2))

    def forward(self, x):
        x = self.small(x)
        x = getattr(self, NAME)(x)  # </code><script>alert(2)</script>
        x = self.head(x)
        return torch.ops.report.flip(x)

torch.library.define("report::flip", "(Tensor x) -> Tensor")
torch.library.define("report::flip.out", "(Tensor x, *, Tensor(a!) out) -> Tensor(a!)")
torch.library.impl("report::flip", "CompositeExplicitAutograd", torch.neg)
ModelUnderTest, ModelInputs = Net(), (torch.randn(1, 2, 16, 16),)
"""
# Frames the report, and writes down what the browser made of it.
INSPECTOR = """\
<iframe src="report.html" width="1000" onload="
  const page = this.contentDocument, all = query => [...page.querySelectorAll(query)];
  document.body.textContent = JSON.stringify({
    headings: all('h2').map(h => h.innerText),
    advice: all('#advice li').map(li => li.innerText),
    tables: Object.fromEntries(all('table').map(t => [t.id, [...t.rows].map(r => [...r.cells].map(c => c.innerText))])),
    bars: all('svg').map(svg => [...svg.querySelectorAll('rect')].map(bar => bar.getBoundingClientRect().height)),
    active: all('script, img, link, iframe, [src], [onerror], [href]:not([href^=\\'#\\'])').length,
    dangling: all('a[href]').map(a => a.getAttribute('href')).filter(to => !page.querySelector(to)),
    loaded: this.contentWindow.performance.getEntriesByType('resource').length,
    overflows: page.documentElement.scrollWidth > page.documentElement.clientWidth,
  })"></iframe>
"""


@pytest.fixture(scope="module")
def shown(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    (folder / "a<b>.py").write_text(MODEL)
    (folder / "inspector.html").write_text(INSPECTOR)
    files = [f"--{flag}={folder / name}" for flag, name in (("report", "report.html"), ("report", "report.json"))]
    assert aot_compiler.main(["-qd", f"--model_name={folder}/a<b>.py", f"--output={folder}", *files]) == 0
    browser = find_program("chromium-headless-shell") or find_program("chromium")
    flags = "--headless --no-sandbox --disable-gpu --disable-background-networking --allow-file-access-from-files"
    command = [browser, *flags.split(), f"--user-data-dir={folder}/profile", "--dump-dom", folder / "inspector.html"]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=300).stdout
    page = json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom, re.DOTALL)[1]))
    return page, json.loads((folder / "report.json").read_text())


def test_it_leads_with_three_changes(shown):
    page, _ = shown
    assert page["headings"][0] == "The changes that would help most"
    on_cpu, calibrate, costly = page["advice"]
    assert "report.flip" in on_cpu and "a<b>.py:14" in on_cpu
    assert "--calibration_data" in calibrate
    assert f"Make {NAME} cheaper" in costly


def test_each_figure_is_tied_to_its_line(shown):
    page, report = shown
    tables = page["tables"]
    assert tables["cpu"][1][1:] == ["a<b>.py:14 return torch.ops.report.flip(x)", report["cpu_ops"][0]["reason"]]
    layer, source, cycles, _ = tables["cycles"][1]
    assert layer.startswith(NAME) and source.startswith("a<b>.py:12 x = getattr")
    assert report["cycles"] / 2 < int(cycles.replace(",", "")) < report["cycles"]
    assert sum(row["cycles"] or 0 for row in report["layers"]) == pytest.approx(report["cycles"], rel=0.02)
    assert [row[3] for row in tables["peak"][1:3]] == ["12.0 KiB", "8.0 KiB"]  # 48 and 32 channels of 16x16.
    assert max(row["weight_bytes"] for row in report["layers"]) == 48 * (32 * 5 * 5 + 4)
    assert max(step["bytes"] for step in report["memory"]["timeline"]) <= report["ram_bytes"]
    assert all("a<b>.py:" in row[1] for row in tables["error"][1:]) and len(tables["error"]) > 1
    assert [round(max(heights)) for heights in page["bars"]] == [100] * 3


def test_names_stay_text_and_nothing_is_loaded(shown):
    page, _ = shown
    assert "</code><script>alert(2)</script>" in page["tables"]["cycles"][1][1]
    assert (page["active"], page["loaded"], page["dangling"], page["overflows"]) == (0, 0, [], False)
