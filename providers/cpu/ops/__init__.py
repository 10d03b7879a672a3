"""The CPU provider's operators, a file for each family. Importing this package registers them all.

An operator never writes to an input, and may return a view of one. The program converts each tensor that it returns to
the output's element type, so a numpy scalar or a wider array will do.
"""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
