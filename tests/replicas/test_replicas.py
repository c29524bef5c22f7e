"""Running replicas, reducing their values, feeding them, and placing them."""

import signal
import threading
import time
import traceback

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import shoal
from shoal import PerReplica, replica_context
from shoal.strategies import devices
from tests.support.harness import outcomes
from tests.support.models import values
from tests.support.strategies import cpus, listed, me, merging


def tensors(*parts):
    return PerReplica(torch.tensor(part, dtype=torch.float32) for part in parts)


@pytest.fixture(params=[False, True], ids=["turns", "concurrent"])
def strategy(request):
    strategy = shoal.MirroredStrategy(cpus(2), concurrent=request.param)
    with strategy.scope():
        yield strategy


def test_each_replica_runs_once_and_knows_its_place(strategy):
    ids = []
    strategy.run(lambda: ids.append(me()))
    assert (strategy.num_replicas, sorted(ids), replica_context()) == (2, [0, 1], None)
    assert listed(strategy, strategy.run(lambda index: index, (strategy.device_indices,))) == [0, 1]


def test_results_keep_their_structure(strategy):
    result = strategy.run(lambda: {"a": [values(me())]})
    assert listed(strategy, result["a"][0]) == [[0], [1]]
    assert strategy.local_results(result)[1] == {"a": [1]}
    shared = object()
    assert strategy.run(lambda: shared) is shared
    assert strategy.run(lambda: 3) == 3
    assert strategy.reduce("sum", strategy.run(lambda: 3)) == 6


def test_different_structures_are_an_error(strategy):
    with pytest.raises(shoal.MismatchError, match="different structures"):
        strategy.run(lambda: [0] * me())


def test_replicas_take_turns_around_a_merge_call():
    strategy, order = shoal.MirroredStrategy(cpus(2)), []

    def merge(given, value):
        order.append(("merge", replica_context()))
        return given.reduce("sum", value)

    def work():
        order.append(me())
        total = replica_context().merge_call(merge, args=(torch.tensor(me() + 1),))
        order.append((me(), total.item()))

    strategy.run(work)
    assert order == [0, 1, ("merge", None), (0, 3), (1, 3)]


class Boom(Exception):
    pass


def boom(*_):
    raise Boom


def press_ctrl_c(*_):
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    while True:
        time.sleep(0.01)


@pytest.mark.parametrize(("fault", "kind"), [(boom, Boom), (press_ctrl_c, KeyboardInterrupt)])
@pytest.mark.parametrize(
    "where",
    [
        lambda fault: lambda: me() == 0 and fault(),
        lambda fault: lambda: fault() if me() == 1 else merging(print)(),
        merging,
        lambda fault: merging(lambda s: s.run(lambda: me() == 1 and fault())),
        lambda fault: merging(lambda s: s.run(merging(fault))),
    ],
    ids=["first", "second", "merge", "nested run", "nested merge"],
)
def test_a_failure_reaches_the_caller_and_the_next_run_works(strategy, where, fault, kind):
    before = set(threading.enumerate())
    with pytest.raises(kind) as raised:
        strategy.run(where(fault))
    assert kind is KeyboardInterrupt or "in boom" in "".join(traceback.format_tb(raised.tb))
    assert set(threading.enumerate()) <= before
    assert listed(strategy, strategy.run(me)) == [0, 1]


def test_idle_threads_end_and_come_back(strategy, monkeypatch):
    monkeypatch.setattr("shoal.replicas.runner._IDLE_SECONDS", 0.01)
    for _ in range(2):
        thread = strategy.run(threading.current_thread).values[1]
        thread.join(10)
        assert not thread.is_alive()


@pytest.mark.parametrize("caller", [0, 1])
def test_a_merge_call_by_one_replica_is_an_error(strategy, caller):
    with pytest.raises(RuntimeError, match=f"replica {caller} reached merge_call"):
        strategy.run(lambda: me() == caller and merging(print)())


def descend(strategy, rate):
    layer = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(layer.weight)
    layer = strategy.prepare(layer)
    w, history = strategy.variables(layer)["weight"], []
    for _ in range(10):
        grad = strategy.run(
            lambda x: torch.autograd.grad((layer(x) - 1).square(), w)[0], (torch.ones(1, 1),)
        )
        strategy.update(
            w, lambda v, g: v.assign_sub(rate * g), (strategy.reduce_to("sum", grad, w),)
        )
        assert len({part.item() for part in strategy.local_results(w)}) == 1
        history.append(w.item())
    return history


def test_gradient_descent_by_hand(strategy):
    assert descend(strategy, 0.2) == pytest.approx([1 - 0.2**step for step in range(1, 11)])


@pytest.mark.parametrize(("n", "weight"), [(2, 0.892626), (3, 0.971752)])
def test_gradient_descent_by_hand_across_processes(n, weight):
    assert outcomes(n, lambda: descend(shoal.auto_strategy(), 0.05)[-1]) == pytest.approx(
        [weight] * n, 1e-5
    )


def test_mapping_over_a_list(strategy):
    def total(strategy, count):
        return strategy.reduce("sum", strategy.map(lambda x: x * 2, torch.arange(count)))

    assert (total(strategy, 10), total(strategy, 1)) == (90, 0)
    assert outcomes(2, lambda: total(shoal.MultiWorkerMirroredStrategy(cpus(2)), 10)) == [90, 90]
    items = torch.arange(30.0).view(5, 2, 3)
    mapped = strategy.map(torch.clone, items)
    assert torch.equal(strategy.reduce("mean", mapped), items.mean(0))
    assert torch.equal(strategy.reduce("mean", mapped, axis=-1), items.mean((0, 2)))
    assert torch.equal(strategy.reduce("only_first_replica", mapped), items[0])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_map_of_16_bit_floats_rounds_as_torch_does(strategy, dtype):
    items = torch.randn(7, 16, 5, generator=torch.Generator().manual_seed(0)).to(dtype)
    mapped = strategy.map(torch.clone, items)
    assert torch.equal(strategy.reduce("mean", mapped), items.sum(0) / 7)
    assert torch.equal(strategy.reduce("sum", mapped, axis=1), items.sum(0).sum(1))


@pytest.mark.parametrize("ops", ["all_reduce", "one_device"])
@pytest.mark.parametrize(
    ("dtype", "by_reduce", "by_reduce_to"),
    [
        (torch.bool, torch.int64, torch.int32),
        (torch.int16, torch.int16, torch.int32),
        (torch.int8, torch.int8, torch.int8),
        (torch.bfloat16, torch.bfloat16, torch.bfloat16),
    ],
)
def test_the_dtype_of_a_sum(ops, dtype, by_reduce, by_reduce_to):
    strategy = shoal.MirroredStrategy(cpus(2), cross_device_ops=ops)
    parts = PerReplica(torch.tensor(part, dtype=dtype) for part in ([1, 0], [1, 1]))
    total, (placed,) = strategy.reduce("sum", parts), strategy.reduce_to("sum", parts, "cpu").values
    assert (total.dtype, placed.dtype) == (by_reduce, by_reduce_to)
    assert total.tolist() == placed.tolist() == [2, 1]


def test_grad_mode_and_autocast_carry_into_replicas(strategy):
    def look():
        return f"{torch.is_grad_enabled()} {(torch.ones(1, 1) @ torch.ones(1, 1)).dtype}"

    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        assert listed(strategy, strategy.run(look)) == ["False torch.bfloat16"] * 2
    with torch.inference_mode():
        assert strategy.run(torch.is_inference_mode_enabled) is True
    assert listed(strategy, strategy.run(look)) == ["True torch.float32"] * 2


@pytest.mark.parametrize(
    "call",
    [
        lambda s: s.reduce("sum", values(1)),
        lambda s: s.gather(values(1)),
        lambda s: s.reduce_to("sum", values(1), "cpu"),
        lambda s: s.run(print),
        lambda s: s.update(shoal.Variable(0.0), print),
        lambda s: s.distribute_dataset([values(1)]),
    ],
)
def test_cross_replica_calls_say_where_they_belong(strategy, call):
    with pytest.raises(RuntimeError, match="belongs outside `run`"):
        strategy.run(call, (strategy,))


@pytest.mark.parametrize(
    "call",
    [
        lambda s: s.all_reduce(values(1)),
        lambda s: s.weigh(1),
        lambda s: s.prepare(nn.Linear(1, 1))(torch.ones(1)).backward(),
        lambda s: s.run(replica_context).values[0].merge_call(print),
    ],
)
def test_a_replicas_calls_say_where_they_belong(strategy, call):
    with pytest.raises(RuntimeError, match=r"inside a function .*`strategy\.run`"):
        call(strategy)


@pytest.fixture(params=["all_reduce", "one_device"])
def ops(request):
    return request.param


def test_reducing_onto_devices(ops):
    strategy = shoal.MirroredStrategy(cpus(2), cross_device_ops=ops)
    for ids in strategy.run(me), strategy.run(lambda: torch.tensor(me())):
        assert listed(strategy, strategy.reduce_to("sum", ids, "cpu:0")) == [1]
    first = strategy.reduce_to(shoal.Aggregation.ONLY_FIRST_REPLICA, PerReplica([3, 8]), "cpu:0")
    assert listed(strategy, first) == [3]

    one = shoal.OneDeviceStrategy("cpu:0")
    mirrored = one.reduce_to("sum", 1.0, cpus(2))
    assert (type(mirrored), listed(one, mirrored)) == (shoal.Mirrored, [1, 1])

    assert strategy.reduce("mean", 5.0) == 5
    for op, value, phrase in (
        ("sum", 5.0, "ambiguous"),
        ("sum", PerReplica([]), "no values"),
        ("max", ids, "Unknown"),
    ):
        with pytest.raises(ValueError, match=phrase):
            strategy.reduce(op, value)

    dense = tensors([[1, 2], [0, 0], [3, 4]], [[0, 0], [5, 6], [7, 8]])
    for value in dense, PerReplica(part.to_sparse(1) for part in dense.values):
        for op, divisor in (("sum", 1), ("mean", 2)):
            result = strategy.reduce_to(op, value, "cpu:1")
            assert result.devices == (torch.device("cpu:1"),)
            for total in result.values[0], strategy.reduce(op, value):
                assert total.is_sparse == (value is not dense)
                assert (total.to_dense() * divisor).tolist() == [[1, 2], [5, 6], [10, 12]]

    a, b = tensors(1, 2), tensors([10, 20], [30, 40])
    results = strategy.batch_reduce_to("sum", [(a, a), (b, b)])
    assert [listed(strategy, result) for result in results] == [[3, 3], [[40, 60]] * 2]
    assert listed(strategy, a) == [1, 2]


def test_a_batch_of_reductions_is_one_exchange():
    def exchanges():
        strategy, calls = shoal.auto_strategy(), []
        original = strategy._replica.group._reduce
        strategy._replica.group._reduce = lambda *args: calls.append(1) or original(*args)
        totals = strategy.batch_reduce_to("sum", [(torch.ones(n), "cpu") for n in (1, 2)])
        return len(calls), [listed(strategy, total) for total in totals]

    assert outcomes(2, exchanges) == [(1, [[[2]], [[2, 2]]])] * 2


def test_reducing_and_gathering_uneven_parts(strategy):
    uneven, sparse, rows = (
        tensors([0, 1, 2, 3], [4, 5]),
        tensors([8], []),
        tensors([[1, 2]], [[3, 4]]),
    )
    assert [strategy.reduce(op, uneven, axis=0) for op in ("sum", "mean")] == [15, 2.5]
    with pytest.raises(shoal.MismatchError, match=r"\(4,\)"):
        strategy.reduce("sum", uneven)
    assert strategy.reduce("mean", sparse, axis=0) == 8
    gathered = [
        strategy.gather(*each).tolist() for each in ((uneven,), (sparse,), (rows, 0), (rows, 1))
    ]
    assert gathered == [[0, 1, 2, 3, 4, 5], [8], [[1, 2], [3, 4]], [[1, 2, 3, 4]]]
    with pytest.raises(ValueError, match="scalar"):
        strategy.gather(tensors(1, 2))
    with pytest.raises(shoal.MismatchError, match="differ only on axis 0"):
        strategy.gather(tensors([[1]], [[1, 2]]))


def check_sparse_sum(strategy, overlapping):
    rows = [[1, 2], [3, 4], [2, 1], [0, 0], [3, 1], [2, 1]]

    def held_by(k):
        ids = [k + 1] + [k + 2] * (overlapping and k in (0, 4))
        return torch.sparse_coo_tensor(
            [ids], [rows[i - 1] for i in ids], (10, 2), check_invariants=True
        ).float()

    expected = sum(held_by(k).to_dense() for k in range(strategy.num_replicas))
    assert expected[2].tolist() == ([6, 8] if overlapping else [3, 4])
    value = strategy.run(lambda: held_by(me()))
    for total in (
        strategy.reduce_to("sum", value, value),
        *strategy.batch_reduce_to("sum", [(value, value)]),
    ):
        parts = strategy.local_results(total)
        assert len(parts) == len(strategy.devices)
        assert all(part.is_sparse and torch.equal(part.to_dense(), expected) for part in parts)


@pytest.mark.parametrize("n", [2, 3, 6])
@pytest.mark.parametrize("overlapping", [False, True])
def test_sparse_sums(n, overlapping, ops):
    check_sparse_sum(shoal.MirroredStrategy(cpus(n), cross_device_ops=ops), overlapping)


@pytest.mark.parametrize("local", [1, 2])
@pytest.mark.parametrize("transport", ["shm", "gloo"])
def test_sparse_sums_across_workers(local, transport):
    def work():
        strategy = shoal.MultiWorkerMirroredStrategy(cpus(local), concurrent=True)
        return check_sparse_sum(strategy, False), check_sparse_sum(strategy, True)

    assert outcomes(3, work, transport=transport) == [(None, None)] * 3


def dealt(strategy, data):
    return [
        listed(strategy, step)
        for step in strategy.distribute_datasets_from_function(lambda _: data)
    ]


def test_an_input_functions_elements_are_dealt_out(strategy):
    assert dealt(strategy, range(10)) == [[i, i + 1] for i in range(0, 10, 2)]
    assert dealt(strategy, [(0, 1), (2, 3)]) == [[(0, 1), (2, 3)]]
    assert dealt(strategy, DataLoader(range(5), 2)) == [[[0, 1], [2, 3]], [[4], []]]
    with pytest.raises(shoal.ShoalError, match="would be dropped"):
        dealt(strategy, range(11))
    shoal.allow("dropped_rows")
    assert dealt(strategy, range(11))[-1] == [8, 9]


def test_iterators_end_and_restart():
    strategy, data = shoal.OneDeviceStrategy("cpu"), list(torch.randn(10, 2, 3))
    for batches in (
        strategy.distribute_dataset(data),
        strategy.distribute_datasets_from_function(lambda _: data),
    ):
        for iterator in iter(batches), iter(batches):
            assert all(torch.equal(next(iterator), batch) for batch in data)
            with pytest.raises(StopIteration):
                next(iterator)


def test_workers_do_not_shard_their_own_data():
    def work():
        contexts = []
        batches = shoal.auto_strategy().distribute_datasets_from_function(
            lambda c: contexts.append(c) or range(8)
        )
        return list(batches), list(batches), contexts

    expected = [
        (list(range(8)), list(range(8)), [shoal.InputContext(2, worker, 2)]) for worker in range(2)
    ]
    assert outcomes(2, work) == expected


def test_one_input_pipeline_feeds_all_local_replicas(strategy):
    contexts = []
    strategy.distribute_datasets_from_function(lambda context: contexts.append(context) or [])
    assert contexts == [shoal.InputContext(1, 0, 2)]
    assert shoal.InputContext() == shoal.InputContext(1, 0, 1)
    assert contexts[0].get_per_replica_batch_size(8) == 4
    with pytest.raises(ValueError, match="does not divide"):
        contexts[0].get_per_replica_batch_size(7)


def test_one_iterator_cannot_feed_two_workers():
    results = outcomes(
        2, lambda: shoal.auto_strategy().distribute_datasets_from_function(iter(range(4)))
    )
    assert [type(result) for result in results] == [ValueError] * 2


@pytest.mark.parametrize(
    ("n", "expected"),
    [
        (2, [[[0, 1], [2, 3]], [[4, 5], [6, 7]], [[8], [9]]]),
        (3, [[[0, 1], [2], [3]], [[4, 5], [6], [7]], [[8], [9], []]]),
    ],
)
def test_batches_are_split_among_local_replicas(n, expected):
    strategy = shoal.MirroredStrategy(cpus(n))
    assert [
        listed(strategy, step) for step in strategy.distribute_dataset(DataLoader(range(10), 4))
    ] == expected
    (step,) = strategy.distribute_dataset(DataLoader([(torch.ones(2, 3).half(), "a")]))
    last, names = strategy.local_results(step)[-1]
    assert (last.shape, last.dtype, len(names)) == ((0, 2, 3), torch.float16, 0)


def test_unbatched_scalars_cannot_be_split(strategy):
    with pytest.raises(ValueError, match="a scalar"):
        strategy.distribute_dataset(range(10))


@pytest.mark.parametrize("kind", [shoal.MirroredStrategy, shoal.MultiWorkerMirroredStrategy])
@pytest.mark.parametrize("listing", [["cpu:1", "cpu:1"], ["cpu", torch.device("cpu", 0)], []])
def test_device_lists_are_checked(kind, listing):
    with pytest.raises(ValueError, match="listed twice" if listing else "must list some"):
        kind(listing)


def named(*names):
    return [torch.device(name) for name in names]


def test_cross_device_ops_suit_the_devices():
    assert not devices.reduces_on_one_device(named("cuda:0", "cuda:1"), False, None)
    assert devices.reduces_on_one_device(named("cuda:0", "cpu:0"), True, None)
    assert devices.reduces_on_one_device(named("cpu:0", "cpu:1"), False, None)


def test_one_device():
    strategy = shoal.OneDeviceStrategy("cpu:1")
    with strategy.scope():
        assert type(shoal.Variable(1.0)) is shoal.Variable
        assert (strategy.num_replicas, strategy.device) == (1, torch.device("cpu:1"))
    with shoal.OneDeviceStrategy("meta").scope():
        assert torch.ones(1).is_meta
        (batch,) = strategy.distribute_dataset(DataLoader(range(2), 2, shuffle=True))
    assert sorted(batch.tolist()) == [0, 1]


@pytest.mark.parametrize(
    ("gpus", "compute", "home"),
    [(0, ["cpu:0"], "cpu:0"), (1, ["cuda:0"], "cuda:0"), (2, ["cuda:0", "cuda:1"], "cpu:0")],
)
def test_central_storage_placement(monkeypatch, gpus, compute, home):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    assert devices.device_list(None) == named(*compute)
    assert devices.central_device(named(*compute)) == torch.device(home)


def test_central_storage_keeps_one_copy():
    strategy = shoal.CentralStorageStrategy(cpus(2))
    with strategy.scope():
        v, model = shoal.Variable(1.0, aggregation="sum"), strategy.prepare(nn.Linear(1, 1))
    strategy.run(lambda: v.assign_add(v * (me() + 1)))
    assert (strategy.is_chief, listed(strategy, v)) == (True, [4])
    assert strategy.parameter_devices == (torch.device("cpu:0"),)
    assert len({copy.weight.data_ptr() for copy in (model, *strategy.local_results(model))}) == 1


def test_xla_placement():
    host = named("xla:10", "cpu", "xla:2", "xla:1", "xla:0")
    cores = named("xla:0", "xla:1", "xla:2", "xla:10")
    assert devices.xla_cores(host, None) == cores
    assert devices.xla_cores(host, 2) == cores[:2]
