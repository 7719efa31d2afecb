import inspect
import re

import pytest
import torch
from adapter_pair import OURS
from doc_pages import blocks, pages

import fastoptim.torch
from docs.api_reference import PAGE, call


@pytest.mark.parametrize("page", pages(with_torch=True))
def test_the_blocks_run(page, tmp_path, monkeypatch):
    """In this process, which has already spent the seconds that their imports take."""
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for block in blocks(page):
        exec(compile(block, page, "exec"), names)


@pytest.mark.parametrize("name", sorted({*OURS} - {*torch.optim.__all__}))
def test_the_api_reference_has_the_signature_of_what_torch_lacks(name):
    signature = call(name, getattr(fastoptim.torch, name))
    without_extras = re.sub(r", clip_norm=.*seed=0", "", signature).replace(", *)", ")")
    assert f"- {without_extras}" in PAGE.read_text(encoding="utf-8")


@pytest.mark.parametrize("name", OURS)
def test_a_docstrings_example_trains(name):
    model = torch.nn.Linear(3, 2)
    names = {"fastoptim": fastoptim, "torch": torch, "model": model, "x": torch.ones(3)}
    names["optimizer"] = fastoptim.torch.Adam(model.parameters())
    example = inspect.getdoc(getattr(fastoptim.torch, name)).split("```")[1]
    assert f".{name}(" in example
    exec(example.removeprefix("python"), names)
    assert names["optimizer"].state
