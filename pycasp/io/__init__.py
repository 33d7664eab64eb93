"""Reading and writing audio, text, turns, features and saved models.

The names that `__init__.pyi` lists are public, for those who build applications on PyCASP.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
