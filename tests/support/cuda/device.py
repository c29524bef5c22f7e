"""Loading the simulation into this process, and filling in `torch.cuda` above it."""

import ctypes
import os
import types
import uuid
import warnings

import torch

from tests.support.cuda import counting

MULTIPROCESSORS = {}  # By a GPU's number, for a test of GPUs that are not alike.

native = None  # The compiled part, once it is loaded.
_sync_debug_mode = 0


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **identity):
        if identity:
            return super().__new__(cls, **identity)
        return super().__new__(cls, torch.device("cuda", _index(device)), priority=priority)

    def record_event(self, event=None):
        event = Event() if event is None else event
        event.record(self)
        return event

    def wait_event(self, event):
        event.wait(self)

    def wait_stream(self, stream):
        self.wait_event(Stream.record_event(stream))


class Event(torch.Event):
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False, external=False):
        return super().__new__(cls, "cuda", enable_timing=enable_timing, blocking=blocking)

    def record(self, stream=None):
        super().record(_plain(stream or torch.cuda.current_stream()))

    def wait(self, stream=None):
        super().wait(_plain(stream or torch.cuda.current_stream()))


class _Usage(ctypes.Structure):
    _fields_ = [(name, ctypes.c_long) for name in ("now", "peak", "reserved", "peak_reserved")]


def _usage(index):
    native.usage_of.restype = ctypes.POINTER(_Usage)
    return native.usage_of(index).contents


def _memory_stats(index):
    usage = _usage(index)
    return {
        "allocated_bytes": {"all": {"current": usage.now, "peak": usage.peak}},
        "reserved_bytes": {"all": {"current": usage.reserved, "peak": usage.peak_reserved}},
    }


def _reset_peaks(index):
    usage = _usage(index)
    usage.peak, usage.peak_reserved = usage.now, usage.reserved


def _empty_cache():
    for usage in map(_usage, range(torch.cuda.device_count())):
        usage.reserved = usage.now


def _plain(stream):
    return torch.Stream(stream.stream_id, stream.device_index, stream.device_type)


def _index(device):
    return torch.cuda._get_device_index(device, optional=True)


def _current_stream(index):
    stream = torch._C._accelerator_getStream(index)
    return stream.stream_id, stream.device_index, stream.device_type


def _exchange_device(index):
    if index < 0:
        return -1
    torch.cuda._lazy_init()
    before = torch._C._accelerator_getDeviceIndex()
    torch._C._accelerator_setDeviceIndex(index)
    return before


def _set_sync_debug_mode(mode):
    global _sync_debug_mode
    _sync_debug_mode = mode


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.c_char_p)
def _listener(kind, what):
    """A "quiet sync" is one that `set_sync_debug_mode` misses. That mode binds every thread."""
    counting.count("peer_copies" if kind == b"peer copy" else "syncs", what.decode())
    mode = _sync_debug_mode if kind == b"sync" and not counting.is_exempt() else 0
    if mode == 1:
        warnings.warn("called a synchronizing CUDA operation", stacklevel=2)
    return mode == 2


def _new_storage(cls, *args, **options):
    """Torch's constructor has CUDA's branch compiled out."""
    if torch.device(options.get("device") or "cpu").type != "cuda":
        return torch._C.StorageBase.__new__(cls, *args, **options)
    return torch.empty(args or 0, dtype=torch.uint8, **options).untyped_storage()


def _resize_storage(storage, size):
    """So has this method."""
    if storage.device.type != "cuda":
        return torch._C.StorageBase.resize_(storage, size)
    native.resize_storage(ctypes.c_void_p(storage._cdata), ctypes.c_size_t(size))
    return storage


def _properties(number):
    return types.SimpleNamespace(
        name="Simulated GPU",
        uuid=uuid.UUID(int=number),
        major=8,
        minor=0,
        total_memory=1 << 34,
        multi_processor_count=MULTIPROCESSORS.get(number, 1),
    )


def load(library):
    """Give this process the GPUs that `CUDA_VISIBLE_DEVICES` numbers, before its first backward."""
    global native
    visible = [int(each) for each in os.environ["CUDA_VISIBLE_DEVICES"].split(",") if each]
    native = ctypes.CDLL(str(library))
    native.install(len(visible), _listener)
    cuda = torch._C._autograd.DeviceType.CUDA.value
    vars(torch._C).update(
        _cuda_init=lambda: None,
        _cuda_memoryStats=_memory_stats,
        _cuda_resetPeakMemoryStats=_reset_peaks,
        _cuda_emptyCache=_empty_cache,
        _cuda_getDeviceCount=lambda: len(visible),
        _cuda_getDevice=torch._C._accelerator_getDeviceIndex,
        _cuda_setDevice=_exchange_device,
        _cuda_getCurrentStream=_current_stream,
        _cuda_getDefaultStream=lambda index: (0, index, cuda),
        _cuda_getCurrentRawStream=lambda index: _current_stream(index)[0],
        _cuda_setStream=lambda **identity: torch._C._accelerator_setStream(
            torch.Stream(**identity)
        ),
        _cuda_synchronize=lambda: torch._C._accelerator_synchronizeDevice(_index(None)),
        _cuda_canDeviceAccessPeer=lambda device, peer: True,
        _cuda_set_sync_debug_mode=_set_sync_debug_mode,
        _cuda_get_sync_debug_mode=lambda: _sync_debug_mode,
    )
    vars(torch.cuda).update(
        _cudart=object(),  # So CUDA starts at its first use, and makes the calls that were queued.
        _exchange_device=_exchange_device,
        _maybe_exchange_device=lambda index: _exchange_device(index),  # Dynamo tells them apart.
        _get_device_properties=lambda index: _properties(visible[index]),
        _device_count_nvml=lambda: len(visible),
        is_bf16_supported=lambda including_emulation=True: True,
        is_current_stream_capturing=lambda: False,
        Stream=Stream,
        Event=Event,
    )
    torch.UntypedStorage.__new__ = _new_storage
    torch.UntypedStorage.resize_ = _resize_storage
    generators = tuple(torch.Generator(f"cuda:{index}") for index in range(len(visible)))
    for index, generator in enumerate(generators):
        native.set_default_generator(index, ctypes.c_void_p(generator._cdata))
    torch.cuda.default_generators = generators


def on_host(tensor):
    """A dense tensor's memory as a flat CPU tensor. Using it is neither checked nor counted."""
    if not tensor.numel():
        return torch.empty(0, dtype=tensor.dtype, device="cpu")
    memory = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    return torch.frombuffer(memory, dtype=tensor.dtype)
