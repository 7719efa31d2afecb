"""`python -m fastoptim` prints `fastoptim.info()`."""

from fastoptim import info

for key, value in info().items():
    print(f"{key}: {', '.join(value) if isinstance(value, list) else value}")
