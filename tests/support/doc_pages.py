"""Finds and runs the Python blocks of the README and the docs."""

import re
import textwrap

from observing import ROOT, run_python

BLOCK = re.compile(r"^ *```python\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
TORCH_IMPORT = re.compile(r"^\s*(import|from) .*\b(torch|transformers|mpi4py)\b", re.MULTILINE)


def blocks(page):
    """Each block's code, padded so that a traceback gives the page's line numbers."""
    text = (ROOT / page).read_text(encoding="utf-8")
    return [
        "\n" * text.count("\n", 0, match.start(1)) + textwrap.dedent(match[1])
        for match in BLOCK.finditer(text)
    ]


def run_recipe(page, word, **names):
    """Runs the `py` block with this word. Unlike a `python` block, it needs a test to set it up."""
    text = (ROOT / page).read_text(encoding="utf-8")
    (code,) = [c for c in re.findall(r"^```py\n(.*?)^```$", text, re.M | re.S) if word in c]
    exec(code, names)
    return names


def pages(*, with_torch):
    names = ["README.md", *(f"docs/{path.name}" for path in sorted(ROOT.glob("docs/*.md")))]
    code = {name: "".join(blocks(name)) for name in names}
    return [n for n in names if code[n] and bool(TORCH_IMPORT.search(code[n])) == with_torch]


def run_page(page, folder):
    """In one namespace of a new interpreter, so that no page's settings reach another test."""
    code = f"""
        import os, warnings
        os.chdir({str(folder)!r})
        warnings.simplefilter("error", RuntimeWarning)
        namespace = {{"__name__": "__main__"}}
        for block in {blocks(page)!r}:
            exec(compile(block, {str(ROOT / page)!r}, "exec"), namespace)
    """
    run_python(code, MPLBACKEND="agg")
