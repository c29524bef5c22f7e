"""The one private name of TRL that Shoal uses."""

import importlib

# Where this function of a device says so, a fused head computes only the tokens that have a label.
LEAVES_OUT_UNLABELLED = "_use_triton"


def require_private_name() -> None:
    if not hasattr(importlib.import_module("trl.trainer.utils"), LEAVES_OUT_UNLABELLED):
        raise ImportError(
            f"Shoal needs `{LEAVES_OUT_UNLABELLED}`, which this version of TRL lacks. In a clone "
            'of Shoal, `pip install ".[trl]"` installs one that it was tested with.'
        )
