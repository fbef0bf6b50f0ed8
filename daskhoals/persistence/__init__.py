"""The model file: explicit keys, migrations and dh.load."""
