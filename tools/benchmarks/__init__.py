"""Each module is a command: `python -m tools.benchmarks.NAME`. docs/performance.md has the results."""
