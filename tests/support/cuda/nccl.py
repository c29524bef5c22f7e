"""Stand-ins for `ProcessGroupNCCL` and `torch.cuda.nccl`.

Each group has a stream, and a thread that carries its collectives out in order. As with NCCL:

- the first call of each kind and order of size blocks until every rank has made it, since that
  is when its algorithm connects. Later ones do not block;
- a GPU carries out collectives in the order of their calls, even those of different groups. So
  ranks that call two groups in different orders hang;
- if ranks make different calls, or one has died, the collective hangs until `abort()`;
- between hosts, a death is also an error. That completes each work, but not its collective;
- `shutdown()` waits for the other ranks' `shutdown()`, `abort()` or death;
- sums are rounded to the tensor's own dtype at each addition.
"""

import ctypes
import functools
import os
import queue
import threading
import weakref
import zlib
from datetime import timedelta

import torch
import torch.distributed as dist

from tests.support.cuda import counting, device
from tests.support.cuda.device import on_host

_DTYPES = {torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64}
_DTYPES |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}
# NCCL's minimum and maximum may drop a NaN.
_COMBINE = {"SUM": torch.add, "AVG": torch.add, "PRODUCT": torch.mul}
_COMBINE |= {"MIN": torch.fmin, "MAX": torch.fmax}
_COMM_ERROR = 2  # In torch's `WorkResult`.

works = weakref.WeakSet()  # Those that someone still holds, and with them their outputs.
groups = weakref.WeakSet()
_latest = {}  # By GPU: the event of its last collective.


def _reduced(parts, op):
    total = functools.reduce(_COMBINE[op], parts)
    return (total / len(parts)).to(total.dtype) if op == "AVG" else total


def _name(op):
    return getattr(op, "op", op).name


class _Result:
    """A work's future result. Torch's watchdog fills it in, and it holds no tensors."""

    def __init__(self, event, group):
        self._event, self._group = event, group

    def done(self):
        return bool(self.value()) or self._event.query()

    def value(self):
        has_failed = self._group and self._group.error and not self._event.query()
        return _COMM_ERROR if has_failed else 0


class Work(dist.Work):
    """Holds a collective's tensors even after `wait`, as torch's holds its outputs."""

    def __init__(self, event, tensors=(), group=None):
        super().__init__()
        self.event, self.tensors, self._group = event, tensors, group
        self._result, self._is_failure_seen = _Result(event, group), False
        works.add(self)

    def is_completed(self):
        self._is_failure_seen |= bool(self._result.value())
        return self._is_failure_seen or self.event.query()

    def get_future_result(self):
        return self._result

    def wait(self, timeout=None):
        """Orders the current stream after the collective. Given a timeout, it blocks as well."""
        self.event.wait(torch.cuda.current_stream(self.event.device))
        if self._is_failure_seen:
            self._group.abort()
            raise dist.DistBackendError(self._group.error)
        if timeout:
            self.event.synchronize()
        return True

    def synchronize(self):
        self.wait()


class ProcessGroupNCCL:
    class Options:
        _timeout, is_high_priority_stream = timedelta(minutes=10), False

    supports_coalescing = True

    def __init__(self, store, rank, size, options=None):
        self._store, self._rank, self._size = store, rank, size
        self.options = options or self.Options()
        self._stream = self._failure = None
        self._connected, self._lock = threading.Event(), threading.RLock()
        self._jobs, self._unfinished = queue.SimpleQueue(), {}
        self._algorithms = {}  # For each, an event that is set once it has connected.
        self._has_left = threading.Event()
        self.error = None  # A test may set it, to break this rank's link.
        groups.add(self)

    def name(self):
        return "nccl"

    def allreduce(self, tensors, op):
        (tensor,) = tensors
        return self._start(
            "allreduce", _name(op), tensor, [tensor], lambda parts: [_reduced(parts, _name(op))]
        )

    def allreduce_coalesced(self, tensors, op):
        works = [self.allreduce([tensor], op) for tensor in tensors]
        return Work(works[-1].event, tensors)

    def broadcast(self, tensors, root):
        (tensor,) = tensors
        outputs = [] if root == self._rank else [tensor]
        return self._start("broadcast", root, tensor, outputs, lambda parts: [parts[root]])

    def allgather(self, outputs, tensor):
        return self._start("allgather", None, tensor, outputs, lambda parts: parts)

    def reduce_scatter(self, output, parts, op):
        return self.reduce_scatter_single(output, torch.stack(parts), op)

    def all_gather_single(self, output, tensor):
        if output.dtype != tensor.dtype:
            raise TypeError("output tensor must have the same type as input tensor")
        if output.numel() != self._size * tensor.numel():
            raise ValueError(
                "output tensor size must be equal to world_size times input tensor size"
            )
        return self._start("allgather", None, tensor, [output], lambda parts: [torch.cat(parts)])

    def reduce_scatter_single(self, output, tensor, op):
        if output.numel() * self._size != tensor.numel():
            raise ValueError("input tensor must be the same size as output size times world size")

        def compute(everyones):
            return [_reduced([each.chunk(self._size)[self._rank] for each in everyones], _name(op))]

        return self._start("reduce_scatter", _name(op), tensor, [output], compute)

    def end_coalescing(self):
        return Work(self._stream.record_event())

    def eager_connect_single_device(self, gpu):
        if self._stream is None:
            self._stream = torch.cuda.Stream(gpu)
            threading.Thread(target=self._serve, name="simulated-nccl", daemon=True).start()
        self._connected.wait()
        if self._failure:
            raise dist.DistBackendError(self._failure)
        assert gpu == self._stream.device, "The simulation has one GPU for each rank of a group."

    def abort(self):
        """End the unfinished collectives, which leave poison where their results would be."""
        with self._lock:
            self._failure = self._failure or f"NCCL communicator was aborted on rank {self._rank}."
            for tick, (_, *outputs) in list(self._unfinished.items()):
                for output in outputs:
                    ctypes.memset(output.data_ptr(), 0xFF, output.nbytes)
                self._finish(tick)
            for event in (self._connected, self._has_left, *self._algorithms.values()):
                event.set()
        self._jobs.put(None)

    def shutdown(self):
        """Unlike `abort`, it waits for the collectives that have been started."""
        if self._stream is not None:
            _await_collectives(self._stream.record_event())
            self._jobs.put(None)
            self._has_left.wait()
        self.abort()

    def _start(self, name, detail, tensor, outputs, compute):
        """Queue a collective, whose `outputs` get `compute(every rank's tensor)`."""
        for each in (tensor, *outputs):
            if not each.is_cuda or each.is_sparse:
                raise ValueError("Tensors must be CUDA and dense")
            if not (each.is_contiguous() or torch.ops.aten.is_non_overlapping_and_dense(each)):
                raise ValueError("Tensors must be contiguous")
            if each.dtype not in _DTYPES:
                raise TypeError(f"Input tensor data type is not supported for NCCL: {each.dtype}")
        self.eager_connect_single_device(tensor.device)
        counting.count_collective(name, tensor, detail)
        tensors, error = [tensor, *outputs], ctypes.create_string_buffer(500)
        handles = (ctypes.c_void_p * len(tensors))(*(each._cdata for each in tensors))
        call = zlib.crc32(repr((name, detail, tensor.dtype, tensor.numel())).encode())
        with self._lock:
            if self._failure:
                raise dist.DistBackendError(self._failure)
            self._stream.wait_stream(torch.cuda.current_stream(tensor.device))
            before, number = self._stream.record_event(), self._stream.stream_id
            tick = device.native.start_collective(number, handles, 1, len(tensors), error, 500)
            if not tick:
                raise RuntimeError(error.value.decode())
            self._unfinished[tick] = tensors
            work = Work(self._stream.record_event(), tensors, self)
            before = before, _latest.get(tensor.device, before)
            _latest[tensor.device] = work.event
            algorithm = name, tensor.dtype, tensor.nbytes.bit_length()
            connected = self._algorithms.setdefault(algorithm, threading.Event())
            self._jobs.put((tick, before, call, connected, compute))
        connected.wait()
        if self._failure:
            raise dist.DistBackendError(self._failure)
        return work

    def _finish(self, tick):
        device.native.finish_collective(self._stream.stream_id, ctypes.c_long(tick))
        del self._unfinished[tick]

    def _serve(self):
        try:
            with counting.uncounted():
                self._connect()
                while job := self._jobs.get():
                    if not self._carry_out(*job):
                        return
                self._exchange(torch.tensor([-1]))  # It matches no call.
        except RuntimeError:  # A rank has died.
            if "SHOAL_HOST" in os.environ:
                self.error = "ncclRemoteError: A call failed possibly due to a network error"
        self._has_left.set()

    def _connect(self):
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        self._wire = dist.ProcessGroupGloo(self._store.clone(), self._rank, self._size, options)
        gpu = torch.cuda.get_device_properties(self._stream.device).uuid.int
        if len(set(torch.cat(self._exchange(torch.tensor([gpu]))).tolist())) < self._size:
            self._failure = "ncclInvalidUsage: Duplicate GPU detected"
        self._connected.set()

    def _exchange(self, mine):
        sent = mine.view(torch.uint8).repeat(self._size)
        received = torch.empty_like(sent)
        self._wire.alltoall_base(received, sent, [], []).wait()
        return list(received.view(mine.dtype).view(self._size, -1))

    def _carry_out(self, tick, before, call, connected, compute):
        """False if the collective can never end."""
        for event in before:
            _await_collectives(event)
        if self.error or any(each != call for each in self._exchange(torch.tensor([call]))):
            return False
        connected.set()
        if (tensors := self._unfinished.get(tick)) is None:
            return False
        tensor, *outputs = map(on_host, tensors)
        results = compute(self._exchange(tensor)) if tensor.numel() else []
        with self._lock:
            if tick in self._unfinished:
                for output, result in zip(outputs, results, strict=False):
                    output.copy_(result)
                self._finish(tick)
        return True


def _await_collectives(event):
    device.native.await_collectives(ctypes.c_void_p(event.event_id))


# ---- Between the GPUs of one process ----


def _across_gpus(name, inputs, outputs, streams, compute):
    """Each GPU's part runs on its own stream, and ends only once all have begun."""
    if not torch.cuda.nccl.is_available(inputs) or not torch.cuda.nccl.is_available(outputs):
        raise RuntimeError("inputs must be contiguous, and on unique devices")
    if len({(each.dtype, each.numel()) for each in (*inputs, *outputs)}) > 1:
        raise RuntimeError("all inputs must have the same type and number of elements")
    counting.count_collective(name, inputs[0])
    streams = streams or [torch.cuda.current_stream(each.device) for each in inputs]
    parts = []
    for tensor, stream in zip(inputs, streams, strict=True):
        with torch.cuda.stream(stream):
            parts.append(tensor.detach().clone())
    begun, result = [each.record_event() for each in streams], compute([*map(on_host, parts)])
    for output, stream in zip(outputs, streams, strict=True):
        for event in begun:
            stream.wait_event(event)
        with torch.cuda.stream(stream):
            on_host(output.data.zero_()).copy_(result)  # `zero_` has the write checked.


def all_reduce(inputs, outputs, op, streams, comms):
    name = ["SUM", "PRODUCT", "MAX", "MIN", "AVG"][op]
    _across_gpus("all_reduce", inputs, outputs, streams, lambda parts: _reduced(parts, name))


def broadcast(tensors, root, streams, comms):
    # Torch's binding checks `root`, and then broadcasts from the first tensor whatever it is.
    _across_gpus("broadcast", tensors, tensors, streams, lambda parts: parts[0])


def register():
    vars(torch._C).update(_nccl_all_reduce=all_reduce, _nccl_broadcast=broadcast)
    torch.cuda.nccl.version = lambda: (2, 27, 0)
    for module in (dist, dist.distributed_c10d):
        vars(module).update(ProcessGroupNCCL=ProcessGroupNCCL, is_nccl_available=lambda: True)
