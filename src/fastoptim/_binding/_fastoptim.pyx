# cython: language_level=3, freethreading_compatible=True, auto_pickle=False, cdivision=True
"""The binding: it checks all that the C core trusts, then calls it without the GIL."""

include "runtime.pxi"
include "settings.pxi"
include "tree.pxi"
include "arrays.pxi"
include "gradients.pxi"
include "spans.pxi"
include "table.pxi"
include "engine.pxi"
include "tree_engine.pxi"
include "list_engine.pxi"
include "series.pxi"
