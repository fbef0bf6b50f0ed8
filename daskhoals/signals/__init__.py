"""The addends of a score, one in each module. ``registry`` lists them for the model file."""
