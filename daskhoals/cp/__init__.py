"""The CP decomposition and its five solvers."""
