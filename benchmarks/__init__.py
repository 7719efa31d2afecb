"""The comparison with other CPU optimizers.

docs/internals/benchmark.md describes the method, and docs/performance.md has the results.
"""
