"""The state of a fitted model, how its signals add up to scores, and its updates."""
