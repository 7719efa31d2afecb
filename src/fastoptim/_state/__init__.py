"""What both front ends know of optimizer state: its slots, their formats, and old checkpoints."""
