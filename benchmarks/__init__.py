"""The comparison with other CPU optimizers.

docs/performance.md describes the method, and docs/internals/development.md the folders.
"""
