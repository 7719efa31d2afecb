import re

import pytest
from doc_pages import pages, run_page
from observing import ROOT

from docs import api_reference


@pytest.mark.parametrize("page", pages(with_torch=False))
def test_the_blocks_run(page, tmp_path):
    run_page(page, tmp_path)


def test_the_api_reference_is_that_of_the_code():
    page = api_reference.PAGE.read_text(encoding="utf-8")
    assert page == api_reference.rewritten(page), "run `make docs`"


def test_the_blocks_of_a_page_share_names_and_a_failure_gives_its_line(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```python\nx = 1\n```\n\n- Item\n  ```python\n  assert x == 2\n  ```\n")
    with pytest.raises(AssertionError, match=r'(?s)page\.md", line 7.*AssertionError'):
        run_page(page, tmp_path)


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")):
        text = re.sub(r"(?s)```.*?```|`.*?`", "", page.read_text("utf-8"))
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def anchors_of(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text("utf-8"))
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
