"""Running a test's function on several replicas.

Processes are forked from a server that has already imported torch, so a job starts in milliseconds
and every test still gets fresh ones. Only Shoal's public interface is used, so that `tests/release`
can run on an earlier release.
"""

import gc
import multiprocessing
import os
import pickle
import re
import socket
import subprocess
import sys
import textwrap
import time
import traceback
import warnings
from contextlib import contextmanager
from multiprocessing import forkserver
from multiprocessing.connection import wait
from pathlib import Path

import cloudpickle
import torch
import torch.distributed as dist

import shoal

ROOT = Path(__file__).parents[2]
DEADLINE = 150

# What the shell may say of a job or of its network, which no test has asked for.
_SHELLS_SETTINGS = re.compile(
    r"(LOCAL_|GROUP_)?(RANK|WORLD_SIZE)$|TF_CONFIG|SM_HOSTS|PE_HOSTFILE|KUBERNETES_SERVICE_HOST"
    r"|(GLOO|MASTER|TORCHELASTIC|PET|OMPI_COMM|MV2_COMM|PMIX?|PALS|JSM|FLUX|PBS|LSB|AWS_BATCH)_"
    r"|SLURM_(?!CONF)|SHOAL_(TIMEOUT|GRACE|TRANSPORT|HOST|SEED|MAX_LOST|TRAIN_ALONE)$"
)

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        *("torch", "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor"),
        *("shoal", "shoal.cli", "pytest", "hypothesis.strategies", "cloudpickle"),
        # Nearly every job would import these as it goes. Any that is absent is passed over.
        *("sqlite3", "tokenizers", "safetensors.numpy", "encodings.idna", "numpy.ctypeslib"),
        *("torch.profiler._cupti_monitor", "torch._subclasses.schema_check_mode"),
        "shoal.sharding.traffic",
    ]
)


class Died(Exception):
    pass


def _child(pipe, environment, call):
    gc.freeze()  # A full collection would visit, and so copy, every object of torch's modules.
    os.environ.update(environment)
    rank = environment["RANK"]
    del environment  # A checkpointer would take it for the script's data, and its port differs.
    torch.set_num_threads(1)
    if hasattr(shoal, "ShoalWarning"):  # The first release has none.
        warnings.simplefilter("error", shoal.ShoalWarning)
    # Loader workers are forked, as they would be in a script.
    multiprocessing.set_start_method("fork", force=True)
    try:
        outcome = pickle.loads(call)()
    except BaseException as error:
        error.add_note(f"On replica {rank}:\n{traceback.format_exc()}")
        outcome = error if isinstance(error, Exception) else AssertionError(*error.__notes__)
    pipe.send_bytes(cloudpickle.dumps(outcome))


def _loopback_store():
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    return dist.TCPStore(
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def start_shared_services():
    """Open now what stays open from its first use on, so that no test is blamed for it."""
    for name in [*filter(_SHELLS_SETTINGS.match, os.environ)]:  # Before the server inherits them.
        del os.environ[name]
    forkserver.ensure_running()
    _loopback_store()  # Its event loop keeps a pipe for signals.


def outcomes(n, fn, *, transport="auto", timeout=60, wait_for=None, env=None):
    """What `fn()` returned or raised in each of `n` processes that form a job."""
    store = _loopback_store()
    job = {
        "WORLD_SIZE": str(n),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "GLOO_SOCKET_IFNAME": "lo",
        "CUDA_VISIBLE_DEVICES": "",
        "SHOAL_TRANSPORT": transport,
        "SHOAL_TIMEOUT": str(timeout),
    }
    call, processes, pipes, results = cloudpickle.dumps(fn), [], {}, [None] * n
    try:
        for rank in range(n):
            ours, theirs = _context.Pipe(duplex=False)
            environment = job | {"RANK": str(rank)} | (env(rank) if env else {})
            processes.append(_context.Process(target=_child, args=(theirs, environment, call)))
            processes[-1].start()
            theirs.close()
            if wait_for is None or rank in wait_for:
                pipes[ours] = rank
        deadline = time.monotonic() + DEADLINE
        while pipes:
            ready = wait(list(pipes), deadline - time.monotonic())
            assert ready, f"replicas {list(pipes.values())} never finished"
            for pipe in ready:
                with pipe:
                    try:
                        results[pipes[pipe]] = pickle.loads(pipe.recv_bytes())
                    except EOFError:
                        results[pipes[pipe]] = Died()
                del pipes[pipe]
        return results
    finally:
        for process in processes:
            process.kill()
            process.join()


def unless_failed(results):
    errors = [result for result in results if isinstance(result, Exception)]
    if errors:
        raise min(errors, key=lambda error: isinstance(error, shoal.ReplicaLostError))
    return results


def attempt(n, fn, *args, **options):
    """What `fn(strategy, *args)` returned or raised on each replica."""
    return outcomes(n, lambda: fn(shoal.auto_strategy(), *args), **options)


def run(n, fn, *args, **options):
    """What `fn(strategy, *args)` returned on each replica. Raises what went wrong first."""
    return unless_failed(attempt(n, fn, *args, **options))


@contextmanager
def case(name):
    """Say which of a job's many cases an error belongs to."""
    try:
        yield
    except BaseException as error:
        error.add_note(f"In the case {name!r}.")
        raise


def assert_all_raised(results, kind, *phrases):
    for result in results:
        assert isinstance(result, kind), repr(result)
        for phrase in phrases:
            assert phrase in str(result)


def script(folder, text, name="train.py"):
    path = folder / name
    path.write_text(textwrap.dedent(text))
    return path


def command(*words):
    return [sys.executable, "-m", *map(str, words)]


def execute(*words, env=None, warns=False, **options):
    """Run `python -m words...` to its end. Unless it `warns`, a `ShoalWarning` fails the test."""
    environment = {k: v for k, v in os.environ.items() if k != "OMP_NUM_THREADS"} | (env or {})
    done = subprocess.run(
        command(*words),
        env=environment,
        capture_output=True,
        text=True,
        timeout=DEADLINE,
        **options,
    )
    assert warns or "ShoalWarning" not in done.stderr, done.stderr
    return done
