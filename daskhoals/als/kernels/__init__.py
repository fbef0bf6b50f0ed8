"""Array kernels of ALS. They import neither Dask nor labels.

From the bottom up: ``row_matvec`` makes one pass over a row, ``row_solver`` solves rows,
``factors`` solves blocks of rows, and ``context_updates`` does so for a model with contexts, whose
matrices ``M(c)`` are applied by ``core_contraction``.
"""
