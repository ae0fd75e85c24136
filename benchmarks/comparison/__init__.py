"""The parts of `benchmarks.tables`."""
