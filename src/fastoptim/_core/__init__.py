"""The binding. It checks all that the C library trusts, then calls it without the GIL."""
