"""Dividing a whole call of `generate`: each replica decodes its own prompts, on plain tensors.

That saves the checks and the exchanges of every token. The evidence for it is an earlier search of
the same kind, made token by token, in which every call of the model was row-wise.
"""

from collections.abc import Callable, Hashable
from functools import partial
from itertools import count
from typing import Any, NamedTuple, final

from torch import Tensor, nn

from shoal import compat
from shoal.base.errors import ShoalError
from shoal.compat.generation import Search, read_search
from shoal.compat.sharding import is_sharded
from shoal.data.splitting import share_sizes
from shoal.groups.calls import named
from shoal.groups.messages import all_gather_json
from shoal.whole.calls import ModelContext
from shoal.whole.form import FormWatch
from shoal.whole.plan import Plan

_GENERATING = named("generating (to do so on one replica, use `with strategy.alone():`)")
_TOKENS_A_MEETING = 32  # So no replica that has finished waits for longer than these take.
_FAILED, _RUNNING = -1, 0  # A replica that has finished gives the width of its texts instead.


class _Tried(NamedTuple):
    least: int  # Of the prompts' lengths.
    most: int
    widest: int  # Of the texts. Beyond it the model's code may take another branch.
    is_growing: bool = True  # Whether the latest search made a wider text than any before.

    def covers(self, search: Search) -> bool:
        """Whether replicas should search apart. If a text outgrows `widest`, they start again.

        Texts often end before their limit, so that is risked once they have stopped growing.
        """
        is_likely_to_fit = search.limit <= self.widest or not self.is_growing
        return self.least <= search.length <= self.most and is_likely_to_fit


@final
class DividedGenerate:
    """Stands in for a model's `generate`. Every replica calls it, outside `alone()`."""

    def __init__(self, module: Any, model: ModelContext) -> None:
        self._module, self._model, self._context = module, model, model.context
        self._form = FormWatch(module, model.outside, False, model.on_change)
        self._evidence: dict[Hashable, _Tried | None] = {}  # None once a search has told against.
        self.handle = compat.hooks.replace_methods(module, generate=self._generate)

    def _generate(self, *args: Any, **kwargs: Any) -> Any:
        context, module = self._context, self._module
        generate = partial(type(module).generate, module)
        if context.scope != "whole batch" or context.opened or not context.creator.is_running:
            return generate(*args, **kwargs)
        if context.is_apart():
            return context.run_apart(generate, args, kwargs)
        if len(args) == 1 and "inputs" not in kwargs:
            kwargs["inputs"], args = args[0], ()
        search = None if args else read_search(module, kwargs)
        key = search and self._key(search)
        tried = self._evidence.get(key)
        offer = search.settings if search and tried and tried.covers(search) else None
        # Replicas may differ in this, as when only the chief has a streamer, or other settings.
        if len({*self._meet(offer)}) == 1 and offer and search and tried:
            self._model.check.exchange("`generate`", (id(self), key), [*search.prompts.values()])
            texts = self._apart(partial(generate, **kwargs), search, tried.widest)
            if texts is not None:
                return texts
        run = partial(generate, *args, **kwargs)
        return self._together(run, search) if search and key else run()

    def _key(self, search: Search) -> Hashable:
        """All that evidence rests on, but lengths. None if the search cannot be divided."""
        sizes = share_sizes(len(search.padding), self._context.communicator.size)
        # Trials cover equal shares of all the beams, which may cut through a prompt's.
        is_tried = len(sizes) > 1 and min(sizes) > 0 and (search.beams == 1 or len({*sizes}) == 1)
        is_padded = {bool(share.any()) for share in search.padding.split([*sizes])}
        # Replicas that share out their weights must stay in step.
        if not is_tried or len(is_padded) > 1 or any(map(is_sharded, self._module.parameters())):
            return None
        self._form.refresh()
        form = self._form.key, self._form.of_others(), compat.tracing.is_autocasting()
        return form, search.kind, sizes, *is_padded

    def _together(self, generate: Callable[[], Tensor], search: Search) -> Tensor:
        """Search token by token, and keep what that shows."""
        self._model.report.listed = calls = list[Any]()
        try:
            texts = generate()
        finally:
            self._model.report.listed = None
        key, length = self._key(search), search.length
        if self._context.compiler or not all(_is_independent(r.module, plan) for r, plan in calls):
            self._evidence[key] = None
        # An encoder and the prompt take two calls, in which there is no cache to read.
        elif len(calls) > 2 and (old := self._evidence.get(key, _Tried(length, length, 0))):
            # A beam search goes on beyond the texts that it returns.
            width = search.start + sum(root.module is self._module for root, _ in calls)
            lengths = min(old.least, length), max(old.most, length)
            self._evidence[key] = _Tried(*lengths, max(old.widest, width), width > old.widest)
        return texts

    def _apart(self, generate: Any, search: Search, widest: int) -> Tensor | None:
        """All the texts; or None if any replica raised, or had a text outgrow the evidence."""
        context, communicator = self._context, self._context.communicator
        widths = count(search.start + 1)

        def before_token(*_: Any) -> None:
            is_due = (width := next(widths)) % _TOKENS_A_MEETING == 0
            if width > widest or (is_due and _FAILED in self._meet(_RUNNING)):
                raise RuntimeError("The search must start again, token by token.")

        sizes = share_sizes(len(search.padding), communicator.size)
        own = {name: communicator.own(each, 0, sizes) for name, each in search.prompts.items()}
        context.scope = "own rows"
        try:
            with self._module.register_forward_pre_hook(before_token):
                texts = generate(**own)
            state = texts.shape[1]
        except ShoalError:
            raise
        except Exception:  # Nothing has changed. Token by token, it will arise again.
            state = _FAILED
        finally:
            context.scope = "whole batch"
        while _RUNNING in (states := self._meet(state)):
            pass
        if _FAILED in states:
            return None
        texts = nn.functional.pad(texts, (0, max(states) - state), value=search.filler)
        a_prompt = len(texts) // sizes[communicator.rank]
        return communicator.join(texts, 0, tuple(a_prompt * n for n in sizes), "joining texts")

    def _meet(self, state: Any) -> list[Any]:
        return all_gather_json(self._context.replica.group, _GENERATING, state)


def _is_independent(root: nn.Module, plan: Plan | None) -> bool:
    """Whether such a call needs no other replica. What wraps `forward` is no part of a trial."""
    if plan is None or plan.reason or plan.axis or plan.divisions or plan.manner:
        return False
    is_hooked = any([*compat.tracing.call_hooks(root), *compat.tracing.GLOBAL_MODULE_HOOKS])
    is_bare = compat.hooks.is_override(root.forward) and type(root).__call__ is nn.Module.__call__
    return is_bare and not (is_hooked or plan.draws or plan.has_own_stream or plan.has_effects)
