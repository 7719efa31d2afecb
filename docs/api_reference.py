"""Rewrites api-reference.md from the signatures and docstrings. `make docs` runs it.

The page's introduction and its last section are written by hand, so this needs no torch.
"""

import importlib
import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import fastoptim
from fastoptim.optimizers.spec import GROUP_DEFAULTS, STEP_DEFAULTS

PAGE = Path(__file__).with_name("api-reference.md")
FIRST_HEADING, LAST_HEADING = "## `fastoptim`\n", "## Replacements\n"
MODULES = ("quasi_newton", "scipy", "schedules", "training", "curvature", "constrained")


def summary(thing: Any) -> str:
    return " ".join((inspect.getdoc(thing) or "").split("\n\n")[0].split())


def call(name: str, function: Any, keywords: bool = True) -> str:
    """The signature without annotations, and optionally without the keyword-only arguments."""
    arguments = [
        argument.replace(annotation=argument.empty)
        for argument in inspect.signature(function).parameters.values()
        if argument.name != "self" and (keywords or argument.kind < argument.KEYWORD_ONLY)
    ]
    return f"`{name}{inspect.Signature(arguments)}`".replace("'", '"')


def entry(name: str, thing: Any, indent: str = "") -> Iterator[str]:
    """A line for a name, and one for each public member of a class."""
    is_abstract = name in ("Optimizer", "QuasiNewton")
    is_error = inspect.isclass(thing) and issubclass(thing, Exception)
    is_called = callable(thing) and not (is_abstract or is_error)
    yield f"{indent}- {call(name, thing) if is_called else f'`{name}`'}: {summary(thing)}"
    if name == "Optimizer":
        shared = ", ".join(f"{k}={v!r}" for k, v in (GROUP_DEFAULTS | STEP_DEFAULTS).items())
        yield f"  - `**shared`: `groups=None, {shared}`".replace("'", '"')
    for key, member in vars(thing).items() if inspect.isclass(thing) else ():
        is_documented = (callable(member) or isinstance(member, property)) and summary(member)
        if is_documented and not key.startswith("_"):
            yield from entry(key, member, "  ")


def lines() -> Iterator[str]:
    listed = set()
    for name in ("fastoptim", *(f"fastoptim.{name}" for name in MODULES)):
        module = importlib.import_module(name)
        yield f"\n## `{name}`\n\n{summary(module)}\n"

        for key in sorted(module.__all__, key=place):
            thing = getattr(module, key)
            if not inspect.ismodule(thing) and thing not in listed:
                listed.add(thing)
                yield from entry(key, thing)
    kernels, reference = fastoptim.kernels, fastoptim.reference
    yield f"\n## `fastoptim.kernels`\n\n{summary(kernels)} Each also takes its class's options.\n"
    yield ", ".join(call(key, getattr(kernels, key), False) for key in sorted(kernels.__all__))
    yield f"\n## `fastoptim.reference`\n\n{summary(reference)} It also has:\n"
    for key in sorted({*reference.__all__} - {*kernels.__all__}):
        yield from entry(key, getattr(reference, key))


def place(name: str) -> tuple[bool, bool, str]:
    """The base of the optimizers comes first, and then the optimizers."""
    return name != "Optimizer", name not in fastoptim.optimizers.__all__, name


def rewritten(page: str) -> str:
    before, after = page[: page.index(FIRST_HEADING)], page[page.index(LAST_HEADING) :]
    return before + "\n".join(lines()).lstrip() + "\n\n" + after


if __name__ == "__main__":
    PAGE.write_text(rewritten(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
