"""Inference with a fitted model: scores, top-N retrieval, fold-in, explanations and updates."""
