"""Importing torch with the garbage collector off, which saves the launcher a fifth of its start."""

import gc
import importlib
import sys

if gc.isenabled() and not gc.get_freeze_count() and "torch" not in sys.modules:
    gc.disable()
    try:
        importlib.import_module("torch")
    finally:
        gc.freeze()  # Thawing makes all of its objects old ones, without a look at any.
        gc.unfreeze()
        gc.enable()
