"""Every private name of torch and Transformers that Shoal uses.

Each has a check in `shoal/contracts`, which `shoal doctor` runs. A name that is needed at import
time is taken with `borrow`, so that `import shoal` survives its loss. `fsdp` is slow to import, so
those who need it import it themselves.
"""

from shoal.compat import (  # noqa: F401
    batch_norm,
    c10d,
    core,
    dispatch,
    distributed,
    files,
    hooks,
    loading,
    losses,
    optim,
    pretrained,
    sharding,
    storage,
    threads,
    tracing,
)
from shoal.compat.core import *  # noqa: F403  # The most used, as in `compat.version(tensor)`.
