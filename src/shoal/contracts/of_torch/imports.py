"""The names that `compat/` borrows as it is imported."""

import sys

from shoal.compat.borrowing import Missing


def borrowed_names_exist() -> None:
    modules = [module for name, module in sys.modules.items() if name.startswith("shoal.compat.")]
    for value in [value for module in modules for value in vars(module).values()]:
        for each in value if type(value) is tuple else [value]:
            if isinstance(each, Missing):
                each.refuse()
