"""The checkpoint file. docs/checkpoints.md describes the format."""
