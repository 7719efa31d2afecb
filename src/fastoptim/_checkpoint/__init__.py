"""The checkpoint file. docs/internals/formats.md describes the format."""
