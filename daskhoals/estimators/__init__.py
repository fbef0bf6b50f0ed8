"""The public estimators: parameters, their checks, and ``fit``."""
