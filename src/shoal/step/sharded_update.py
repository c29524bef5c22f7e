"""The update of a sharded model. Its work is divided already, and its memory is scarce."""

from typing import Any, final

from torch import Tensor
from torch.optim import Optimizer

from shoal import compat
from shoal.base.allocator import release_freed_memory
from shoal.compat.sharding import is_shard, laid_out_like
from shoal.state.optimizers import parameters_of
from shoal.step.host.twin import TwinUpdate

# So many bytes of sharded weights are worth giving freed memory back to the system for. That also
# gives back the activations' pages, and to fault those in anew can double a step's time.
TRIM_BYTES = 48 << 20


@final
class ShardedUpdate(TwinUpdate):
    """If the optimizer `is_elementwise`, a twin steps this replica's rows as plain tensors.

    On shards each operator would come to the same, but by way of Python.
    """

    def __init__(self, is_elementwise: bool) -> None:
        self._is_on = is_elementwise
        self._twin: Any = None
        self._rows: dict[Any, Tensor] = {}  # What stands in for each parameter in this step.

    def begin(self, optimizer: Optimizer, is_stale: bool) -> None:
        """Whole state, as from before sharding or from a file, would be right but take memory.

        Only torch's own optimizers are known to hold theirs nowhere else.
        """
        if type(optimizer).__module__.startswith("torch.optim."):
            for parameter, state in optimizer.state.items():
                state.update({name: laid_out_like(parameter, each) for name, each in state.items()})
        if self._is_on:
            self.target(optimizer).__dict__, self._rows = vars(optimizer).copy(), {}
            with compat.without_subclasses():
                self._give_rows(optimizer)

    def _give_rows(self, optimizer: Optimizer) -> None:
        """If any tensor is unusual, the twin is left with the optimizer's own shards and state."""
        states: dict[Any, dict[str, Any]] = {
            p: optimizer.state.get(p, {}) for p in parameters_of(optimizer) if p.grad is not None
        }
        if not all(map(_is_all_in_rows, states, states.values())):
            return
        self._twin.state = {}
        for shard, state in states.items():
            rows = self._rows[shard] = _rows_to_write(shard).detach()
            rows.grad = shard.grad.shard_memory.rows()
            self._twin.state[rows] = {name: _rows_to_write(each) for name, each in state.items()}
        self._twin.param_groups = [
            group | {"params": [self._rows[p] for p in group["params"] if p in states]}
            for group in optimizer.param_groups
        ]

    def finish(self, optimizer: Optimizer) -> None:
        with compat.without_subclasses():
            for shard, rows in self._rows.items():
                for name, value in self._twin.state[rows].items():
                    if not getattr(value, "ndim", 0):
                        optimizer.state[shard][name] = value
                    elif is_shard(held := optimizer.state[shard].get(name)):
                        compat.mark_changed([held])  # These optimizers write their state in place.
                    else:
                        optimizer.state[shard][name] = shard.with_rows(value)
        compat.mark_changed([*self._rows])
        self._twin, self._rows = None, {}
        # Gathered weights come and go, and glibc would keep more than the shards take.
        if sum(each.nbytes for each in parameters_of(optimizer) if each.is_cpu) >= TRIM_BYTES:
            release_freed_memory()

    def stop(self, optimizer: Optimizer) -> None:
        self._is_on, self._rows = False, {}


def _is_all_in_rows(parameter: Any, state: dict[str, Any]) -> bool:
    tensors = parameter, parameter.grad, *(v for v in state.values() if getattr(v, "ndim", 0))
    return all(is_shard(t) and t.is_in_rows and t.dtype == parameter.dtype for t in tensors)


def _rows_to_write(value: Any) -> Any:
    if not is_shard(value):
        return value
    (memory := value.shard_memory).begin_write()
    return memory.rows()
