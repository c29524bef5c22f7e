"""Scoring each completion once, and giving every replica the same rewards.

A reward function may compare all the completions, keep state or draw at random, and nobody can tell
by looking. So the chief calls it, just as one process would, unless it is vouched for `by_group`.
TRL's own need no such word, as they score each completion by itself.
"""

import asyncio
import inspect
import json
from functools import partial
from math import gcd
from typing import Any, final

from torch import nn

from shoal import compat
from shoal.base.errors import ShoalError
from shoal.data.splitting import share_of
from shoal.groups.calls import named
from shoal.groups.messages import broadcast_value
from shoal.state.streams import Streams
from shoal.whole.model import DistributedModel

_SCORING = named("scoring completions")


@final
class by_group(partial[Any]):
    """Vouch for a reward function, as in `reward_funcs=by_group(judge)`, to divide its work.

    Each replica then gives it some prompts' whole groups of completions. You claim that a reward
    depends on its own group alone: not on the rest of the batch, earlier calls or random draws.
    """


@final
class RewardFunctions:
    """It stands in for a trainer's. Reward models stay, as they are distributed like any model."""

    def __init__(self, trainer: Any) -> None:
        given = dict(enumerate(trainer.reward_funcs))
        self._trainer = trainer
        self._functions = {i: each for i, each in given.items() if not isinstance(each, nn.Module)}
        stand_ins = {index: partial(self._rewards_of, index) for index in self._functions}
        trainer.reward_funcs = [*(given | stand_ins).values()]

    def _rewards_of(self, index: int, /, **given: Any) -> list[float | None]:
        """All get the same arguments, so the first call scores for all, and awaits them at once."""
        if index == min(self._functions):
            self._shares = self._score_together(given)
        shares = [each[str(index)] for each in self._shares if str(index) in each]
        unit = gcd(*(len(share["rewards"]) for share in shares))
        for share in shares:
            for column, values in share["columns"]:
                given["log_extra"](column, values)
            for name, values in share["metrics"].items():
                # TRL takes their mean, in which a value for a whole share must count by its size.
                for value in values * (len(share["rewards"]) // unit if len(values) == 1 else 1):
                    given["log_metric"](name, value)
        return [reward for share in shares for reward in share["rewards"]]

    def _score_together(self, given: dict[str, Any]) -> list[dict[str, Any]]:
        """Each replica's shares, by function. If a function raises on any replica, all raise."""
        model: Any = compat.hooks.attached(self._trainer.model, DistributedModel)
        group, device = model.context.replica.group, model.context.replica.device
        streams = Streams.of_process([device])
        try:
            with model.context.alone():
                own, drawn = self._score(given, group.rank, group.size), streams.get_state()
        except Exception as error:
            group.all_gather_bytes(_SCORING, json.dumps(repr(error)).encode())
            raise
        texts = group.all_gather_bytes(_SCORING, json.dumps(own, default=str).encode())
        for rank, outcome in enumerate(shares := [*map(json.loads, texts)]):
            if isinstance(outcome, str):
                raise ShoalError(f"A reward function raised {outcome} on replica {rank}.")
        streams.set_state(broadcast_value(group, _SCORING, drawn, 0, device))
        return shares

    def _score(self, given: dict[str, Any], rank: int, replicas: int) -> dict[int, Any]:
        trainer, shares = self._trainer, dict[int, Any]()
        size = trainer.num_generations if trainer.model.training else trainer.num_generations_eval
        groups = share_of(len(given["prompts"]) // size, replicas, rank)
        rows = slice(groups.start * size, groups.stop * size)
        part = {name: each[rows] if type(each) is list else each for name, each in given.items()}
        for index, function in self._functions.items():
            is_trls = str(getattr(function, "__module__", "")).startswith("trl.rewards")
            is_divided = is_trls or isinstance(function, by_group)
            if part["prompts"] if is_divided else rank == 0:
                shares[index] = _call(function, part if is_divided else given, is_chief=rank == 0)
        for_loop = asyncio.run_coroutine_threadsafe
        waiting = [each for each in shares.values() if inspect.iscoroutine(each["rewards"])]
        futures = [for_loop(each["rewards"], trainer.async_loop) for each in waiting]
        for share, future in zip(waiting, futures, strict=True):
            share["rewards"] = future.result()
        for share in shares.values():
            share["rewards"] = [None if x is None else float(x) for x in share["rewards"]]
        return shares


def _call(function: Any, given: dict[str, Any], is_chief: bool) -> dict[str, Any]:
    """What it returns and logs. Only the chief shows columns, so its own need not be sent."""
    columns, metrics = list[Any](), dict[str, list[float]]()
    logs: Any = {
        "log_metric": lambda name, value: metrics.setdefault(name, []).append(float(value))
    }
    if not is_chief:
        logs["log_extra"] = lambda column, values: columns.append((column, [*values]))
    return {"rewards": function(**given | logs), "columns": columns, "metrics": metrics}
