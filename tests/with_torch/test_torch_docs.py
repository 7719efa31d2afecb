import pytest
from doc_pages import pages, run_page


@pytest.mark.parametrize("page", pages(with_torch=True))
def test_the_blocks_run(page, tmp_path):
    run_page(page, tmp_path)
