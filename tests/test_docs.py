"""The manual's code runs, its links lead somewhere, and its API reference matches the docstrings."""

import re

import api_reference
import pytest
from public_names import public_objects
from support import ROOT, TESTS, further, python

import gradguard as gg

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]

# test_docstrings.py runs the examples of the API reference, and the tests in ports/ those that need PyTorch.
ELSEWHERE = [api_reference.PAGE, ROOT / "docs" / "pytorch.md"]
WITH_CODE = [page for page in PAGES if "```python" in page.read_text("utf-8") and page not in ELSEWHERE]
LONG = {"fixes.md", "wrong.md"}


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.MULTILINE | re.DOTALL)


def links(page):
    """Each link within the repository, as the file that it leads to and its anchor, which may be empty."""
    without_code = re.sub(r"`[^`]*`", "", prose(page))
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", without_code):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    return {api_reference.slug(heading) for heading in re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)}


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [further(page) if page.name in LONG else page for page in WITH_CODE], ids=lambda page: page.name
)
def test_the_code_on_a_page_runs(page):
    run = python(TESTS / "run_page.py", page)
    assert run.returncode == 0, run.stderr


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_the_links_on_a_page_lead_somewhere(page):
    broken = [
        f"{file.name}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_readme_links_to_every_page():
    linked = {file for file, _ in links(ROOT / "README.md")}
    assert [page.name for page in PAGES[1:] if page.resolve() not in linked] == []


def test_the_api_reference_is_up_to_date():
    is_current = api_reference.PAGE.read_text("utf-8") == api_reference.render()
    assert is_current, "Run `python tests/api_reference.py`."


def test_every_public_name_is_documented():
    documented = re.findall(r"^#+ (?:class )?`(.*)`$", prose(api_reference.PAGE), re.MULTILINE)
    names = {*gg.__all__, *public_objects()}
    assert sorted(documented) == sorted(names), "Each name belongs in one of the SECTIONS of tests/api_reference.py."
    assert [name for name, public in public_objects().items() if not public.value.__doc__] == []
