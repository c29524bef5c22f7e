"""Variables and their names, on two threads and, where that means something, two processes."""

import pytest
import torch
from torch import nn

import shoal
from shoal import MirroredVariable, PerReplica, SyncOnReadVariable, Variable, naming
from tests.support.harness import outcomes
from tests.support.strategies import cpus, listed, me, merging


@pytest.fixture
def strategy():
    strategy = shoal.MirroredStrategy(cpus(2))
    with strategy.scope():
        yield strategy


@pytest.fixture(params=["threads", "processes"])
def on_two(request):
    """Calls `fn(strategy)` in cross-replica context, on two replicas."""

    def call(strategy, fn):
        if len(strategy.devices) == 1:
            return shoal.replica_context().merge_call(fn)
        with strategy.scope():
            return fn(strategy)

    def check(fn):
        if request.param == "threads":
            return call(shoal.MirroredStrategy(cpus(2), concurrent=True), fn)
        assert outcomes(2, lambda: call(shoal.auto_strategy(), fn)) == [None, None]

    return check


def parts(strategy, variable):
    """Every replica's component, wherever it is."""
    return strategy.gather(strategy.run(lambda: variable.read_value()[None])).tolist()


def pause():
    merging(lambda _: None)()


@pytest.mark.parametrize("n", [2, 3])
def test_a_variable_made_in_run_is_made_once(n):
    strategy = shoal.MirroredStrategy(cpus(n))
    v = strategy.run(lambda: (Variable(torch.rand(())), pause())[0])
    assert (type(v), listed(strategy, v)) == (MirroredVariable, [v.item()] * n)


def test_a_variable_starts_from_the_chiefs_value(on_two):
    def check(strategy):
        assert parts(strategy, strategy.run(lambda: Variable(1.0 + 2 * me()))) == [1, 1]

    on_two(check)


@pytest.mark.parametrize(
    ("options", "kind", "aggregation"),
    [
        ({}, MirroredVariable, "none"),
        ({"aggregation": None}, MirroredVariable, shoal.Aggregation.NONE),
        (
            {"synchronization": "on_write", "aggregation": shoal.Aggregation.MEAN},
            MirroredVariable,
            "mean",
        ),
        (
            {"synchronization": shoal.Synchronization.ON_READ, "aggregation": "sum"},
            SyncOnReadVariable,
            "sum",
        ),
    ],
)
def test_the_kind_of_variable(strategy, options, kind, aggregation):
    before, _, after = strategy.run(
        lambda: (Variable(1.0, **options), pause(), Variable(1.0, **options))
    )
    assert {(type(v), v.aggregation) for v in (Variable(1.0, **options), before, after)} == {
        (kind, aggregation)
    }


@pytest.mark.parametrize("make", [Variable, naming.get_variable])
@pytest.mark.parametrize(
    ("setting", "value"),
    [("synchronization", "none"), ("synchronization", "x"), ("aggregation", "x")],
)
def test_bad_settings_are_named(strategy, make, setting, value):
    with pytest.raises(ValueError, match=f"`v` cannot have the {setting} '{value}'"):
        make(name="v", value=1.0, **{setting: value})


def test_cross_replica_writes(on_two):
    def check(strategy):
        a, b, c = Variable(1.0), Variable(1.0), Variable(5.0)
        assert [
            a.assign(6),
            b.assign_add(6),
            b.assign_add(2, read_value=False),
            c.assign_sub(2),
        ] == [6, 7, None, 3]
        assert [parts(strategy, v) for v in (a, b, c)] == [[6, 6], [9, 9], [3, 3]]

    on_two(check)


def test_replicas_cannot_write_without_an_aggregation(on_two):
    def check(strategy):
        with pytest.raises(ValueError, match="aggregation="):
            strategy.run(Variable(1.0).assign, (5.0,))

    on_two(check)


def test_summed_writes(strategy):
    v = Variable(1.0, aggregation="sum")
    for shared in 5.0, torch.tensor(5.0):
        with pytest.raises(ValueError, match="ambiguous"):
            strategy.run(v.assign, (shared,))
    strategy.run(lambda: v.assign(torch.tensor(me() + 1.0)))
    assert listed(strategy, v) == [3, 3]


def test_averaged_writes(on_two):
    def check(strategy):
        for method, start, value, expected in [
            ("assign", 1.0, me, 0.5),
            ("assign_add", 1.0, me, 1.5),
            ("assign_sub", 5.0, me, 4.5),
            ("assign", 1.0, lambda: 5, 5),
            ("assign_add", 1.0, lambda: 5, 6),
            ("assign_sub", 5.0, lambda: 1, 4),
        ]:
            v = Variable(start, aggregation="mean")
            strategy.run(lambda write, value: write(value()), (getattr(v, method), value))
            assert parts(strategy, v) == [expected] * 2

    on_two(check)


@pytest.mark.parametrize(
    ("when", "start", "steps", "expected"),
    [
        ("on_write", 3, (7, 13), [[3, 3], [10, 10], [23, 23]]),
        ("on_read", 2, (5, 11), [[2, 2], [7, 12], [18, 34]]),
    ],
)
def test_only_the_first_replica_counts(on_two, when, start, steps, expected):
    def check(strategy):
        v = Variable(start, aggregation="only_first_replica", synchronization=when)
        writes = [
            lambda: None,
            lambda: v.assign_add(steps[0] * (me() + 1)),
            lambda: v.add_(steps[1] * (me() + 1)),
        ]
        for write, both in zip(writes, expected, strict=True):
            strategy.run(write)
            assert (parts(strategy, v), v.read_value()) == (both, both[0])

    on_two(check)


def test_sync_on_read(on_two):
    def check(strategy):
        total, mean = Variable(1.0, None, "sum", "on_read"), Variable(4.0, None, "mean", "on_read")
        strategy.run(lambda: (total.assign_add(2 + me()), mean.assign(6 * me())))
        assert (parts(strategy, total), parts(strategy, mean)) == ([3, 4], [0, 6])
        for v, expected in (total, 7), (mean, 3):
            assert [v.read_value(), v.get(), v + 0, torch.abs(v), float(v)] == [expected] * 5

    on_two(check)


def test_components_regroup_to_their_variable(strategy):
    v = Variable(1.0, None, "sum", "on_read")
    assert all(each is v for each in strategy.run(lambda: (v, v.get())))
    first, second = strategy.local_results(v)
    assert first is v.get("cpu") is not second is v.get("cpu:1")


def test_cross_replica_writes_to_sync_on_read(on_two):
    def check(strategy):
        for how, write, before, after, reads in [
            ("sum", lambda v: strategy.update(v, lambda part: part.assign(5)), 2, [5, 5], 10),
            ("sum", lambda v: v.assign(6), 2, [3, 3], 6),
            ("mean", lambda v: v.assign(6), 1, [6, 6], 6),
        ]:
            v = Variable(1.0, None, how, "on_read")
            assert v.read_value() == before
            write(v)
            assert (parts(strategy, v), v.read_value()) == (after, reads)
        assert Variable(0, None, "sum", "on_read").assign(7) == 7

    on_two(check)


@pytest.mark.parametrize("options", [(), ("sum", "on_read")])
def test_lazy_initialisation(on_two, options):
    def check(strategy):
        v = strategy.run(lambda: Variable(lambda: 2.0, "v", *options, lazy=True))
        assert (v.is_initialized, Variable(1.0).is_initialized) == (False, True)
        with pytest.raises(RuntimeError, match="initialize"):
            v.read_value()
        v.initialize()
        assert (v.is_initialized, parts(strategy, v)) == (True, [2, 2])

    on_two(check)


@pytest.mark.parametrize("make", [lambda: nn.LazyLinear(1), lambda: nn.Linear(1, 1)])
def test_modules_built_in_run_are_mirrored(strategy, make):
    def build(x):
        def layer():
            prepared = strategy.prepare(make())
            prepared(x)
            return prepared

        with naming.variable_scope("common"):
            return layer(), layer(), pause() or layer()

    x = next(iter(strategy.distribute_dataset([torch.ones(2, 1)])))
    variables = [
        v for layer in strategy.run(build, (x,)) for v in strategy.variables(layer).values()
    ]
    assert [v.name for v in variables] == [
        f"common/linear{n}/{p}" for n in ("", "_1", "_2") for p in ("weight", "bias")
    ]
    assert all(
        type(v) is MirroredVariable and torch.equal(*strategy.local_results(v)) for v in variables
    )


def test_recurrent_layers_built_in_run(strategy):
    def work():
        x = torch.arange(5.0).expand(2, 2, 5)
        with naming.label("lstm") as label:
            return label, *(
                strategy.prepare(nn.LSTM(5, 300, batch_first=True))(each)[0]
                for each in (x, x.flip(1))
            )

    labels, *outputs = strategy.run(work)
    assert labels.values == ("lstm", "replica_1/lstm")
    assert [(o.values[0].shape, torch.equal(*o.values)) for o in outputs] == [
        ((2, 2, 300), True)
    ] * 2


def test_writes_that_do_not_fit_are_refused(strategy):
    v = Variable([1, 2])
    with pytest.raises(TypeError, match="does not fit"):
        v.assign(0.5)
    with pytest.raises(ValueError, match="shape"):
        v.assign([1, 2, 3])
    with pytest.raises(ValueError, match="reduce_to"):
        strategy.update(v, torch.Tensor.add_, (PerReplica([1, 2]),))
    v *= 2
    assert listed(strategy, v) == [[2, 4]] * 2


def test_replicas_cannot_write_to_a_variable_from_outside_the_scope():
    strategy = shoal.MirroredStrategy(cpus(2))
    with pytest.raises(RuntimeError, match="scope"):
        strategy.run(Variable(0.0).assign_add, (1,))


def test_names(on_two):
    def check(strategy):
        names = [
            "foo",
            None,
            *(f"foo{i}" for i in range(5)),
            "foo/bar",
            "foo_1/bar",
            "foo_1/bar_1",
            "foo/bar_1",
        ]
        made = strategy.run(lambda: [Variable(1.0, name) for name in names])
        assert [v.name for v in made] == [name or "Variable" for name in names]
        assert len(set(made)) == len(names)
        assert strategy.run(lambda: Variable(1.0, f"foo_{me()}")).name == "foo_0"

    on_two(check)


def test_different_names_are_an_error(on_two):
    def check(strategy):
        with pytest.raises(RuntimeError, match="`bar`"):
            strategy.run(lambda: Variable(1.0, ["foo", "bar"][me()]))

    on_two(check)


def construct(name):
    return Variable(1.0, name)


def get(name):
    return naming.get_variable(name, 1.0)


@pytest.mark.parametrize("make", [construct, get])
def test_variable_scopes(strategy, make):
    def work():
        first = make("var0")
        with naming.variable_scope("common"):
            return first, make("var1"), pause() or make("var2"), make("var3")

    names = ["var-main0", "var0", "common/var1", "common/var2", "common/var3"]
    assert [v.name for v in (make("var-main0"), *strategy.run(work))] == names
    with naming.variable_scope("main"):
        made = make("var-main0"), *strategy.run(work)
    assert [v.name for v in made] == [f"main/{name}" for name in names]
    assert make is construct or naming.get_variable("main/var0") is made[1]


@pytest.mark.parametrize(
    ("make", "names"), [(construct, ["main/a", "main/b", "main/foo/c"]), (get, "abc")]
)
def test_name_scopes(strategy, make, names):
    def work():
        b = make("b")
        with naming.name_scope("foo"):
            return b, merging(lambda _: make("c"))()

    with naming.name_scope("main"):
        made = make("a"), *strategy.run(work)
    found = [[part.name for part in strategy.local_results(v)] for v in made]
    assert found == [[name, f"{name}/replica_1"] for name in names]


def test_labels(strategy):
    def work(*scope):
        with naming.name_scope(*scope):
            with naming.label("a") as a:
                pause()
            with naming.label("b") as b:
                return a, b

    with torch.profiler.profile() as profile, naming.name_scope("main"):
        a, b = strategy.run(work, ("foo",))
    assert (a.values, b.values[1]) == (
        ("main/foo/a", "main/replica_1/foo/a"),
        "main/replica_1/foo/b",
    )
    assert "main/foo/a" in {event.name for event in profile.events()}
    assert strategy.run(work, (None, "foo"))[0].values == ("foo/a", "replica_1/foo/a")


class Model:
    def __init__(self):
        self.a, self.b = Variable(1.25, aggregation="mean"), Variable(2.0)

    def __call__(self, k=2, with_b=False):
        return k * self.a + self.b if with_b else k * self.a


@pytest.mark.slow
@pytest.mark.xfail(torch.__version__ < "2.10", reason="Threads race to compile.", strict=False)
@pytest.mark.extra_for(on_two="processes")
def test_compiled_functions_use_each_replicas_live_components(on_two):
    def check(strategy):
        def both(fn, *args):
            return strategy.gather(strategy.run(lambda *a: fn(*a)[None], args)).tolist()

        model, compile = Model(), torch.compile(backend="aot_eager", fullgraph=True)
        f = compile(lambda model, k=2, with_b=False: model(k, with_b))
        g = compile(lambda model, with_b=False: f(model, 2, with_b) + 1)
        assert [both(f, model), both(g, model), both(g, model, True)] == [
            [2.5] * 2,
            [3.5] * 2,
            [5.5] * 2,
        ]
        assert (
            both(lambda: torch.stack(torch.autograd.grad(g(model, True), [model.a, model.b])))
            == [[2, 1]] * 2
        )
        assert both(f, model, strategy.run(lambda: 5 - 2 * me())) == [6.25, 3.75]

        model.a.assign(3)
        own = Variable(0.0, None, "sum", "on_read")
        strategy.run(lambda: own.assign(me()))
        assert both(compile(lambda: f(model) + own)) == [6, 7]
        strategy.run(lambda: (g(model) * (me() + 1)).backward())
        assert both(lambda: model.a.grad) == [2, 4]
        assert model.b.grad is None

    on_two(check)


def test_no_way_of_writing_leaves_components_different(strategy):
    v, count = Variable([1.0, 2.0]), Variable(0, aggregation="sum")
    nn.init.constant_(v, 3)
    v.data.sub_(1)
    v[0] += 1
    assert listed(strategy, v) == [[3, 2]] * 2
    assert (v != 2).tolist() == [True, False]
    strategy.run(lambda: count.assign_add(len("ab")))
    assert count == 4
    with pytest.raises(ValueError, match="once for each"):
        strategy.run(lambda: count.mul_(2))


def test_a_read_by_one_worker_alone_is_explained():
    def work():
        strategy = shoal.MultiWorkerMirroredStrategy(cpus(2))
        with strategy.scope():
            v = Variable(1.0, None, "sum", "on_read")
        assert strategy.is_chief or v.shape == ()
        v.item() if strategy.is_chief else strategy.barrier()

    for error in outcomes(2, work):
        assert isinstance(error, shoal.MismatchError)
        assert "replica 2: barrier()" in str(error)
