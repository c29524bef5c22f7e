"""The private names of TRL that Shoal uses."""

from shoal.compat.borrowing import Missing, borrow

# Where this function of a device says so, a fused head computes only the tokens that have a label.
LEAVES_OUT_UNLABELLED = "_use_triton"
PRECOMPUTE = "_precompute_ref_logps"  # A method that takes a data set, and returns another.


def require_private_names() -> None:
    for name in f"trl.trainer.utils:{LEAVES_OUT_UNLABELLED}", f"trl:DPOTrainer.{PRECOMPUTE}":
        if isinstance(borrow(name), Missing):
            raise ImportError(f'Shoal needs `{name}`. Run `pip install "trl==1.21.*"`.')
