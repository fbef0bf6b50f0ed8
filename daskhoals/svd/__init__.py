"""Truncated SVD baselines: HOSVD and per-slice SVD."""
