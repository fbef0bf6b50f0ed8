"""Readers of files, DataFrames and arrays."""
