"""When a replica dies, the others save the last finished step, or say why they cannot."""

import math
import os
import random
import signal
import time
import warnings
from contextlib import suppress
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import shoal
from shoal.checkpoint.rescue import survivors
from shoal.cluster.mailbox import Mailbox
from shoal.step.host.update import HostUpdate
from tests.support.harness import Died, attempt, run

STEPS, LAST = 8, 5  # The victim dies in the step after `LAST`.


class Notebook:
    """An object of the user's, whose state is changed in place."""

    def __init__(self, size=2):
        self.state = {"sums": torch.zeros(size), "seen": [], "kinds": set()}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def train(strategy, folder, death=None, victim=0, loop="prepare", is_large=True, **options):
    """The step that it resumed from, and its final state. The victim dies at the moment `death`."""
    warnings.filterwarnings("ignore", "Only .* of the work is divided")
    survivors._TINY_BYTES *= not is_large
    torch.manual_seed(0)
    loader = DataLoader(TensorDataset(torch.randn(23, 4), torch.randn(23, 1)), 6, shuffle=True)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1))
    how = {key: options[key] for key in ("algorithm", "shard") if key in options}
    if loop == "distribute":
        model, batches = strategy.distribute(model, **how), strategy.distribute(loader)
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
    elif "shard" in how:
        model, batches = strategy.prepare(model, **how), strategy.distribute_dataset(loader)
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
    else:
        model, optimizer = strategy.prepare(model, torch.optim.Adam(model.parameters()), **how)
        batches = strategy.distribute_dataset(loader)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    notebook = Notebook(options.get("notebook_size", 2))
    objects = {"model": model, "optimizer": optimizer, "schedule": schedule, "notebook": notebook}
    checkpointer = shoal.Checkpointer(strategy, folder, every=1000, batches=batches, **objects)
    best = shoal.Checkpointer(strategy, folder.with_suffix(".best"), every=1000, model=model)
    first = step = checkpointer.restore()
    own = strategy.replica_id if options.get("has_own_state") else 0

    def reach(moment):
        if moment == death and step == LAST and strategy.replica_id == victim:
            os.kill(os.getpid(), signal.SIGKILL)

    def finish(*args, original=HostUpdate.finish):
        reach("updating")
        original(*args)

    def endless():
        while True:
            yield from batches

    HostUpdate.finish, stream = finish, endless()
    while step < STEPS:
        noise = torch.rand(()) if options.get("draws_first") else 0
        x, y = next(stream)
        notebook.state["sums"].data += step + own
        notebook.state["seen"].append(step)
        notebook.state["kinds"].add(step % 3)
        reach("forward")
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x + noise), y).backward()
        reach("clipping")
        optimizer.step()
        reach("updated")
        schedule.step()
        if options.get("logs"):
            strategy.barrier()
        checkpointer.save(step := step + 1)
        best.save(step)
    return first, dict(model.state_dict()), notebook.state["sums"], notebook.state["seen"]


def kill_and_resume(folder, replicas, death, victim=0, env=None, **options):
    """The step from which the job resumed. It must end with the unbroken run's bits."""

    def job(strategy, name, death=None):
        return train(strategy, folder / name, death, victim, **options)

    expected = run(replicas, job, "unbroken", env=env)
    for rank, end in enumerate(attempt(replicas, job, "broken", death, env=env)):
        assert isinstance(end, Died if rank == victim else shoal.ReplicaLostError), end
    assert not list(folder.glob("broken.best/step-*")), "only the main checkpointer saves"
    resumed = run(replicas, job, "broken", env=env)
    torch.testing.assert_close([r[1:] for r in resumed], [e[1:] for e in expected], rtol=0, atol=0)
    return resumed[0][0]


LOCAL_NORM = {"algorithm": shoal.SynchronousSGD(global_batch_norm=False)}
CASES = {  # The step that is saved; the moment of death; and the loop.
    "the chief, before its forward": (LAST, "forward", {}),
    "another, after its backward": (LAST, "clipping", {"victim": 1, "loop": "distribute"}),
    "whose own random stream is lost": (LAST, "updated", {"is_large": False}),
    "after its update, whole batch": (LAST + 1, "updated", {"loop": "distribute"}),
    "in the update of tiny weights": (LAST, "updating", {"is_large": False}),
    "with states of its own": (LAST, "forward", {"has_own_state": True, **LOCAL_NORM}),
    "with draws before the fetch": (LAST, "forward", {"draws_first": True, "victim": 1}),
    "whose own state is lost": (LAST, "updated", {"has_own_state": True, "is_large": False}),
}


@pytest.mark.parametrize("name", CASES)
def test_the_survivor_saves_the_last_finished_step(tmp_path, name):
    step, death, options = CASES[name]
    assert kill_and_resume(tmp_path, 2, death, **options) == step


@pytest.mark.slow
def test_survivors_on_several_hosts_save_it_once(tmp_path):
    env = lambda rank: {"SHOAL_HOST": f"host-{rank // 2}"}  # noqa: E731
    assert kill_and_resume(tmp_path, 3, "forward", 0, env, has_own_state=True) == LAST
    assert [path.name for path in tmp_path.glob("broken/*step-*")] == ["step-000000005"]


TORN = {
    "an update of the weights had begun": ("updating", {}),
    "had begun since step 5": ("updated", {"logs": True}),
    "`notebook` had changed": ("forward", {"notebook_size": 1 << 19}),
    "the model is sharded": ("forward", {"shard": True}),
    "under LocalSGD": ("forward", {"algorithm": shoal.LocalSGD(2)}),
}


@pytest.mark.parametrize("reason", TORN)
def test_a_state_that_is_not_whole_is_not_saved_and_the_job_says_so(tmp_path, reason):
    death, options = TORN[reason]

    def job(strategy):
        survivors.log.warning = lambda text, said: (tmp_path / "said").write_text(said)
        train(strategy, tmp_path / "run", death, **options)

    assert isinstance(attempt(2, job)[1], shoal.ReplicaLostError)
    assert reason in (said := (tmp_path / "said").read_text())
    assert "falls back to its last checkpoint" in said
    assert not list(tmp_path.glob("run/step-*"))


def steps_in(folder):
    return sorted(int(path.name.removeprefix("step-")) for path in folder.glob("step-*"))


def die(strategy, victim=1):
    if strategy.replica_id == victim:
        os.kill(os.getpid(), signal.SIGKILL)


def reset_and_die(strategy, step, objects):
    objects["total"] += strategy.replica_id
    objects["total"] *= step != 3
    step == 4 and die(strategy)


def fill_own_rows(strategy, step, objects):
    objects["table"][100 + strategy.replica_id] = 1
    step == 4 and die(strategy)


def diverge(strategy, step, objects):
    if step == 4:
        objects["model"].bias.data.fill_(math.nan)
        die(strategy)


def unfreeze(strategy, step, objects):
    if step == 4:
        objects["optimizer"].add_param_group({"params": [objects["model"].bias]})
        die(strategy)
        strategy.barrier()


HAZARDS = {  # What the loop does just before `save`; the steps that are saved; and what is said.
    "a state that is alike only when reset": (reset_and_die, [3], "saved step 3"),
    "a large table with a few own rows": (fill_own_rows, [], "too much of `table` differs"),
    "weights that have diverged": (diverge, [3], "saved step 3"),
    "a new group of parameters": (unfreeze, [], "`optimizer` had changed"),
    "nothing": (lambda strategy, step, _: step == 3 and die(strategy), [3], "had not reached"),
}


@pytest.mark.parametrize("name", HAZARDS)
def test_survivors_never_save_a_step_that_the_job_should_not_resume_from(tmp_path, name):
    before_save, steps, phrase = HAZARDS[name]

    def job(strategy):
        survivors.log.warning = lambda text, said: (tmp_path / "said").write_text(said)
        model = strategy.prepare(nn.Linear(2, 1))
        objects = {"model": model, "optimizer": torch.optim.SGD([model.weight], 0.1)}
        objects |= {"total": torch.zeros(()), "table": torch.zeros(1 << 19)}
        saver = shoal.Checkpointer(strategy, tmp_path, every=99, **objects)
        for step in range(1, 5):
            before_save(strategy, step, objects)
            saver.save(step)

    assert isinstance(attempt(2, job)[0], shoal.ReplicaLostError)
    assert phrase in (tmp_path / "said").read_text()
    assert steps_in(tmp_path) == steps


@pytest.mark.parametrize(("last", "is_finished"), [(1, False), (2, True), (4, True), (8, True)])
def test_looking_for_unnamed_objects_costs_no_step(tmp_path, last, is_finished):
    def job(strategy):
        model = strategy.prepare(nn.Linear(2, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        saver = shoal.Checkpointer(strategy, tmp_path, every=99, model=model, optimizer=optimizer)
        for step in range(1, 10):
            step > last and die(strategy)
            model(torch.rand(1, 2) + strategy.replica_id).sum().backward()
            optimizer.step(), optimizer.zero_grad(), schedule.step()
            step == last and is_finished and die(strategy)
            saver.save(step)

    assert isinstance(attempt(2, job)[0], shoal.ReplicaLostError)
    assert steps_in(tmp_path) == [last]
    assert "found-schedule" in next(tmp_path.glob("step-*/shoal-state.json")).read_text()


@pytest.mark.parametrize("has_optimizer", [True, False])
def test_a_rescue_never_displaces_the_best_model(tmp_path, has_optimizer):
    def job(strategy):
        objects = {"model": strategy.prepare(nn.Linear(2, 1))}
        if has_optimizer:
            objects["optimizer"] = torch.optim.SGD(objects["model"].parameters())
        best = shoal.Checkpointer(strategy, tmp_path, every=99, keep=1, **objects)
        for step in range(1, 4):
            best.save(step, force=step == 1)
        die(strategy)
        strategy.barrier()

    assert isinstance(attempt(2, job)[0], shoal.ReplicaLostError)
    assert steps_in(tmp_path) == ([1, 3] if has_optimizer else [1])


def test_weights_updated_by_hand_are_saved_by_the_checkpointer_in_use(tmp_path):
    def job(strategy):
        model = strategy.prepare(nn.Linear(2, 1))
        start = shoal.Checkpointer(strategy, tmp_path / "start", model=model)
        saver = shoal.Checkpointer(strategy, tmp_path / "run", every=99, model=model)
        start.restore()
        for step in range(saver.restore() + 1, 9):
            step == 4 and die(strategy)
            model(torch.rand(1, 2) + strategy.replica_id).sum().backward()
            model.weight.data -= model.weight.grad
            saver.save(step)

    assert isinstance(attempt(2, job)[0], shoal.ReplicaLostError)
    assert steps_in(tmp_path / "run") == [3]


def test_a_step_that_a_slow_survivor_may_yet_update_is_not_saved(tmp_path):
    (mailbox := tmp_path / "mailbox").touch()

    def job(strategy):
        survivors._TINY_BYTES, os.environ["SHOAL_MAILBOX"] = 0, str(mailbox)
        model = strategy.prepare(nn.Linear(2, 1))
        optimizer = torch.optim.Adam(model.parameters())
        saver = shoal.Checkpointer(strategy, tmp_path, every=99, model=model, optimizer=optimizer)
        for step in range(1, 4):
            model(torch.rand(1, 2) + strategy.replica_id).sum().backward()
            if (
                step == 3 and strategy.replica_id == 2
            ):  # Replica 1 is lost as it waits for this one.
                time.sleep(0.3)
                Mailbox(mailbox).tell_lost([1])
                time.sleep(60)
            optimizer.step()
            saver.save(step)

    assert isinstance(attempt(3, job, wait_for=[0])[0], shoal.ReplicaLostError)
    assert "an update of the weights had begun" in Mailbox(mailbox).rescue(0).text


def test_weights_are_copied_only_where_that_is_a_small_part_of_a_step(tmp_path):
    def job(strategy):
        model = strategy.prepare(nn.Sequential(*(nn.Linear(2, 2) for _ in range(250))))
        saver = shoal.Checkpointer(strategy, tmp_path, every=99, model=model)
        saver.restore()
        now, is_copied = [0.0], []
        survivors.time = SimpleNamespace(monotonic=lambda: now[0], thread_time=lambda: 0.0)
        for step, seconds in enumerate([0, 0.002, 1, 0.002], 1):
            now[0] += seconds
            saver.save(step)
            is_copied.append(
                all(note.is_all_copied for note in saver._saver.rescue._snapshots[0].notes)
            )
        return is_copied

    assert run(2, job)[0][1:] == [False, True, False]


def edit_weight(objects):
    objects["model"].weight.data[7, 101] += 1


def edit_moment(objects):
    objects["optimizer"].state[objects["model"].weight]["exp_avg"].numpy()[7, 101] += 1


def edit_table(objects):
    objects["table"].data[1001, 3] += 1


@pytest.mark.parametrize(
    ("edit", "is_shared"),
    [*product([edit_weight, edit_moment, None], [True, False]), (edit_table, True)],
)
def test_a_write_that_torch_does_not_record_tears_the_step(tmp_path, edit, is_shared):
    class Private(torch.optim.Adam):
        """Replicas share nothing for a subclass."""

    def job(strategy):
        survivors._COSTLY_STEPS = 99
        survivors.log.warning = lambda text, said: (tmp_path / "said").write_text(said)
        model = strategy.prepare(nn.Linear(512, 512))
        optimizer = (torch.optim.Adam if is_shared else Private)(model.parameters())
        objects = {"model": model, "optimizer": optimizer, "table": torch.zeros(64, 8192).T}
        saver = shoal.Checkpointer(strategy, tmp_path, every=99, **objects)
        for step in range(1, 5):
            if step == 4:
                edit and edit(objects)
                die(strategy)
            model(torch.rand(1, 512) + step + strategy.replica_id).sum().backward()
            optimizer.step()
            saver.save(step)

    assert isinstance(attempt(2, job)[0], shoal.ReplicaLostError)
    assert ("had changed" if edit else "saved step 3") in (tmp_path / "said").read_text()
    assert steps_in(tmp_path) == ([] if edit else [3])


def test_each_replica_resumes_with_its_own_random_streams(tmp_path):
    def draw():
        return torch.rand(()).item(), np.random.randn(), random.gauss()

    def job(strategy, name):
        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        batches = strategy.distribute_dataset(DataLoader(range(16), 2))
        saver = shoal.Checkpointer(strategy, tmp_path / name, every=99, batches=batches)
        if saver.restore():
            return draw()
        for step, _ in enumerate(batches, 1):
            draw()
            saver.save(step)
            if step == 5:  # No earlier step drew after `save`.
                name == "broken" and die(strategy)
                strategy.barrier()
                return draw()

    assert isinstance(attempt(2, job, "broken")[0], shoal.ReplicaLostError)
    assert run(2, job, "broken") == run(2, job, "unbroken")


@pytest.mark.parametrize(
    ("error", "steps"),
    [(OSError(), [3]), (SystemExit(2), [3]), (SystemExit(0), []), (shoal.MismatchError(), [])],
    ids=repr,
)
def test_an_error_that_closes_the_strategy_saves_the_last_step(tmp_path, error, steps):
    def job(strategy):
        survivors.log.warning = lambda text, said: (tmp_path / "said").write_text(said)
        with suppress(type(error)), strategy:
            saver = shoal.Checkpointer(strategy, tmp_path, every=99, total=torch.zeros(()))
            for step in range(saver.restore() + 1, 4):
                saver.save(step)
            raise error

    run(2, job)
    assert steps_in(tmp_path) == steps
    if isinstance(error, shoal.MismatchError):
        assert "with a MismatchError" in (tmp_path / "said").read_text()


@pytest.mark.slow
def test_a_replica_that_hangs_or_accumulates_leaves_the_last_whole_step(tmp_path):
    def job(strategy):
        model = strategy.prepare(nn.Linear(2, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        saver = shoal.Checkpointer(strategy, tmp_path, every=99, model=model, optimizer=optimizer)
        for batch in range(1, 9):
            if batch == 6 and strategy.is_chief:  # It keeps the folder's lock.
                time.sleep(60)
            model(torch.rand(1, 2) + strategy.replica_id).sum().backward()
            if batch % 2 == 0:
                optimizer.step()
            saver.save(batch)

    assert isinstance(attempt(2, job, timeout=3, wait_for=[1])[1], shoal.StallError)
    assert [path.name for path in tmp_path.glob("step-*")] == ["step-000000004"]


def test_a_state_that_is_costly_to_read_is_soon_left_alone(tmp_path):
    class Costly(Notebook):
        reads = 0

        def state_dict(self):
            self.reads, end = self.reads + 1, time.thread_time() + 0.03
            while time.thread_time() < end:
                pass
            return {}

    def job(strategy):
        survivors._COSTLY_FRACTION = 0  # On a busy machine, any step may take long.
        saver = shoal.Checkpointer(strategy, tmp_path, every=99, costly=(costly := Costly()))
        saver.restore()
        for step in range(1, 20):
            saver.save(step)
        return costly.reads

    assert 3 < max(run(2, job)) < 12
