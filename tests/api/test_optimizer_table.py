"""Every rule has its class, kernel, reference and row in the table, and they fit each other."""

import ast
import inspect
from pathlib import Path

import pytest
from optimizer_table import OPTIONS, VARIANTS

import fastoptim as fo
from fastoptim import reference

CLASSES = [getattr(fo, name) for name in fo.optimizers.__all__ if name != "Optimizer"]
each_public_class = pytest.mark.parametrize("cls", CLASSES)


def arguments(function):
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]


def keywords(cls):
    return {name: default for name, kind, default in arguments(cls) if kind.name == "KEYWORD_ONLY"}


def test_each_class_has_a_kernel_a_reference_and_a_row():
    names = {cls.__name__.lower() for cls in CLASSES}
    assert set(fo.kernels.__all__) == names
    assert set(reference.__all__) == names | {"lbfgs_direction", "bfgs_update"}
    assert set(OPTIONS) == set(CLASSES)


@each_public_class
def test_kernel_and_reference_have_one_signature(cls):
    name = cls.__name__.lower()
    assert arguments(getattr(reference, name)) == arguments(getattr(fo.kernels, name))


@each_public_class
def test_table_varies_every_keyword(cls):
    defaults = keywords(cls)
    options = [item for v in VARIANTS if v.cls is cls for item in v.options.items()]
    assert {key for key, value in options if value != defaults[key]} == set(defaults)


def test_reference_imports_nothing_from_the_rest_of_the_package():
    files = Path(reference.__file__).parent.glob("*.py")
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_bytes()))]
    modules = [alias.name for n in nodes if isinstance(n, ast.Import) for alias in n.names]
    modules += [
        "fastoptim" if n.level else n.module for n in nodes if isinstance(n, ast.ImportFrom)
    ]
    assert "numpy" in modules
    assert all(m.startswith("fastoptim.reference.") for m in modules if "fastoptim" in m)
