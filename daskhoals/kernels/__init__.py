"""Numerical routines on NumPy arrays, independent of Dask and of labels."""
