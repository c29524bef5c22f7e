"""All the state that a checkpointer finds by itself, as entries beside those that were named."""

import ast
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from types import FrameType
from typing import Any, final

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from shoal.base.errors import CheckpointError
from shoal.base.refusals import refuse
from shoal.checkpoint.entries import Entry, in_loading_order
from shoal.checkpoint.entries.accumulation import Accumulation
from shoal.checkpoint.entries.entry import About, Frozen, refuse_differing
from shoal.checkpoint.entries.prepared import GradientsEntry, ModelEntry
from shoal.checkpoint.group import CheckpointGroup
from shoal.checkpoint.script import variables
from shoal.checkpoint.script.changes import fingerprint
from shoal.checkpoint.script.counters import Counters
from shoal.checkpoint.script.flags import Flags
from shoal.checkpoint.script.found import Found
from shoal.checkpoint.script.loaders import Loaders
from shoal.checkpoint.script.loops import JobStart, Loop
from shoal.checkpoint.script.steering import changed_in_place
from shoal.checkpoint.script.tail import TailWatch
from shoal.checkpoint.script.values import (
    NO_VALUES,
    Values,
    for_another_size,
    has_updated_hyperparameters,
)
from shoal.compat.hooks import takes_step_hooks
from shoal.state.optimizers import steps
from shoal.state.streams import State, Streams
from shoal.strategies import seed
from shoal.strategies.local import LocalReplicas
from shoal.tensors.digests import digest

_PASS_BYTES = 40_000  # About what the record of a pass takes.
_STEPPED_AT_THE_TOP = (
    "The checkpoint was saved in mid-epoch, and a scheduler or a rate has been stepped since "
    "`restore()`, so it would be a step ahead. Step it after the batch loop, and not before."
)


@final
class Script:
    """The script's part of a checkpointer that can resume training.

    Args:
        entries: Those of the named objects. This adds to the list, in place.
        named: The objects that this or another checkpointer restores.
    """

    def __init__(
        self, entries: list[Entry], local: LocalReplicas, named: Callable[[], list[Any]]
    ) -> None:
        self.companions: list[str] = []  # The folders of checkpointers that save the same steps.
        self.is_in_loop = False  # Whether the latest `save` was, so that another may follow.
        self._entries, self._local, self._named = entries, local, named
        # Its parts refer to it weakly, so that a dropped checkpointer lets go of the model at once.
        proxy: Script = weakref.proxy(self)
        self._own = [*entries, _ScriptEntry("shoal-script", proxy, local)]
        self.tails = TailWatch(lambda: proxy._found.fingerprint_with(entries))
        self._job_start = JobStart(frame := variables.calling_frame())
        self._counters, self._values = Counters(), Values(self._job_start, local.workers.rank)
        self._schedules: list[tuple[LRScheduler, int]] = []  # Each one's count, as restored.
        self._restored_settings = 0
        self._found = Found(local, named)
        self._loaders = Loaders(lambda: proxy._loops_here(), partial(Script._on_resuming, proxy))
        weakref.finalize(self, self._loaders.close)  # Or it could outlast the proxy, in a cycle.
        self._accumulations: dict[Optimizer, Accumulation] = {}
        self._stepped = weakref.WeakSet[Optimizer]()
        # For each loop, the id of the first optimizer to step in it, and where in a turn it did.
        self._first_steps: dict[ast.AST, tuple[int, list[int]]] = {}
        self._opener: int | None = None  # That id, if the step comes before the latest `save`.
        self._thread = threading.get_ident()
        self._has_stepped = False  # Since this was made, or the last restore.
        self._must_go_on = False  # Whether the loop has yet to show that it does, after a restore.
        self._streams = Streams.of_process(local.context.devices)
        self._restored_streams: State | None = None  # Until the loop is under way.
        self._start(frame)
        # Only a script that leaves a stream unseeded can build other data when it starts again.
        self._data = self._found.digest_data(frame) if seed.of_job().start else {}
        steps.watchers.add(self)
        steps.start()

    def close(self) -> None:
        steps.watchers.discard(self)
        self._loaders.close()
        self._values.stop()

    # ---- Restoring ----

    def before_restore(self) -> list[Entry]:
        """The entries to restore, of which the optional ones count if the checkpoint has them."""
        self.tails.cancel()
        self._values.stop()
        self._start(variables.calling_frame())
        return in_loading_order([*self._own, *self._found.candidates()])

    def after_restore(self, restored: Sequence[Entry], step: int) -> None:
        self._found.note_restored(restored)
        self._update_entries()
        self._has_stepped, self._must_go_on = False, step > 0 or self._counters.is_one_short
        self._restored_streams = self._streams.get_state()
        things = [entry.thing for entry in restored]
        self._schedules = [(s, s.last_epoch) for s in things if isinstance(s, LRScheduler)]
        self._restored_settings = self._digest_settings()
        self._values.follow(variables.calling_frame(), step)

    def _start(self, frame: FrameType) -> None:
        self._loaders.add_all(self._found.look(frame, is_early=not self._has_stepped))
        self._update_entries()
        trains = any(entry.kind == "optimizer" for entry in self._own)
        if not self._has_stepped:
            self._flags = Flags([e for e in self._own if trains and isinstance(e, ModelEntry)])

    def _on_resuming(self, is_spent: bool, draws_as_plain: bool) -> bool:
        loops, streams = self._loops_here(), self._restored_streams
        has_passed = is_spent and self._must_go_on and self._counters.has_passed_its_epoch(loops)
        if self._must_go_on and not self._counters.is_in_turn(loops):
            self._counters.require_onward(loops)
            is_ahead = not is_spent and any(s.last_epoch > then for s, then in self._schedules)
            is_changed = not has_passed and self._digest_settings() != self._restored_settings
            if is_ahead or (is_changed and any(map(has_updated_hyperparameters, loops))):
                refuse("restarted_loop", _STEPPED_AT_THE_TOP, CheckpointError)
        # Nothing drew between the save and the next batch. But since the restore the script has
        # run its earlier lines again, which may evaluate, or look at a batch.
        if streams and draws_as_plain and not self._counters.is_in_turn(loops):
            self._streams.set_state(streams)
        if is_spent:
            self._restored_streams = None
        else:
            self._values.on_mid_pass()
        return has_passed

    def _digest_settings(self) -> int:
        groups = (group for optimizer in self._accumulations for group in optimizer.param_groups)
        return digest([group | {"params": None} for group in groups])

    # ---- In each step ----

    def before_step(self, optimizer: Optimizer) -> None:
        if threading.get_ident() != self._thread:
            return
        if optimizer not in self._stepped:
            self._stepped.add(optimizer)
            for loop in self._loops_here():
                way = loop.way_to(variables.calling_frame())
                self._first_steps.setdefault(loop.node, (id(optimizer), way))
        if not self._has_stepped:
            self._has_stepped, self._restored_streams = True, None
            self._found.look(variables.calling_frame())
            loops = self._loops_here()
            written = changed_in_place(loops[0].node) if loops else ()
            self._found.count_from_now({name.lstrip(".") for name in written})
            self._values.begin(loops)
        if self._must_go_on and self._accumulation_of(optimizer):
            self._must_go_on = False
            self._counters.require_onward(self._loops_here())
            self._found.require_restored()
            self._values.require_same()
        self._loaders.before_step(is_only_optimizer=len(self._stepped) == 1)

    def after_step(self, optimizer: Optimizer) -> None:
        if accumulation := self._accumulation_of(optimizer):
            accumulation.on_step()
            if self._opener in (None, id(optimizer)):  # Another's, as in a GAN, ends this turn.
                self.tails.cancel(has_trained=True)

    def on_save(self, frame: FrameType, step: int) -> Loop | None:
        """Returns the loop that the call is in, if that has a tail to follow."""
        loops = self._job_start.loops_around(frame)
        self._opener = self._opener_of(loops[0], frame) if loops else None
        self._counters.note(loops, step if self._opener else None)
        self._values.note(loops)
        self._restored_streams, self.is_in_loop = None, bool(loops)
        for accumulation in self._accumulations.values():
            accumulation.on_save()
        can_follow = loops and self._accumulations and self.tails.applies_to(loops[0])
        return loops[0] if can_follow else None

    def is_accumulating(self) -> bool:
        return any(each.is_under_way() for each in self._accumulations.values())

    def watch_for_backward(self) -> Callable[[], bool]:
        """A test of whether one has begun the next step since now, in a loop that saves first."""
        marks = [(a, a.marks()) for a in self._accumulations.values() if not self._opener]
        return lambda: any(a.marks() != then and a.has_fresh_gradients() for a, then in marks)

    def adopt(self, group: CheckpointGroup, frame: FrameType) -> bool:
        """Add entries for what training has changed, and say whether it has. All call this."""
        self._found.look(frame)
        has_found = self._found.adopt(group)
        self._update_entries()
        return has_found

    def unsaved(self) -> str:
        """Why a snapshot would not do, if there is a reason."""
        name = self._found.unsaved()
        return name and f"`{name}` had changed, and the Checkpointer was not given it"

    def _update_entries(self) -> None:
        self._entries[:] = in_loading_order([*self._own, *self._found.entries])
        found = [each.accumulation for each in self._entries if isinstance(each, GradientsEntry)]
        self._accumulations = {each.optimizer: each for each in found}

    def _accumulation_of(self, optimizer: Optimizer) -> Accumulation | None:
        """A wrapper may have been named, while the optimizer inside it is the one that steps."""
        wrappers = (a for own, a in self._accumulations.items() if not takes_step_hooks(own))
        around = (a for a in wrappers if a.optimizer.param_groups is optimizer.param_groups)
        return self._accumulations.get(optimizer) or next(around, None)

    def _opener_of(self, loop: Loop, frame: FrameType) -> int | None:
        opener, way = self._first_steps.get(loop.node, (None, []))
        is_before = way < loop.way_to(frame) and loop.node not in self.tails.save_first
        return opener if is_before else None

    def _loops_here(self) -> list[Loop]:
        return self._job_start.loops_around(variables.calling_frame())

    def _named_ids(self) -> set[int]:
        return set(map(id, self._named()))


@final
class _ScriptEntry(Entry):
    kind = "script"
    is_optional = True
    thing: Script

    def states(self) -> list[Any]:
        return self.freeze(copies_weights=False).states()

    def freeze(self, copies_weights: bool) -> Frozen:
        script = self.thing
        loaders, flags = script._loaders.states(script._named_ids()), script._flags.changed()
        state: About = {"loaders": loaders, "flags": flags, "loops": script._counters.latest}
        state |= {"companions": script.companions, "is_one_short": script._counters.is_one_short}
        orders = [each["state"].get("order") or {} for each in loaders]
        marks = [(o.get("taken"), o.get("last_digest"), o and o["start"]["torch"]) for o in orders]
        own, values = [each["state"].get("carried") for each in loaders], script._values.freeze()

        def states() -> list[Any]:
            return [
                state | {"found": script._found.summary(), "values": values()}
            ] * self.local.count

        return Frozen(states, digest([marks, own, flags]), _PASS_BYTES * len(loaders))

    def about(self) -> About:
        return {"data": self.thing._data, "found": self.thing._found.names}

    def has_same_data(self, about: About) -> bool:
        own, saved = self.thing._data, about["data"]
        return all(
            own[name] == saved[name] for name in own.keys() & saved.keys() - {*about["found"]}
        )

    def load(self, states: Sequence[Any]) -> None:
        script, state = self.thing, states[0]
        script._loaders.load(state["loaders"], script._named_ids())
        script._flags.load(state["flags"])
        script._counters.load(state["loops"], state.get("is_one_short", False))
        script._values.load(state.get("values", NO_VALUES))
        script._found.expect(state["found"])
        script.companions = state["companions"]

    def resize(self, states: list[Any], size: int) -> list[Any]:
        if len({fingerprint(state["loaders"]) for state in states}) > 1:
            refuse_differing("The position of a plain loader", len(states))
        return [states[0] | {"values": for_another_size(states[0].get("values", NO_VALUES))}] * size
