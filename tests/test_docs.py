import pytest
from support import ROOT, TESTS, python

pytestmark = pytest.mark.slow

PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text()]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_on_a_page_runs(page):
    run = python(TESTS / "run_page.py", page)
    assert run.returncode == 0, run.stderr
