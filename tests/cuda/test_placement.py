"""Which GPU a process uses: its own, a shared one, torch's default device, or none."""

import contextlib
import io
import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, RandomSampler

import shoal
from shoal.cli.doctor import doctor
from shoal.launcher.workers.worker_hints import hint_for
from tests.support import cuda
from tests.support.cuda import device
from tests.support.harness import unless_failed
from tests.support.models import Plain, assert_same_as_one_process, fit, loader, network, step

pytestmark = pytest.mark.slow


def per_replica(strategy, batches):
    model = network(width=8)
    model, optimizer = strategy.prepare(model, torch.optim.SGD(model.parameters(), 0.1, 0.9))
    return fit(model, optimizer, strategy.distribute_dataset(batches))


def whole_batch(model, batches, device):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
    return fit(model, optimizer, [(x.to(device), y.to(device)) for x, y in batches], epochs=1)


@pytest.mark.parametrize(
    ("hosts", "used"),
    [("aa", "shm"), ("aab", "shm+gloo")],
)
def test_more_processes_than_gpus_share_them(hosts, used):
    def work(strategy):
        assert (strategy.device, repr(strategy).split()[-1]) == (
            torch.device("cuda", 0),
            f"{used}>",
        )
        rank, size = strategy.replica_id, strategy.num_replicas
        rows = strategy.gather(torch.full([rank], rank, device="cuda"))
        assert rows.is_cuda
        assert rows.tolist() == [r for r in range(size) for _ in range(r)]
        with pytest.raises(shoal.MismatchError, match="different calls"):
            strategy.all_reduce(torch.ones(1 + rank, device="cuda"))
        whole = whole_batch(shoal.distribute(network(width=8).cuda()), loader(), "cuda")
        return whole, per_replica(strategy, loader())

    results = cuda.run(len(hosts), work, gpus=1, hosts=hosts)
    expected = whole_batch(network(width=8), loader(), "cpu"), per_replica(Plain(), loader())
    assert_same_as_one_process(results, expected)


@cuda.only_simulated
def test_on_a_shared_gpu_gradients_go_to_the_host_and_back_in_one_piece():
    def work(strategy):
        model = network(norm=False, width=8)
        model, optimizer = strategy.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
        for x, y in strategy.distribute_dataset(loader(rows=36, batch_size=6)):
            with cuda.counted() as counts:
                step(optimizer, F.cross_entropy(model(x), y))
        return len(counts.syncs), counts.nccl

    assert cuda.run(2, work, gpus=1) == [(2, [])] * 2


def test_a_gpu_may_be_the_default_device(tmp_path):
    def work():
        model, twin, batches = network(width=8), network(width=8), loader()
        torch.set_default_device("cuda")
        strategy = shoal.auto_strategy()
        assert torch.zeros(1).device == strategy.device
        whole = whole_batch(shoal.distribute(twin.cuda()), shoal.distribute(batches), "cuda")
        model, optimizer = strategy.prepare(model, torch.optim.AdamW(model.parameters()))
        dataset, count = strategy.distribute_dataset(batches), shoal.Variable(1.0)
        trained = fit(model, optimizer, dataset)["model"]
        state = {"model": model, "optimizer": optimizer, "data": dataset, "count": count}
        shoal.Checkpointer(strategy, tmp_path, **state).save(1)
        assert shoal.Checkpointer(strategy, tmp_path, **state).restore() == 1

        on_cpu = torch.ones(2, device="cpu")
        assert strategy.broadcast({"a": on_cpu, "b": b"bytes"})["a"].is_cpu
        assert strategy.all_reduce(on_cpu.to_sparse()).to_dense().tolist() == [2, 2]
        assert strategy.reduce("sum", torch.ones(())).item() == 2
        strategy.store.save("empty", on_cpu[:0])

        # Torch shuffles on the default device, so such a script must give it a generator there.
        def shuffled():
            return DataLoader(range(12), 4, True, generator=torch.Generator("cuda").manual_seed(0))

        class Custom(RandomSampler):
            pass

        custom = DataLoader(range(12), 4, sampler=Custom(range(12), generator=shuffled().generator))
        for each in (shuffled(), custom):
            seen = torch.cat([strategy.gather(x) for x in strategy.distribute_dataset(each)])
            assert sorted(seen.tolist()) == [*range(12)] != seen.tolist()
        own = strategy.distribute_datasets_from_function(lambda context: shuffled())
        assert [x.tolist() for x in own] == [x.tolist() for x in shuffled()]
        assert [x.tolist() for x in shoal.distribute(shuffled())] == [
            x.tolist() for x in shuffled()
        ]
        return trained, whole

    plain = network(width=8)
    trained = fit(plain, torch.optim.AdamW(plain.parameters()), loader())["model"]
    expected = trained, whole_batch(network(width=8), loader(), "cpu")
    assert_same_as_one_process(
        unless_failed(cuda.outcomes(2, work, gpus=cuda.at_most(2))), expected, 1e-6
    )


class Quantised(torch.nn.Linear):
    def to(self, *args, **options):
        raise ValueError("`.to` is not supported for 8-bit models")


def test_a_model_is_moved_only_if_it_is_on_anothers_gpu():
    def work():
        if shoal.get_strategy().is_chief:
            model = shoal.distribute(network(width=600).to("cuda:0"))
        else:
            with pytest.warns(shoal.ShoalWarning, match='Write "cuda" with no number'):
                model = shoal.distribute(network(width=600).to("cuda:0"))
        in_use = [index for index in range(2) if torch.cuda.memory_reserved(index)]
        shoal.distribute(Quantised(2, 2).cuda())
        shoal.get_strategy().prepare(Quantised(2, 2).cuda())
        return model[0].weight.device.index, in_use

    assert unless_failed(cuda.outcomes(2, work)) == [(0, [0]), (1, [1])]


def test_a_thread_that_uses_anothers_gpu_is_told_the_repair():
    def work(strategy):
        with ThreadPoolExecutor(1) as pool:
            made_there = pool.submit(torch.ones(1).cuda).result()
        try:
            made_there + torch.ones(1).cuda()
        except RuntimeError as error:
            return hint_for(error, 2)

    chief, other = cuda.run(2, work)
    assert chief is None
    assert "`shoal.get_strategy().device`" in other


def test_a_scripts_own_choice_of_gpu_stands():
    def work():
        torch.cuda.set_device(0)
        torch.save(torch.ones(1).cuda(), file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue())).device.index

    assert unless_failed(cuda.outcomes(2, work)) == [0, 0]


def test_a_job_says_if_it_leaves_gpus_idle():
    def work():
        logging.getLogger("shoal").addHandler(logging.StreamHandler(said := io.StringIO()))
        shoal.distribute(torch.nn.Linear(2, 2)).cuda()(torch.ones(4, 2).cuda())
        shoal.distribute(torch.nn.Bilinear(2, 2, 2))(*torch.ones(2, 4, 2))
        return said.getvalue()

    chief, other = unless_failed(cuda.outcomes(2, work, gpus=2))
    assert (chief.count("shoal:"), other) == (1, "")
    assert "this Bilinear is on the CPU, and leaves the GPUs idle" in chief
    assert "uses 1 of the 2 GPUs" in unless_failed(cuda.outcomes(1, work, gpus=2))[0]


@cuda.only_simulated
def test_a_job_says_if_its_gpus_draw_differently():
    def work():
        logging.getLogger("shoal").addHandler(logging.StreamHandler(said := io.StringIO()))
        device.MULTIPROCESSORS.update({0: 108, 1: 132})
        shoal.auto_strategy()
        return said.getvalue()

    assert "108 or 132 multiprocessors" in unless_failed(cuda.outcomes(2, work))[0]


def diagnosis(timeout=60):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        doctor(timeout=timeout, contracts=False)
    return dict(line.split(None, 1) for line in output.getvalue().splitlines())["nccl"]


def test_the_doctor_tries_nccl_between_processes():
    for said in unless_failed(cuda.outcomes(2, diagnosis)):
        assert said.endswith("adds up rightly over 2 GPU(s)")


def test_the_doctor_says_if_nccl_fails_or_hangs():
    def refuse(tensors):
        raise RuntimeError("unhandled system error")

    def work():
        assert "adds up rightly" in diagnosis()
        torch.cuda.nccl.all_reduce = refuse
        with pytest.raises(shoal.ShoalError, match=r"unhandled system error\n.*NCCL_DEBUG"):
            diagnosis()
        torch.cuda.nccl.all_reduce = lambda tensors: threading.Event().wait()
        with pytest.raises(shoal.StallError, match="has not ended an all-reduce"):
            diagnosis(timeout=0.05)

    unless_failed(cuda.outcomes(1, work))
