"""PyCASP: audio analysis in plain Python, on kernels compiled for your problem and machine."""

import lazy_loader

__version__ = "0.1.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
