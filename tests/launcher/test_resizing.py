"""`strategy.resize`, and what the launcher does for the survivors of a death."""

import os
import re

import pytest
import torch
from torch import nn

import shoal
from shoal.cluster.mailbox import Mailbox
from tests.support.harness import run, script
from tests.support.ports import free_port

pytestmark = pytest.mark.slow

# Its argument has the size to ask for at some steps. At a size of -1 the chief dies instead, and
# at -3 it hangs just after asking for 3.
TRAIN = """
    import json, os, pathlib, sys, time, torch, shoal
    from torch.utils.data import DataLoader, TensorDataset

    def train(strategy, sizes):
        torch.manual_seed(0)
        data = TensorDataset(torch.randn(23, 4).double(), torch.randn(23, 1).double())
        model = torch.nn.Sequential(torch.nn.Dropout(0.2), layer := torch.nn.Linear(4, 1).double())
        batches, first, step = DataLoader(data, 7, shuffle=True), layer.weight.detach().clone(), 0
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        if strategy:
            model, batches = strategy.distribute(model), strategy.distribute(batches)
            objects = {"model": model, "optimizer": optimizer, "batches": batches}
            folder = pathlib.Path(__file__).with_name("run")
            saver = shoal.Checkpointer(strategy, folder, every=1000, **objects)
            step = saver.restore()
            strategy.print(f"from step {step} on {strategy.num_replicas}")
        while step < 12:
            for x, y in batches:
                optimizer.zero_grad()
                torch.nn.functional.mse_loss(model(x), y).backward()
                optimizer.step()
                step += 1
                if size := sizes.get(str(step)):
                    try:
                        if size > 0 or size == -3:
                            strategy.resize(abs(size))
                        if size < 0 and strategy.is_chief:
                            time.sleep(600) if size == -3 else os._exit(3)
                    except shoal.ShoalError as error:
                        strategy.print(error)
                strategy and saver.save(step)
        assert (layer.weight - first).abs().max() > 0.1
        return layer.weight.detach()

    weights = train(strategy := shoal.auto_strategy(), json.loads(sys.argv[1]))
    torch.testing.assert_close(weights, train(None, {}), rtol=1e-12, atol=1e-12)
    strategy.print("equals one process")
"""


def test_two_then_three_then_one_replica_equal_one_process_and_use_no_restart(tmp_path, start):
    job = start([script(tmp_path, TRAIN), '{"3": 3, "5": 3, "9": 1}'], "-n 2")
    job.ends(0, "from step 0 on 2", "from step 3 on 3", "from step 9 on 1", "equals one process")
    assert job.output.count("from step") == 3
    assert "is restart" not in job.output


def test_hosts_empty_and_fill_up_to_their_slots(tmp_path, start):
    words = [script(tmp_path, TRAIN), '{"2": 1, "4": 4, "6": 3}']
    port = free_port()
    options = f"-n 2 --hosts 127.0.0.1:1,127.0.0.2:2 --port {port} --host-rank"
    first, second = (start(words, f"{options} {rank}") for rank in range(2))
    refusal = "cannot resize to 4: its hosts have 3 slots"
    first.ends(0, "from step 2 on 1", refusal, "from step 6 on 3", "equals one process")
    second.ends(0)


def test_with_no_restart_left_the_survivors_still_save(tmp_path, start):
    job = start([script(tmp_path, TRAIN), '{"7": -1}'], "-n 3")
    job.ends(3, "replica 0 exited with code 3", "saved step 7, the last that was finished")
    assert job.output.count("saved step") == 1
    assert [path.name for path in tmp_path.glob("run/step-*")] == ["step-000000007"]


def test_a_replica_that_hangs_is_not_waited_for_and_undoes_no_request_to_resize(tmp_path, start):
    options = "-n 2 --max-restarts 1 --timeout 3 --grace 600"
    job = start([script(tmp_path, TRAIN), '{"4": -3}'], options)
    job.ends(0, "Replica 0 has been missing", "saved step 4, the last", "from step 4 on 3")


@pytest.mark.parametrize(
    ("folder", "sizes", "phrase"),
    [
        ('f"{__file__}-{strategy.broadcast(time.time(), 0)}"', '{"3": 3}', "it now saves to"),
        ('f"{__file__}-{strategy.broadcast(time.time(), 0)}"', '{"3": -1}', "it now saves to"),
        ('"memory://run"', '{"3": 3}', "it has not restored that"),
    ],
    ids=["resized", "died", "in-memory"],
)
@pytest.mark.extra_for(sizes='{"3": -1}')
def test_a_job_that_forgets_its_folder_stops_for_good(tmp_path, start, folder, sizes, phrase):
    text = TRAIN.replace('pathlib.Path(__file__).with_name("run")', folder)
    job = start([script(tmp_path, text), sizes], "-n 2 --max-restarts 5")
    job.ends(1, "The job saved step 3 in", phrase, "the same at every start", "so none is made")
    assert job.output.count("from step 0") == 2


def test_a_script_with_a_folder_for_each_phase_resumes(tmp_path):
    (file := tmp_path / "mailbox").touch()

    def job(strategy, phases):
        os.environ["SHOAL_MAILBOX"] = str(file)
        starts = []
        for name, steps in phases.items():
            saver = shoal.Checkpointer(strategy, tmp_path / name, every=2, tensor=torch.ones(1))
            starts.append(saver.restore())
            for step in range(starts[-1], steps):
                saver.save(step + 1)
        return starts

    assert run(1, job, {"a": 1, "b": 5, "c": 3}) == [[0, 0, 0]]
    mailbox = Mailbox(file)
    mailbox.write("earlier", mailbox.bequest([0])["earlier"])
    assert list(mailbox.earlier_saves().values()) == [None, 4, 2]
    assert run(1, job, {"a": 1, "b": 5, "c": 3, "d": 1}) == [[0, 4, 2, 0]]
    with pytest.raises(shoal.CheckpointError, match=r"saved step 2 in \S+c before"):
        run(1, job, {"b": 5, "other": 1})


def test_what_cannot_be_resized_is_refused_and_training_goes_on(tmp_path):
    def job(strategy):
        model = strategy.prepare(nn.Linear(2, 1))
        with pytest.raises(shoal.ShoalError, match="Start it with `shoal run`"):
            strategy.resize(3)
        os.environ["SHOAL_MAILBOX"] = os.devnull
        with pytest.raises(shoal.ShoalError, match="no Checkpointer to resume from"):
            strategy.resize(3)
        saver = shoal.Checkpointer(strategy, tmp_path / "run", every=9, model=model)
        with pytest.raises(shoal.ShoalError, match=r"checkpointer\.restore"):
            strategy.resize(3)
        saver.restore()
        with pytest.raises(shoal.MismatchError, match="3 on replica 0 and 4 on replica 1"):
            strategy.resize(3 + strategy.replica_id)
        with pytest.raises(ValueError, match="number of replicas"):
            strategy.resize(0)
        strategy.resize(3)
        strategy.resize(2)  # The present size cancels that.
        saver.save(1)
        return strategy.all_reduce(torch.ones(())).item()

    assert run(2, job) == [2, 2]
    assert not list(tmp_path.glob("run/step-*"))


def test_every_checkpointer_that_the_job_resumes_from_saves_first(tmp_path):
    def job(strategy):
        os.environ["SHOAL_MAILBOX"] = os.devnull
        one, other = torch.ones(1), torch.ones(1)
        best = shoal.Checkpointer(strategy, tmp_path / "best", every=9, one=one)
        savers = [
            shoal.Checkpointer(strategy, tmp_path / name, every=9, tensor=tensor)
            for name, tensor in {"one": one, "other": other}.items()
        ]
        start = shoal.Checkpointer(strategy, tmp_path / "start", tensor=other)
        for saver in [*savers, start]:  # The last only loads, so it is not waited for.
            saver.restore()
        strategy.resize(1)
        best.save(1)
        savers[0].save(1)
        with pytest.raises(SystemExit):
            savers[1].save(1)

    run(2, job)
    assert sorted(path.parent.name for path in tmp_path.glob("*/step-*")) == ["one", "other"]


def test_each_error_saves_the_last_step_and_an_unseeded_script_keeps_its_draws(tmp_path, start):
    text = """
        import torch
        import os, pathlib, random, signal, numpy, shoal

        strategy = shoal.get_strategy()
        draws = torch.rand(()).item(), numpy.random.rand(), random.random()
        torch.distributed.init_process_group("gloo")
        restarts, is_victim = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), strategy.is_chief

        class Rows(torch.utils.data.Dataset):
            def __len__(self):
                return 40

            def __getitem__(self, index):
                if step == 2 and restarts == 0 and is_victim:
                    raise OSError("Stale file handle")
                return torch.ones(1)

        step, folder = 0, pathlib.Path(__file__).with_name("run")
        batches = shoal.distribute(torch.utils.data.DataLoader(Rows(), 4))
        saver = shoal.Checkpointer(strategy, folder, every=1000, batches=batches)
        step = saver.restore()
        strategy.print(f"from step {step} with {draws}", flush=True)
        for _ in batches:
            if step == 4 and restarts == 1 and is_victim:
                os.kill(os.getpid(), signal.SIGKILL)
            torch.distributed.barrier()
            assert (step, restarts) != (6, 2)
            saver.save(step := step + 1)
    """
    job = start([path := script(tmp_path, text)], "-n 2 --max-restarts 3")
    job.ends(0, *(f"from step {step} with" for step in (0, 2, 4, 6)))
    by_hand = start([path], "-n 3")  # With no restart to use up.
    by_hand.ends(0, "starting the script again", "from step 6 with")
    assert len(set(re.findall(r"from step . with (.*)", job.output + by_hand.output))) == 1


@pytest.mark.parametrize(
    ("replicas", "reason"), [(2, "no replica lived to save"), (1, "has only one process")]
)
def test_a_job_with_no_survivor_says_that_it_falls_back(tmp_path, start, replicas, reason):
    text = """
        import torch
        import os, pathlib, shoal

        strategy, folder = shoal.get_strategy(), pathlib.Path(__file__).with_name("run")
        saver = shoal.Checkpointer(strategy, folder, every=1000, total=torch.zeros(()))
        saver.save(saver.restore() + 1)
        strategy.barrier()
        os._exit(3)
    """
    start([script(tmp_path, text)], f"-n {replicas}").ends(3, reason, "falls back")
