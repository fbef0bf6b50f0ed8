"""Sphinx configuration. The README gives the command that builds the site."""

import daskhoals

project = "daskhoals"
release = daskhoals.__version__

extensions = ["myst_parser", "numpydoc", "sphinx.ext.autodoc", "sphinx.ext.autosummary"]
templates_path = ["_templates"]
exclude_patterns = ["_build"]
default_role = "literal"
myst_heading_anchors = 3

autodoc_typehints = "none"  # The Parameters sections give the types.
numpydoc_show_class_members = False  # The class template lists the methods.

html_theme = "furo"
