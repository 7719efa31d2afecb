"""Runs the contenders of a row in turns, each in a worker process, and judges the targets."""
