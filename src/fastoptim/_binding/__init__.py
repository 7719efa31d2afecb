"""The sources of the `_fastoptim` extension, and the Python that it calls."""
