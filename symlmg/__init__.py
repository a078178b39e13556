"""Optimal controllers in closed form.

The public names are listed in ``__init__.pyi``. Each is imported on first use, so ``import symlmg``
loads neither SymPy, SciPy nor LLVM.
"""

import time as _time

import lazy_loader

__version__ = "0.1.0"
_imported_at = _time.time()
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
