"""Follow the training of small networks on finite groups to t = ∞."""

from importlib.metadata import version

import lazy_loader

# The names in __init__.pyi load on first use, so that `flowsim --help` answers at once.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__version__ = version("flowsim")  # setuptools-scm derives it from git when flowsim is installed
