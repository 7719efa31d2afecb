"""What is compared. Each module named here defines one `FAMILY` of rows, with its tables.

The command and every worker import these modules, so import a peer's library inside its class.
"""

from importlib import import_module

from benchmarks.harness.row import Family

_MODULES = (
    "whole_runs",
    "dense",
    "narrow",
    "sparse",
    "merging",
    "numpy_loops",
    "torch_loops",
    "tables",
    "table_runs",
    "sharded",
    "outer",
    "rules",
    "quasi_newton",
    "corners",
)

FAMILIES: tuple[Family, ...] = tuple(import_module(f"{__name__}.{x}").FAMILY for x in _MODULES)
ROWS = tuple(row for family in FAMILIES for row in family.rows)
TABLES = tuple(table for family in FAMILIES for table in family.tables)
