"""Routing a `ProcessGroup`'s calls on CUDA tensors, and counting the rounds that block the host.

Torch takes only backends written in C++, so the routing wraps `ProcessGroup`'s Python methods.
What calls them from C++, as DDP does, cannot run on the simulation.
"""

import weakref

import torch
import torch.distributed as dist

from shoal.base.nests import map_tensors, tensors_in
from shoal.groups.mesh import Mesh
from shoal.groups.shared import SharedMemoryGroup
from tests.support.cuda import counting
from tests.support.cuda.nccl import ProcessGroupNCCL, Work

_nccl = weakref.WeakKeyDictionary()  # By process group.
_waited_for = weakref.WeakSet()


def _listed(tensors):
    return [tensors] if isinstance(tensors, torch.Tensor) else tensors


def _op(op):
    return getattr(op, "reduceOp", op)


def _allreduce(nccl, tensors, op=dist.ReduceOp.SUM, timeout=None):
    return nccl.allreduce(_listed(tensors), _op(op))


def _allreduce_coalesced(nccl, tensors, op=dist.ReduceOp.SUM):
    return nccl.allreduce_coalesced(tensors, _op(op))


def _broadcast(nccl, tensors, root=0, timeout=None):
    return nccl.broadcast(_listed(tensors), getattr(root, "rootRank", root))


def _allgather(nccl, outputs, tensors, options=None):
    return nccl.allgather(tensors_in(outputs), *_listed(tensors))


def _reduce_scatter(nccl, output, parts, op=dist.ReduceOp.SUM):
    return nccl.reduce_scatter(output, parts, _op(op))


def _all_gather_single(nccl, output, tensor, options=None):
    return nccl.all_gather_single(output, tensor)


def _reduce_scatter_single(nccl, output, tensor, op=dist.ReduceOp.SUM):
    return nccl.reduce_scatter_single(output, tensor, _op(op))


_COLLECTIVES = {
    "allreduce": _allreduce,
    "allreduce_coalesced": _allreduce_coalesced,
    "broadcast": _broadcast,
    "allgather": _allgather,
    "reduce_scatter": _reduce_scatter,
    "_reduce_scatter_base": _reduce_scatter_single,
    "_allgather_base": _all_gather_single,
    "all_gather_single": _all_gather_single,
}


def _wrap(owner, name, wrapper):
    """Replace a method by `wrapper(original, self, ...)`, if this torch has it."""
    if original := getattr(owner, name, None):
        setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))


def _routed(on_nccl):
    def call(original, group, *args, **kwargs):
        tensors = [tensor for tensor in tensors_in(args) if tensor.is_cuda]
        if not tensors:
            return original(group, *args, **kwargs)
        if group not in _nccl:
            return _through_gloo(original, group, args, kwargs, tensors)
        options = [*args, *kwargs.values()]
        work = on_nccl(_nccl[group], *options)
        if getattr(options[-1], "asyncOp", True):
            return work
        work.wait()  # Torch runs such a call on the current stream, and returns no work.

    return call


def _through_gloo(original, group, args, kwargs, tensors):
    """Gloo copies CUDA tensors to the host and back."""
    with counting.uncounted():
        staged = {id(tensor): tensor.cpu() for tensor in tensors}
    original(group, *map_tensors(lambda tensor: staged[id(tensor)], args), **kwargs).wait()
    with counting.uncounted():
        for tensor in tensors:
            tensor.data.copy_(staged[id(tensor)])
    return Work(torch.cuda.current_stream(tensors[0].device).record_event())


def _register_backend(original, group, device, kind, backend=None):
    if isinstance(backend, ProcessGroupNCCL):
        _nccl[group] = backend
    else:
        original(group, device, kind, backend)


def _on_gpu(on_nccl):
    def call(original, group, device):
        uses_nccl = device.type == "cuda" and group in _nccl
        return on_nccl(_nccl[group]) if uses_nccl else original(group, device)

    return call


def _on_both(name):
    def call(original, group):
        if group in _nccl:
            getattr(_nccl[group], name)()
        original(group)

    return call


def _wait(original, work, *args, **kwargs):
    if work not in _waited_for:
        _waited_for.add(work)
        counting.count("host_rounds", "Gloo")
    return original(work, *args, **kwargs)


def _round(what):
    def call(original, *args, **kwargs):
        counting.count("host_rounds", what)
        return original(*args, **kwargs)

    return call


def register():
    group = dist.ProcessGroup
    for name, on_nccl in _COLLECTIVES.items():
        _wrap(group, name, _routed(on_nccl))
    _wrap(group, "_register_backend", _register_backend)
    _wrap(group, "_get_backend", _on_gpu(lambda nccl: nccl))
    _wrap(group, "_start_coalescing", _on_gpu(lambda nccl: None))
    _wrap(group, "_end_coalescing", _on_gpu(ProcessGroupNCCL.end_coalescing))
    for name in ("abort", "shutdown"):
        _wrap(group, name, _on_both(name))
    _wrap(dist.Work, "wait", _wait)
    for name in ("_all_gather_bytes", "_reduce", "_broadcast_many"):
        _wrap(SharedMemoryGroup, name, _round("shared memory"))
    _wrap(Mesh, "all_gather", _round("direct exchange"))
