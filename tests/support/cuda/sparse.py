"""Sparse tensors on the simulated GPUs. Their kernels run on copies on the host."""

import functools

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.support.cuda import counting

_ON_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.SparseCPU)
# They only hand out a sparse tensor's parts or put them together, on whichever device.
_STRUCTURAL = {"_indices", "_values", "indices", "values", "_nnz", "sparse_dim", "dense_dim"}
_STRUCTURAL |= {"_dimI", "_dimV", "is_coalesced", "_coalesced_", "empty", "empty_like", "clone"}
_STRUCTURAL |= {"_sparse_coo_tensor_with_dims", "_sparse_coo_tensor_with_dims_and_tensors"}
_STRUCTURAL |= {"copy_", "copy_sparse_to_sparse_", "zero_", "resize_as_sparse_"}
_STRUCTURAL |= {"sparse_resize_", "sparse_resize_and_clear_"}


def _operator(name):
    packet, _, overload = name.removeprefix("aten::").partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def _run(name, *args, **kwargs):
    op = _operator(name)
    if op.overloadpacket.__name__ in _STRUCTURAL:
        return op.redispatch(_ON_CPU, *args, **kwargs)
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    gpu = next(tensor.device for tensor in tensors if tensor.is_cuda)
    if name.startswith(("aten::_coalesce", "aten::_to_sparse")):  # The result's size is read.
        torch.cuda.current_stream(gpu).synchronize()
    with counting.uncounted():
        host_args, host_kwargs = tree_map_only(torch.Tensor, torch.Tensor.cpu, (args, kwargs))
        result = op(*host_args, **host_kwargs)
        result = tree_map_only(torch.Tensor, lambda tensor: tensor.to(gpu), result)
        if not op._schema.is_mutable:
            return result
        target = kwargs.get("out", args[0])
        if not target.is_sparse:
            target.resize_(result.shape)
        return target.copy_(result)


def register(library):
    for name in torch._C._dispatch_get_registrations_for_dispatch_key("SparseCPU"):
        if name.startswith("aten::"):
            library.impl(name, functools.partial(_run, name), "SparseCUDA")
    for name in ("aten::_to_sparse", "aten::_to_sparse.sparse_dim"):
        library.impl(name, functools.partial(_run, name), "CUDA")
