"""A job that stops and resumes ends where an unbroken one does."""

import contextlib
import itertools
import os
import random
import signal
import time
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn, optim
from torch.utils.data import DataLoader

import shoal
from tests.support.harness import Died, assert_all_raised, attempt, outcomes, run
from tests.support.models import scalar, step
from tests.support.resumable import Samples, build, contents, train
from tests.support.servers import on_cluster
from tests.support.strategies import STRATEGIES, cpus

assert_equal = partial(torch.testing.assert_close, rtol=0, atol=0)
assert_near = partial(torch.testing.assert_close, rtol=1e-10, atol=1e-10)


def under(name, fn, *args, **options):
    """What `fn(strategy, *args)` returned in each process of a job."""
    if name == "servers":
        return on_cluster(2, lambda strategy: fn(strategy, *args, **options), synchronous=True)
    processes, create = (name, shoal.auto_strategy) if isinstance(name, int) else STRATEGIES[name]
    if processes == 0:
        with create() as strategy:
            return [fn(strategy, *args, **options)]
    results = outcomes(processes, lambda: fn(create(), *args, **options))
    for result in results:
        if isinstance(result, Exception):
            raise result
    return results


def assert_resumes_exactly(name, folder, stop, **options):
    unbroken = under(name, train, folder / "unbroken", every=1000, **options)
    under(name, train, folder / "broken", stop, **options)
    resumed = under(name, train, folder / "broken", **options)
    assert {notes["resumed at"] for _, notes in resumed} == {stop}
    assert_equal([end for end, _ in resumed], [end for end, _ in unbroken])
    assert not torch.equal(resumed[0][0]["states"][0][0]["4.bias"], build()[4].bias)
    return resumed


@pytest.mark.parametrize("stop", [3, 4, 5])
@pytest.mark.extra_for(stop=5)
def test_a_resumed_run_is_bit_equal(stop, tmp_path):
    resumed = assert_resumes_exactly(2, tmp_path, stop, dropout=0.5)
    assert resumed[0][0]["steps"] == 9
    assert sum(notes["read"] for _, notes in resumed) == 36 - 4 * stop  # It skips without reading.


@pytest.mark.extra
def test_with_loader_workers_and_background_writes(tmp_path):
    assert_resumes_exactly(2, tmp_path, 4, dropout=0.5, workers=2, background=True)


@pytest.mark.parametrize("name", [*(n for n in STRATEGIES if n != "processes"), "servers"])
@pytest.mark.extra_for(name="uneven threads on gloo")
def test_under_every_strategy(name, tmp_path):
    dropout = 0.0 if name == "concurrent" else 0.5  # Concurrent threads draw in no fixed order.
    adam = partial(optim.NAdam, lr=0.01)
    assert_resumes_exactly(name, tmp_path, 4, dropout=dropout, norm=True, kind=adam)


@pytest.mark.parametrize("name", [2, "mirrored"])
@pytest.mark.parametrize(
    "algorithm",
    [
        shoal.SynchronousSGD(global_batch_norm=False),
        shoal.LocalSGD(3),
        shoal.DiLoCo(3),
        shoal.SynchronousAveraging(),
        shoal.AdaptiveSGD(2),
        shoal.AdaptiveSGD(6),
    ],
    ids=repr,
)
@pytest.mark.extra_for(name=2)  # An algorithm never asks whether its replica is a process.
def test_under_every_algorithm_that_is_repeatable(algorithm, name, tmp_path):
    options = {"dropout": 0.5, "norm": True, "rows": 30, "batch_size": 10}
    assert_resumes_exactly(name, tmp_path, 4, algorithm=algorithm, **options)


def test_gossip_between_threads_that_take_turns(tmp_path):
    assert_resumes_exactly("mirrored", tmp_path, 4, algorithm=shoal.PairAveraging())


@pytest.mark.parametrize(
    ("before", "after"),
    [(2, 3), (3, 1), ("mirrored", "servers"), ("servers", "central"), (2, "threads in processes")],
)
def test_at_another_size_or_under_another_strategy(before, after, tmp_path):
    ((expected, _),) = under("one device", train, tmp_path / "unbroken", norm=True)
    under(before, train, tmp_path / "broken", 4, norm=True)
    for end, notes in under(after, train, tmp_path / "broken", norm=True):
        assert notes["resumed at"] == 4
        assert_near(end | {"states": end["states"][:1]}, expected)


def test_a_larger_batch_goes_on_from_the_same_sample(tmp_path):
    under("one device", train, tmp_path, 4)
    ((end, _),) = under("one device", train, tmp_path, batch_size=6)
    assert [len(ids) for ids in end["ids"]] == [4, 4, 4, 4, 2, 6, 6, 6]


def drift(strategy, folder, algorithm, saves):
    """One step with the gradients 1 and 3; or, if there is a checkpoint, a look at it."""
    model, optimizer = scalar(strategy, algorithm=algorithm)
    checkpointer = shoal.Checkpointer(strategy, folder, model=model, optimizer=optimizer)
    if saves:
        step(optimizer, model(1.0 + 2 * strategy.replica_id))
        checkpointer.save(1)
    else:
        assert checkpointer.restore() == 1
    return model.w.item()


def test_drifted_weights_are_kept_if_they_can_be_and_else_averaged(tmp_path):
    local = shoal.LocalSGD(10)
    assert run(2, drift, tmp_path, local, True) == [-1, -3]
    (weights,) = tmp_path.glob("step-*/model.safetensors")
    assert load_file(weights)["w"] == -2
    assert run(2, drift, tmp_path, local, False) == [-1, -3]
    assert run(3, drift, tmp_path, local, False) == [-2, -2, -2]
    assert run(2, drift, tmp_path, None, False) == [-2, -2]


@pytest.mark.parametrize("holder", [0, 1])
def test_one_folder_is_enough(holder, tmp_path):
    def make(strategy, folder):
        model = nn.ParameterList([torch.zeros(1, dtype=torch.float64)])
        sgd = optim.SGD(model.parameters(), 0.01 if folder.name == "saved" else 5.0, momentum=0.9)
        model, sgd = strategy.prepare(model, sgd)
        return model, sgd, shoal.Checkpointer(strategy, folder, model=model, optimizer=sgd)

    model, sgd, checkpointer = make(shoal.OneDeviceStrategy("cpu"), tmp_path / "saved")
    sgd.state[model[0]]["momentum_buffer"] = torch.full([1], 2.0, dtype=torch.float64)
    checkpointer.save(7)

    def resume(strategy):
        name = "saved" if strategy.replica_id == holder else "empty"
        model, sgd, checkpointer = make(strategy, tmp_path / name)
        restored = checkpointer.restore()
        step(sgd, model[0].sum())
        return restored, model[0].item()

    assert run(2, resume) == [(7, pytest.approx(-0.028))] * 2


@pytest.mark.slow
def test_each_hosts_folder_gets_every_replicas_state(tmp_path):
    options = {"algorithm": shoal.DiLoCo(3), "dropout": 0.5}
    env = lambda rank: {"SHOAL_HOST": "aab"[rank]}  # noqa: E731
    unbroken = run(3, partial(train, **options), tmp_path / "unbroken", env=env)
    run(3, lambda s: train(s, tmp_path / "aab"[s.replica_id], 4, **options), env=env)
    resumed = run(3, lambda s: train(s, tmp_path / "ccb"[s.replica_id], **options), env=env)
    assert_equal([end for end, _ in resumed], [end for end, _ in unbroken])
    assert sorted(os.listdir(tmp_path / "a")) == [f"step-00000000{n}" for n in (2, 3, 4)]


def test_each_replica_gets_its_own_random_state_back(tmp_path):
    def draws(strategy, saves):
        checkpointer = shoal.Checkpointer(strategy, tmp_path, model=nn.Identity())
        if saves:
            for seed in (torch.manual_seed, np.random.seed, random.seed):
                seed(strategy.replica_id)
            checkpointer.save(1)
        else:
            checkpointer.restore()
        return torch.rand(1).item(), np.random.rand(), random.random()

    expected = run(2, draws, True)
    resumed = run(3, draws, False)
    assert resumed[:2] == expected
    assert len({draw for each in resumed for draw in each}) == 9


def test_variables_read_as_they_did_at_any_size(tmp_path):
    def job(replicas, saves):
        strategy = shoal.MirroredStrategy(cpus(replicas))
        with strategy.scope():
            variables = {
                "total": shoal.Variable(0, "total", "sum", "on_read"),
                "average": shoal.Variable(0.0, "average", "mean", "on_read"),
                "shared": shoal.Variable(0.0, "shared", "sum"),
                "lazy": shoal.Variable(lambda: 0.0, "lazy", "sum", lazy=True),
            }
        checkpointer = shoal.Checkpointer(strategy, tmp_path, **variables)
        if saves:
            variables["lazy"].initialize()
            for variable in variables.values():
                strategy.run(lambda v: v.assign_add(1 + 4 * strategy.replica_id), (variable,))
            checkpointer.save(1)
        else:
            checkpointer.restore()
        with strategy.scope():
            return [variable.read_value().item() for variable in variables.values()]

    assert job(2, True) == job(2, False) == job(3, False) == job(1, False) == [6, 3, 6, 6]


def test_a_monitor_and_a_users_algorithm_keep_their_state(tmp_path):
    class Counting(shoal.Algorithm):
        def attach(self, replica, model, optimizers):
            counters.append(counter := Counter())
            return [counter, optimizers[0].register_step_post_hook(counter.count)]

    class Counter:
        steps = 0

        def count(self, *_):
            self.steps += 1

        def state_dict(self):
            return {"steps": self.steps}

        def load_state_dict(self, state):
            self.steps = state["steps"]

    def watched(folder, stop=None):
        monitor = shoal.GradientMonitor(every=2)
        under("mirrored", train, folder, stop, algorithm=shoal.SynchronousSGD(monitor=monitor))
        return monitor.variance, monitor.noise_scale

    watched(tmp_path / "a", 5)
    assert watched(tmp_path / "a") == watched(tmp_path / "b") != (None, None)
    counters = []
    for stop in (4, None):
        under("one device", train, tmp_path / "c", stop, algorithm=Counting())
    assert [counter.steps for counter in counters] == [4, 9]


@pytest.mark.parametrize("name", [2, "mirrored"])
def test_lazy_layers_and_a_scaler(name, tmp_path):
    def job(strategy, folder, last):
        torch.manual_seed(0)
        model = nn.LazyLinear(3, dtype=torch.float64)
        sgd = optim.SGD(model.parameters(), 0.1, momentum=0.9)
        model, sgd = strategy.prepare(model, sgd, algorithm=shoal.LocalSGD(4))
        scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        checkpointer = shoal.Checkpointer(strategy, folder, model=model, sgd=sgd, scaler=scaler)
        x = Samples().x
        for done in range(checkpointer.restore(), last):
            strategy.run(lambda: step(sgd, model(x[strategy.replica_id]).square().sum()))
            scaler.scale(torch.ones(()))
            scaler.update(scaler.get_scale() * 2)
            checkpointer.save(done + 1)
        return [m.state_dict() for m in strategy.local_results(model)], scaler.get_scale()

    under(name, job, tmp_path / "a", 3)
    assert_equal(under(name, job, tmp_path / "a", 6), under(name, job, tmp_path / "b", 6))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("kind", [partial(optim.AdamW, fused=True), optim.ASGD, optim.LBFGS])
def test_optimizer_state_keeps_its_bits_and_its_order_in_memory(kind, dtype, tmp_path):
    def job(folder, last):
        torch.manual_seed(0)
        strategy, x = shoal.OneDeviceStrategy("cpu"), torch.randn(2, 3, 4, 4, dtype=dtype)
        model = nn.Conv2d(3, 2, 2).to(dtype=dtype, memory_format=torch.channels_last)
        model = model.to(memory_format=torch.contiguous_format) if kind is optim.LBFGS else model
        model, optimizer = strategy.prepare(model, kind(model.parameters(), lr=0.01))
        checkpointer = shoal.Checkpointer(strategy, folder, model=model, optimizer=optimizer)

        def closure():
            optimizer.zero_grad()
            (loss := model(x).square().mean()).backward()
            return loss

        for done in range(checkpointer.restore(), last):
            optimizer.step(closure)
            checkpointer.save(done + 1)
        return model.state_dict()

    job(tmp_path / "a", 2)
    assert_equal(job(tmp_path / "a", 4), job(tmp_path / "b", 4))


def test_asynchronous_servers_resume_with_every_push_counted_once(tmp_path):
    def job(strategy, last):
        model, optimizer = scalar(strategy)
        with strategy.scope():
            pushes = shoal.Variable(0, "pushes", "sum")
        objects = {"model": model, "optimizer": optimizer, "pushes": pushes}
        checkpointer = shoal.Checkpointer(strategy, tmp_path, every=3, **objects)
        for done in range(checkpointer.restore(), last):
            time.sleep(0.01 * strategy.replica_id)
            step(optimizer, model(1.0 + strategy.replica_id))
            pushes.assign_add(1)
            checkpointer.save(done + 1)
        strategy.synchronize(model)
        return model.w.item(), pushes.read_value().item()

    assert on_cluster(2, partial(job, last=4), max_staleness=1) == [(-12, 8)] * 2
    assert on_cluster(2, partial(job, last=7), max_staleness=1) == [(-21, 14)] * 2


def zipped(first, second):
    while first.epoch < 3:
        yield from (a + b for a, b in zip(first, second, strict=False))


def noise_first(first, second):
    endless = (batch for _ in itertools.count() for batch in first)
    return (torch.randn(6) + next(endless) for _ in itertools.count())


@pytest.mark.parametrize("stop", [3, 4])
@pytest.mark.parametrize(("loop", "rows"), [(zipped, 12), (zipped, 20), (noise_first, 12)])
def test_other_shapes_of_loop(loop, rows, stop, tmp_path):
    def job(folder, last):
        strategy, model = shoal.OneDeviceStrategy("cpu"), build(0.5)
        first, second = (
            strategy.distribute_dataset(DataLoader(Samples(n).x, 4, True)) for n in (12, rows)
        )
        total, own = torch.zeros(3), torch.Generator().manual_seed(0)
        checkpointer = shoal.Checkpointer(strategy, folder, a=first, b=second, t=total, g=own)
        for done, x in enumerate(loop(first, second), checkpointer.restore() + 1):
            total += model(x).detach().sum(0) * torch.rand(3, generator=own)
            checkpointer.save(done)
            if done == last:
                return total

    job(tmp_path / "a", stop)
    assert_equal(job(tmp_path / "a", 9), job(tmp_path / "b", 9))


def test_a_restore_inside_the_loop_rewinds_it(tmp_path):
    strategy, seen = shoal.OneDeviceStrategy("cpu"), []
    batches = strategy.distribute_dataset(DataLoader(range(4)))
    checkpointer = shoal.Checkpointer(strategy, tmp_path, batches=batches)
    for x in batches:
        seen.append(x.item())
        if len(seen) == 2:
            checkpointer.save(2)
        elif len(seen) == 4:
            checkpointer.restore()
    assert (seen, batches.epoch) == ([0, 1, 2, 3, 2, 3], 1)
    early = iter(batches)
    checkpointer.restore()
    assert [x.item() for x in early] == [2, 3]


def test_servers_forget_state_that_came_after_the_checkpoint(tmp_path):
    def job(strategy):
        model = build()
        model, adam = strategy.prepare(model, optim.Adam(model.parameters()))
        checkpointer = shoal.Checkpointer(strategy, tmp_path, model=model, adam=adam)
        checkpointer.save(0)
        for _ in range(2):
            checkpointer.restore()
            step(adam, model(Samples().x[strategy.replica_id]).sum())
        return adam.state_dict()["state"][0]["step"]

    assert under("servers", job) == [1, 1]


# ---- SIGTERM ----


def test_sigterm_waits_for_the_step_and_for_the_fullest_checkpointer(tmp_path):
    def job(strategy):
        signal.signal(signal.SIGTERM, lambda *_: (tmp_path / "handled").touch())
        model, optimizer = scalar(strategy)
        best = shoal.Checkpointer(strategy, tmp_path / "best", every=99, model=model)
        full = shoal.Checkpointer(strategy, tmp_path, every=99, model=model, optimizer=optimizer)
        with contextlib.suppress(SystemExit):
            for done in range(1, 20):
                model(1.0 + strategy.replica_id).backward()
                if done % 4 == 0:
                    optimizer.step()
                if done == 2:
                    signal.raise_signal(signal.SIGTERM)
                best.save(done)
                full.save(done)

    run(2, job)
    assert contents(tmp_path) == ["best", "handled", "step-000000004"]
    assert contents(tmp_path / "best") == []


def preempted(strategy, folder, **options):
    """Replica 1 alone is signalled, in step 4. Returns the exit code and the last step taken."""
    steps = []

    def after_step(step):
        steps.append(step)
        if step == 4 and strategy.replica_id == 1:
            for process in [*torch.multiprocessing.active_children(), None]:
                os.kill(process.pid if process else os.getpid(), signal.SIGTERM)
            time.sleep(0.1)

    with pytest.raises(SystemExit) as stop:
        train(strategy, folder, every=1000, after_step=after_step, **options)
    return stop.value.code, steps[-1]


@pytest.mark.parametrize("options", [{}, {"background": True, "workers": 1}], ids=repr)
def test_sigterm_to_one_replica_has_all_save_that_step_and_exit(options, tmp_path):
    options = options | {"dropout": 0.5}
    assert under(3, preempted, tmp_path / "a", **options) == [(143, 4)] * 3
    assert contents(tmp_path / "a") == ["step-000000004"]
    resumed, unbroken = (under(3, train, tmp_path / name, **options) for name in "ab")
    assert_equal([end for end, _ in resumed], [end for end, _ in unbroken])


def gossip(strategy, folder, last, event, every):
    """Replica 0 is quick, and the others slow."""
    model, optimizer = scalar(strategy, algorithm=shoal.PairAveraging())
    checkpointer = shoal.Checkpointer(strategy, folder, every=every, model=model)
    first = done = checkpointer.restore()
    start = model.w.item()
    try:
        while done < last:
            time.sleep(0.02 if strategy.replica_id else 0.005)
            step(optimizer, model(1.0))
            done += 1
            if event and (done, strategy.replica_id) == (3, 1):
                os.kill(os.getpid(), event)
            checkpointer.save(done)
    except SystemExit:
        return done, model.w.item()
    strategy.synchronize(model)
    time.sleep(0.3 * strategy.is_chief)  # A forked process does not stay to serve the others.
    return first, start


def test_replicas_at_their_own_pace_agree_on_a_step_too(tmp_path):
    stopped = run(3, gossip, tmp_path, 10_000, signal.SIGTERM, 1000)
    assert len({done for done, _ in stopped}) == 1
    assert 3 < stopped[0][0] < 1000  # Replica 0 had not been held back.
    assert run(3, gossip, tmp_path, 0, None, 1000) == stopped


def test_survivors_go_on_saving(tmp_path):
    env = lambda rank: {"SHOAL_MAX_LOST": "1"}  # noqa: E731
    first, dead, last = attempt(3, gossip, tmp_path, 6, signal.SIGKILL, 2, env=env)
    assert (first, type(dead), last) == ((0, 0), Died, (0, 0))
    assert [done for done, _ in run(3, gossip, tmp_path, 0, None, 2, env=env)] == [6] * 3


def test_a_job_that_never_saves_again_ends_with_the_grace_period(tmp_path):
    def idle(strategy):
        checkpointer = shoal.Checkpointer(strategy, tmp_path, model=nn.Identity())
        signal.raise_signal(signal.SIGTERM)
        (tmp_path / "survived").touch()
        time.sleep(60)
        return checkpointer

    assert_all_raised(attempt(1, idle, env=lambda rank: {"SHOAL_GRACE": "0.2"}), Died)
    assert (tmp_path / "survived").exists()


def test_sigterm_kills_again_once_the_checkpointer_is_gone(tmp_path):
    def job(strategy):
        shoal.Checkpointer(strategy, tmp_path, model=nn.Identity())
        signal.raise_signal(signal.SIGTERM)

    assert_all_raised(attempt(1, job), Died)


# ---- Replicas that disagree ----


def test_replicas_must_save_the_same_step_of_the_same_things(tmp_path):
    def steps(strategy):
        shoal.Checkpointer(strategy, tmp_path, every=9, m=nn.Identity()).save(strategy.replica_id)

    def names(strategy):
        shoal.Checkpointer(strategy, tmp_path, **{"ab"[strategy.replica_id]: nn.Identity()})

    def chief_only(strategy):
        checkpointer = shoal.Checkpointer(strategy, tmp_path, model=nn.Identity())
        checkpointer.save(1) if strategy.is_chief else strategy.barrier()

    assert_all_raised(attempt(2, steps), shoal.MismatchError, "0 on replica 0 and 1 on replica 1")
    assert_all_raised(attempt(2, names), shoal.MismatchError, "['a'] on replica 0")
    assert_all_raised(attempt(2, chief_only), shoal.MismatchError, "Checkpointer.save()")


@pytest.mark.parametrize("name", [3, "concurrent"])
def test_check_replicas_names_what_has_drifted(name):
    def job(strategy):
        model = strategy.prepare(build())
        strategy.check_replicas(model)

        def nudge():
            if strategy.replica_id == 2:
                weight = model[4].weight.data
                weight[0, 0] = torch.nextafter(weight[0, 0], weight.new_tensor(9))

        strategy.run(nudge)
        with pytest.raises(shoal.MismatchError) as error:
            strategy.check_replicas(model)
        return str(error.value)

    for message in under(name, job):
        assert message.splitlines()[1:-1] == ["  between replicas 0-1 and replica 2: `4.weight`"]


def test_a_stream_resumes_in_mid_epoch(tmp_path):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return (torch.randn(6, dtype=torch.float64) for _ in range(20))

    def job(strategy, folder, stop=None):
        model = build(0.5)
        model, sgd = strategy.prepare(model, optim.SGD(model.parameters(), 0.1))
        batches = strategy.distribute_dataset(DataLoader(Stream(), 4))
        checkpointer = shoal.Checkpointer(strategy, folder, model=model, batches=batches)
        for done, x in enumerate(batches, checkpointer.restore() + 1):
            step(sgd, F.mse_loss(model(x), x[:, :3]))
            checkpointer.save(done)
            if done == stop:
                break
        return done, model.state_dict()

    run(2, job, tmp_path / "a", 2)
    assert_equal(run(2, job, tmp_path / "a"), run(2, job, tmp_path / "b"))
