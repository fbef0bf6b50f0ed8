"""Alternating least squares: the three methods of HOALS, per-slice ALS and incremental updates.

One fit passes through these modules, in order:

- ``planning.plan_hoals`` resolves the objective and splits the users into blocks.
- ``hierarchical``, ``direct``, ``parallel`` or ``matrix`` returns a ``TrainingPlan``: an initial
  state, and stages whose functions build the task graph of one sweep.
- ``training_loop.run_training_loop`` executes one such graph after another until convergence.
- ``unfolding`` and ``tensor_updates`` build the tasks that update one factor or the core.
- Those tasks run ``kernels.factors.solve_block`` or ``kernels.context_updates.solve_users``, and
  both call ``kernels.row_solver.solve_rows``. If an unknown's entries are in several blocks,
  ``distributed_cg`` sums the blocks' partial products instead.
"""
