"""A pytest plugin for tests of libraries that take seconds to import, such as Transformers.

One process imports them and runs each such test's body. The body's jobs are forked from it.
"""

import contextlib
import functools
import gc
import importlib
import inspect
import multiprocessing
import pickle
import tempfile
import traceback

import cloudpickle
import pytest
import torch

from tests.support import harness

_LIBRARIES = ("peft", "torchmetrics", "shoal.integrations.transformers", "shoal.sharding.unit")


def served(body):
    """Make a test of `body`, which runs in a folder of its own, and takes no fixtures."""
    names = list(inspect.signature(body).parameters)

    def test(server, tmp_path, request):
        options = {name: request.getfixturevalue(name) for name in names}
        server.send((tmp_path, cloudpickle.dumps(functools.partial(body, **options))))
        folder = failure = None
        while folder != tmp_path:  # A test that timed out has left its answer.
            folder, failure = server.recv()
        if failure:
            pytest.fail(failure, pytrace=False)

    return pytest.mark.slow(pytest.mark.usefixtures(*names)(test) if names else test)


@pytest.fixture(scope="session")
def server():
    ours, theirs = multiprocessing.Pipe()
    process = harness._context.Process(target=_serve, args=(theirs,))
    process.start()
    theirs.close()
    yield ours
    process.kill()
    process.join()
    ours.close()


def _serve(pipe):
    torch.set_num_threads(1)
    _import_libraries()
    gc.freeze()  # Collections need not visit all that again.
    harness._context = multiprocessing.get_context("fork")
    for folder, call in iter(pipe.recv, None):
        try:
            with contextlib.chdir(folder):
                pickle.loads(call)()
        except BaseException:
            pipe.send((folder, traceback.format_exc()))
        else:
            pipe.send((folder, None))


def _import_libraries():
    import transformers

    for name in _LIBRARIES:
        importlib.import_module(name)
    config = transformers.GPT2Config(vocab_size=2, n_embd=2, n_layer=1, n_head=1)
    with tempfile.TemporaryDirectory() as folder:  # This imports the rest.
        transformers.GPT2LMHeadModel(config).save_pretrained(folder)
