"""FSDP2's all-gather and reduce-scatter, on its streams. They are private, and slow to import.

`fully_shard` itself is not used: it replaces parameters, hides their gradients from autograd, and
frees gathered weights that the user's code may still hold.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.fsdp._fully_shard import _fsdp_collectives
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPCommContext

from shoal.base.allocator import transient

_fsdp: Any = _fsdp_collectives


class _Parameter:
    """What those functions ask of an `FSDPParam`, for one exchange."""

    fsdp_placement = SimpleNamespace(dim=0)
    param_dtype, offload_to_cpu = None, False

    def __init__(self, shape: torch.Size, rows: Tensor, replicas: int) -> None:
        self.shape, self.dtype, self._rows = shape, rows.dtype, rows
        self.padded = -(-shape[0] // replicas) * shape[1:].numel()
        self.sharded_size, self.contiguous_sharded_stride = rows.shape, rows.stride()
        self.sharded_param = SimpleNamespace(grad=None)
        self.all_gather_outputs: list[Tensor] = []

    @property
    def all_gather_inputs(self) -> list[Tensor]:
        flat = self._rows.view(-1)
        missing = self.padded - len(flat)
        return [torch.cat([flat, flat.new_zeros(missing)]) if missing else flat]

    def init_all_gather_outputs(self, *_: Any) -> None:
        """`end_gather` has made them."""

    alloc_all_gather_outputs = init_all_gather_outputs

    def to_sharded_dtensor(self, rows: Tensor) -> Tensor:
        return rows


class Gathering(NamedTuple):
    """An all-gather that has begun."""

    parameters: list[_Parameter]
    result: Any


class Exchanges:
    """On a GPU they overlap with computing, and wait for events just as `FSDPParamGroup` does."""

    def __init__(self, rank: int, replicas: int, device: torch.device) -> None:
        self._group = SimpleNamespace(rank=lambda: rank, size=lambda: replicas)
        self._replicas, self._device, is_cuda = replicas, device, device.type == "cuda"
        # FSDP takes the current GPU for its own, but in a new thread that is GPU 0.
        self._on_device: Any = partial(torch.cuda.device, device) if is_cuda else nullcontext
        self._context = FSDPCommContext()
        with self._on_device():
            self._context.lazy_init(device)
        module: Any = self._context.device_handle
        self._current_stream = partial(module.current_stream, device)
        self._streams = self._context.all_gather_copy_in_stream, self._context.all_gather_stream
        # The latest buffers, each with the event after which the other stream is done with it.
        self._gathered: tuple[Any, Any] | None = None
        self._reduced: tuple[Any, Any] | None = None

    def wait_for_writes(self) -> None:
        """Later all-gathers see what the current stream has been given so far."""
        for stream in self._streams:
            stream.wait_stream(self._current_stream())

    def begin_gather(
        self, shapes: Sequence[torch.Size], rows: Sequence[Tensor], collective: Any
    ) -> Gathering:
        parameters = self._parameters(shapes, rows)
        with self._on_device():
            result = _fsdp.foreach_all_gather(
                parameters, self._group, False, *self._streams, self._device, collective
            )
        return Gathering(parameters, result)

    def end_gather(self, gathering: Gathering) -> list[Tensor]:
        """The whole tensors, each in memory of its own."""
        self._free_gathered()
        wanted = [(each.padded * self._replicas, each.dtype) for each in gathering.parameters]
        for each, output in zip(gathering.parameters, transient(wanted, self._device), strict=True):
            each.all_gather_outputs = [output]
        with self._on_device():
            _fsdp.foreach_all_gather_copy_out(gathering.result, gathering.parameters, self._group)
        if self._device.type != "cpu":
            self._gathered = gathering.result, self._current_stream().record_event()
        return [
            each.all_gather_outputs[0][: each.shape.numel()].view(each.shape).detach()
            for each in gathering.parameters
        ]

    def reduce(
        self, grads: Sequence[Tensor], like: Sequence[Tensor], collective: Any
    ) -> tuple[list[Tensor], Callable[[], None]]:
        """This replica's rows of each mean; and what to call before they are read.

        The `grads` have one dtype. `like` has tensors of the shapes of those rows. This runs in a
        backward, where autograd has made their GPU current.
        """
        self._free_reduced()
        parameters = self._parameters([grad.shape for grad in grads], like)
        buffer, _, _, done, *_ = _fsdp.foreach_reduce(
            *(parameters, [*grads], self._group, self._context.reduce_scatter_stream, collective),
            orig_dtype=None,
            reduce_dtype=None,
            device=self._device,
            gradient_divide_factor=None,
            all_reduce_group=None,
            all_reduce_stream=None,
            all_reduce_grads=True,
            partial_reduce_output=None,
            all_reduce_hook=None,
        )
        if self._device.type != "cpu":
            self._reduced = buffer, done
        stream, rows = self._current_stream, [each.sharded_param.grad for each in parameters]
        return rows, lambda: stream().wait_event(done)

    def settle(self) -> None:
        """Free the buffers that are kept for overlapping."""
        self._free_gathered()
        self._free_reduced()

    def _parameters(self, shapes: Sequence[torch.Size], rows: Sequence[Tensor]) -> list[_Parameter]:
        return [_Parameter(*pair, self._replicas) for pair in zip(shapes, rows, strict=True)]

    def _free_gathered(self) -> None:
        if self._gathered is not None:
            for stream in self._streams:
                stream.wait_event(self._gathered[1])
            self._gathered = None

    def _free_reduced(self) -> None:
        if self._reduced is not None:
            self._current_stream().wait_event(self._reduced[1])
            self._reduced = None
