"""Running a test's function on each member of a bare group."""

from concurrent.futures import ThreadPoolExecutor

from shoal.cluster.deadline import Deadline
from shoal.cluster.job import find_job
from shoal.groups.connect import connect
from shoal.groups.thread_barrier import ThreadBarrier
from shoal.groups.threads import ThreadGroup
from tests.support.harness import outcomes, unless_failed


def attempt_on_group(transport, n, fn, timeout=60, **options):
    """What `fn(group)` returned or raised on each member of a bare group."""

    def member(group):
        try:
            return fn(group)
        except Exception as error:
            return error
        finally:
            group.close()

    if transport == "threads":
        members = [[rank] for rank in range(n)]
        barriers = [ThreadBarrier(n, [Deadline(rank, members, timeout) for rank in range(n)])]
        with ThreadPoolExecutor(n) as pool:
            return list(pool.map(member, [ThreadGroup(rank, n, barriers) for rank in range(n)]))
    return outcomes(n, lambda: member(connect(find_job(), transport, timeout)), **options)


def run_on_group(transport, n, fn):
    return unless_failed(attempt_on_group(transport, n, fn))
