"""Item trends, recency and the linear ranker that weighs them."""
