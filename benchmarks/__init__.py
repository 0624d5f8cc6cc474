"""Speed, size and memory beside other ways to keep episodes. Run `python -m benchmarks`."""
