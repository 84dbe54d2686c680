"""The charts, as a notebook that is not trusted shows them."""

import nbformat
import pytest
from playwright.sync_api import expect
from support.lab import Lab
from support.page import Page

pytestmark = [pytest.mark.long, pytest.mark.cuda]

SET_UP = """blocks = [nn.Sequential(nn.Linear(1024, 4096), nn.GELU(), nn.Linear(4096, 1024)) for _ in range(4)]
model = nn.Sequential(*blocks).cuda()
optimizer = torch.optim.AdamW(model.parameters())
def validate():
    return model(torch.ones(6000, 1024, device="cuda")).mean()"""
WATCHED = """%%gpuwatch --layers
for step in range(100):
    model(torch.ones(1024, 1024, device="cuda")).mean().backward()
    optimizer.step(); optimizer.zero_grad()
    if step == 40:
        validate()"""


def middle(box):
    return box["x"] + box["width"] / 2


@pytest.mark.needs(mib=1800)
def test_the_charts_survive_sanitising(machine, browser):
    kernel = machine.kernel(SIMGPU_MIB=2600)
    cells = []
    for source in (SET_UP, WATCHED, "%gpumem cells"):
        outputs = []
        for html in kernel.run(source).html:
            outputs.append(nbformat.v4.new_output("display_data", {"text/html": html}))
        cells.append(nbformat.v4.new_code_cell(source, outputs=outputs))
    page = Page(browser, Lab(machine), cells[1:], height=1500)
    assert page.notebook("model.cells.get(0).trusted") is False
    for chart, title in enumerate(("allocated", "peak in the cell")):
        output = page.page.locator(".gpumem").nth(chart)
        expect(output).to_contain_text("▼")
        columns = output.locator(f'[title^="{title}"]').all()
        boxes = [column.bounding_box() for column in columns]
        tallest = max(boxes, key=lambda box: box["height"])
        mark = output.get_by_text("▼").bounding_box()
        assert tallest["height"] > 60
        assert middle(tallest) == pytest.approx(middle(mark), abs=8)
        assert output.evaluate("node => node.scrollWidth <= node.clientWidth")
    page.page.evaluate("jupyterapp.shell.collapseLeft()")
    page.screenshot("charts")
