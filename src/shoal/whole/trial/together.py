"""Holding a trial on every replica, with one outcome."""

import json
from collections.abc import Callable

from shoal.groups.calls import named
from shoal.groups.messages import all_gather_json
from shoal.whole.context import Context
from shoal.whole.plan import Plan
from shoal.whole.trial.refusals import REFUSALS, NotRowWise

_SAME_FOR_ALL = "inputs", "outputs", "written", "draws", "results", "ragged_draws"
_STRICTER_IF_HIGHER = "least_rows has_own_stream has_dynamic_shapes goes_by_shape loose_ends"


def try_together(context: Context, name: str, judge: Callable[[], Plan]) -> Plan:
    """The strictest of the replicas' plans for a module. If any refuses, all raise `NotRowWise`."""
    scope, context.scope = context.scope, "trial"
    try:
        plan = judge()
        mine = plan._asdict() | {"divisions": ()}
        mine["same"] = repr([mine.pop(field) for field in _SAME_FOR_ALL])
    except NotRowWise as refusal:
        mine = {"refusal": [type(refusal).__name__, str(refusal), vars(refusal)]}
    finally:
        context.scope = scope
    trying = named(f"trying whether {name} is row-wise, as when it has changed")
    everyone = all_gather_json(context.replica.group, trying, mine)
    for kind, reason, flags in (each["refusal"] for each in everyone if "refusal" in each):
        raise REFUSALS[kind](reason, **flags)
    if len({each["same"] for each in everyone}) > 1:
        raise NotRowWise("returns other things for other rows", on_any_axis=True)
    conditions = {json.dumps(one): one for each in everyone for one in each["conditions"]}
    strictest = {key: max(each[key] for each in everyone) for key in _STRICTER_IF_HIGHER.split()}
    return plan._replace(conditions=tuple(conditions.values()), **strictest)
