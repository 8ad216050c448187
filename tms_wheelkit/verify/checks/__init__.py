"""The checks, one file per topic. A check is a function that takes a wheel's facts and yields findings.

To add one, write the function and list it at the end of its file, under one of these names:

- ARCHIVE_CHECKS: it takes an `Inventory` and the `WheelOptions`, and runs on every wheel.
- BINARY_CHECKS: it takes a `WheelAnalysis`, and runs once for each supported architecture of the wheel.

`registry.py` collects those lists.
"""
