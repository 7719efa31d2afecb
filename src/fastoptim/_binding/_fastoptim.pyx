# cython: language_level=3, freethreading_compatible=True, auto_pickle=False, cdivision=True
"""The binding: it checks all that the C core trusts, then calls it without the GIL."""

# One unit, so that calls between the files are inlined. A file needs only files above it.
include "runtime.pxi"
include "signals.pxi"
include "ewma.pxi"
include "settings.pxi"
include "tree.pxi"
include "arrays.pxi"
include "spans.pxi"
include "tensors.pxi"
include "gradients.pxi"
include "table.pxi"
include "engine.pxi"
include "tree_engine.pxi"
include "averaged.pxi"
include "array_engine.pxi"
include "list_engine.pxi"
