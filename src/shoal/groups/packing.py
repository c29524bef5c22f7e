"""Getting tensors to a transport, which takes them *plain*: contiguous, real and detached.

Plain tensors are joined into *packs*, so that one large copy or collective replaces many small.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import compress

import torch
from torch import Tensor

from shoal import compat
from shoal.tensors.buckets import bucketed

PACK_BYTES = 25 << 20  # As DDP's buckets. It bounds the memory that packing takes.


def for_transport(tensor: Tensor) -> Tensor:
    """The tensor itself, or a view of it, wherever that is possible."""
    if tensor.layout != torch.strided:
        raise TypeError(f"Tensors in {tensor.layout} are not supported. Use `.to_sparse_coo()`.")
    if tensor.is_complex():
        return torch.view_as_real(tensor.detach().resolve_conj().resolve_neg().contiguous())
    if tensor.requires_grad or not tensor.is_contiguous() or tensor.is_neg():
        return tensor.detach().resolve_neg().contiguous()
    return tensor


def run_in_place(
    collective: Callable[[list[Tensor]], None],
    tensors: Sequence[Tensor],
    reaches: Callable[[Tensor], bool],
    written: Sequence[bool] = (),
) -> None:
    """Run `collective` on plain forms of `tensors`. All get its results, or the `written` ones.

    What the transport cannot reach goes through the host, as on a GPU that NCCL cannot serve.
    """
    plain, written = [*map(for_transport, tensors)], written or [True] * len(tensors)
    if all(map(reaches, plain)):
        collective(plain)
    else:  # Each copy waits for the GPU, so they are few and large.
        staged = [t if reaches(t) else torch.empty(0, dtype=t.dtype, device="cpu") for t in plain]
        packs = plan_packs(plain, lambda i: (plain[i].device, written[i]))
        copies = [(pack([plain[i] for i in p]).cpu(), p) for p in packs if not reaches(plain[p[0]])]
        for flat, indices in copies:
            parts = flat.split([plain[i].numel() for i in indices])
            for i, part in zip(indices, parts, strict=True):
                staged[i] = part
        collective(staged)
        for flat, indices in copies:
            if written[indices[0]]:
                unpack(flat, [plain[i] for i in indices])
    compat.mark_changed([*compress(tensors, written)])
    for tensor, result in compress(zip(tensors, plain, strict=True), written):
        if result is not tensor and not compat.shares_memory(result, tensor):
            tensor.detach().copy_(torch.view_as_complex(result) if tensor.is_complex() else result)


def plan_packs(tensors: Sequence[Tensor], kind: Callable[[int], Hashable]) -> Iterator[list[int]]:
    """Lists of the positions of tensors that have one dtype and `kind`, leaving out empty ones."""
    alike: dict[Hashable, list[int]] = {}
    for index, tensor in enumerate(tensors):
        if tensor.numel():
            alike.setdefault((tensor.dtype, kind(index)), []).append(index)
    for indices in alike.values():
        yield from bucketed(indices, PACK_BYTES, nbytes=lambda i: tensors[i].nbytes, overfill=False)


def pack(tensors: Sequence[Tensor]) -> Tensor:
    """Their elements, end to end. A single tensor is not copied."""
    parts = [tensor if tensor.ndim == 1 else tensor.view(-1) for tensor in tensors]
    return torch.cat(parts) if len(parts) > 1 else parts[0]


def unpack(flat: Tensor, tensors: Sequence[Tensor]) -> None:
    """The inverse of `pack`. `flat` may be on another device, and of another dtype."""
    parts = [tensor.view(-1) for tensor in tensors]
    if len(parts) > 1:
        compat.copy_each(parts, flat.to(parts[0]).split([*map(len, parts)]))
    elif flat.device != parts[0].device or flat.data_ptr() != parts[0].data_ptr():
        parts[0].copy_(flat)
