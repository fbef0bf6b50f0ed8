"""Learning a model's signals and their weights on validation folds."""
