import inspect

import pytest
import torch
from adapter_pair import OURS
from doc_pages import blocks, pages

import fastoptim.torch


@pytest.mark.parametrize("page", pages(with_torch=True))
def test_the_blocks_run(page, tmp_path, monkeypatch):
    """In this process, which has already spent the seconds that their imports take."""
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for block in blocks(page):
        exec(compile(block, page, "exec"), names)


@pytest.mark.parametrize("name", OURS)
def test_a_docstrings_example_trains(name):
    model = torch.nn.Linear(3, 2)
    names = {"fastoptim": fastoptim, "torch": torch, "model": model, "x": torch.ones(3)}
    names["optimizer"] = fastoptim.torch.Adam(model.parameters())
    example = inspect.getdoc(getattr(fastoptim.torch, name)).split("```")[1]
    assert f".{name}(" in example
    exec(example.removeprefix("python"), names)
    assert names["optimizer"].state
