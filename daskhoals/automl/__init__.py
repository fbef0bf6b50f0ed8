"""AutoRecommender: validation, search and the time budget."""
