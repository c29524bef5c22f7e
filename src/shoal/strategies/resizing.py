"""The work behind `strategy.resize`: refusing what cannot be done, while training can go on."""

from shoal.base.arguments import require_whole_number
from shoal.base.errors import MismatchError, ShoalError, contrast
from shoal.cluster.mailbox import Mailbox
from shoal.groups.calls import named
from shoal.groups.messages import all_gather_json
from shoal.strategies.local import LocalReplicas

_GOES_ON = "The job goes on at its present size."


def request(local: LocalReplicas, replicas: int) -> None:
    """Have the job's checkpointers end this generation of workers, at their next `save`."""
    local.require_whole_process("resize")
    replicas = require_whole_number("The number of replicas", replicas, 1)
    mine = [replicas, _obstacle(local, replicas)]
    sizes, obstacles = zip(*all_gather_json(local.workers, named("resize()"), mine), strict=True)
    if len(set(sizes)) > 1:
        raise MismatchError(
            f"Replicas asked for different sizes: {contrast(sizes)}. Work the size out from values "
            f"that all share, or `strategy.broadcast` the chief's. {_GOES_ON}"
        )
    is_change = replicas != local.context.size
    if is_change and (obstacle := max(obstacles)):
        raise ShoalError(f"The job cannot resize to {replicas}: {obstacle}. {_GOES_ON}")
    if mailbox := Mailbox.of_launcher():  # Now, so that a death before the save does not undo it.
        mailbox.tell_next_size(local.workers.rank, replicas if is_change else 0)
    for checkpointer in local.checkpointers:
        checkpointer._resize_to(replicas if is_change else None)


def _obstacle(local: LocalReplicas, replicas: int) -> str:
    if (mailbox := Mailbox.of_launcher()) is None:
        return "only Shoal's own launcher can start more workers. Start it with `shoal run`"
    if local.count > 1:
        return "this process holds several replicas. Give each a process, with `auto_strategy()`"
    if (slots := mailbox.slots()) is not None and replicas > slots:
        return f"its hosts have {slots} slots. Ask for at most {slots}, or list more in --hosts"
    if not any(checkpointer._is_resumed_from for checkpointer in local.checkpointers):
        return (
            "the script starts again, and has no Checkpointer to resume from. Make one, begin with "
            "`step = checkpointer.restore()`, and call `checkpointer.save(step)` after every step"
        )
    return ""
