"""The comparison with other CPU optimizers.

docs/performance.md describes the method, and docs/development.md the folders.
"""
