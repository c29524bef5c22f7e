"""Running a function on the workers of a cluster that has parameter servers."""

import json
import os

import shoal
from tests.support.harness import outcomes
from tests.support.ports import free_port


def on_cluster(workers, fn, ps=2, transport="auto", before=lambda: None, **options):
    """What `fn(strategy)` returned on each worker. Every ps task must exit with code 0."""
    addresses = [f"127.0.0.1:{free_port()}" for _ in range(workers + ps)]
    cluster = {"worker": addresses[:workers], "ps": addresses[workers:]}

    def task():
        rank = int(os.environ["RANK"])
        for name in (
            "RANK",
            "WORLD_SIZE",
            "MASTER_ADDR",
            "MASTER_PORT",
            "TORCHELASTIC_USE_AGENT_STORE",
        ):
            del os.environ[name]
        own = (
            {"type": "worker", "index": rank}
            if rank < workers
            else {"type": "ps", "index": rank - workers}
        )
        os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": own})
        before()
        try:
            strategy = (
                shoal.ParameterServerStrategy(**options) if options else shoal.auto_strategy()
            )
        except SystemExit as exit:
            return exit.code
        try:
            return fn(strategy)
        finally:
            strategy.close()  # A forked process runs no exit handlers.

    results = outcomes(workers + ps, task, transport=transport)
    for result in results:
        if isinstance(result, Exception):
            raise result
    assert results[workers:] == [0] * ps
    return results[:workers]
