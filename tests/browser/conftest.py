import pytest
from playwright.sync_api import sync_playwright
from support.page import launch


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield launch(playwright)


@pytest.fixture(autouse=True)
def _closing_its_pages(request):
    yield
    if "browser" in request.fixturenames:
        for context in request.getfixturevalue("browser").contexts:
            context.close()
