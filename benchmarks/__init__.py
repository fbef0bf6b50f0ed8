"""Benchmarks. Run one from the repository root, as in ``python -m benchmarks.als.fit``."""
