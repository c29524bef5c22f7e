"""Checking what the whole-batch loop rests on: that plain tensors are the same on every replica.

Samples of the tensors are compared, first by a digest. Only if that differs do the values travel.
"""

from collections.abc import Mapping, Sequence

import xxhash
from torch import Tensor

from shoal.base.errors import MismatchError, contrast
from shoal.groups.calls import describe
from shoal.groups.group import Group
from shoal.groups.messages import all_gather_json
from shoal.step.comparing import COMPARING, sample_of, who_differs
from shoal.tensors.digests import memory_of

DIFFERENT_BATCHES = (
    "Replicas have different batches: {}. Under `distribute` every replica runs the same script on "
    "the whole batch. Seed before anything random, or call `shoal.get_strategy()` first; sort what "
    "comes from `glob`, `listdir` or a set; and use no `DistributedSampler` or "
    "`distribute_dataset`. To call the model on one replica only, use `with strategy.alone():`."
)
DIFFERENT_MODELS = (
    "Replicas' models have drifted apart: {}. Change parameters and buffers in the same way on "
    "every replica. Inside `strategy.alone()`, call `model.eval()` first, so that BatchNorm learns "
    "nothing."
)


def fingerprint(tensors: Sequence[Tensor], seed: int = 0, turn: int = 0) -> bytes:
    for tensor in tensors:
        sample = sample_of(tensor, turn)
        sample = sample if sample.is_cpu else sample.cpu()
        seed = xxhash.xxh3_64_intdigest(memory_of(sample), seed)
    return seed.to_bytes(8)


def require_same(group: Group, tensors: Mapping[str, Tensor], problem: str) -> None:
    """Raise `MismatchError` with `problem`, filled in, unless all agree to rounding."""
    payloads = group.all_gather_bytes(COMPARING, fingerprint(list(tensors.values())))
    if len(set(payloads)) > 1:
        require_close(group, tensors, problem)


def require_close(group: Group, tensors: Mapping[str, Tensor], problem: str, turn: int = 0) -> None:
    forms = {name: describe(tensor.dtype, tensor.shape) for name, tensor in tensors.items()}
    everyone = all_gather_json(group, COMPARING, forms)
    for name in {name: None for theirs in everyone for name in theirs}:
        if len(set(found := [theirs.get(name, "missing") for theirs in everyone])) > 1:
            raise MismatchError(problem.format(f"{name} is {contrast(found)}"))
    for name, tensor in tensors.items():
        if who := who_differs(group, sample_of(tensor, turn)):
            raise MismatchError(problem.format(f"{name} differs between {who}"))
