import inspect

import pytest
import torch
from doc_pages import pages, run_page

import fastoptim.torch


@pytest.mark.parametrize("page", pages(with_torch=True))
def test_the_blocks_run(page, tmp_path):
    run_page(page, tmp_path)


@pytest.mark.parametrize("name", fastoptim.torch.__all__)
def test_a_docstrings_example_trains(name):
    model = torch.nn.Linear(3, 2)
    names = {"fastoptim": fastoptim, "torch": torch, "model": model, "x": torch.ones(3)}
    names["optimizer"] = fastoptim.torch.Adam(model.parameters())
    example = inspect.getdoc(getattr(fastoptim.torch, name)).split("```")[1]
    assert f".{name}(" in example
    exec(example.removeprefix("python"), names)
    assert names["optimizer"].state
