# cython: language_level=3, freethreading_compatible=True, auto_pickle=False, cdivision=True
"""The binding: it checks all that the C core trusts, then calls it without the GIL."""

include "binding/runtime.pxi"
include "binding/settings.pxi"
include "binding/tree.pxi"
include "binding/arrays.pxi"
include "binding/gradients.pxi"
include "binding/spans.pxi"
include "binding/table.pxi"
include "binding/engine.pxi"
include "binding/tree_engine.pxi"
include "binding/list_engine.pxi"
include "binding/series.pxi"
