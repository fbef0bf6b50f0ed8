"""Tensor recommenders on Dask. The public names are listed in ``__init__.pyi``."""

import logging

import lazy_loader

__version__ = "0.3.0"

# The library is silent until the application configures logging.
logging.getLogger(__name__).addHandler(logging.NullHandler())

# A worker or a serving process imports only the layers that it uses.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
