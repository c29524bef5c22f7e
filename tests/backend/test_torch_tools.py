"""The backend under torch's compiler, functional collectives, profiler and plug-in loader."""

import time
import tomllib

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tests.support.backend import LATE, assert_as_on_gloo, carriers, run
from tests.support.harness import ROOT, execute, script


@pytest.mark.slow
def test_compiled_ddp_gives_the_same_weights_as_on_gloo():
    def train(group):
        torch.manual_seed(group.rank())
        model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))
        ddp = torch.compile(DistributedDataParallel(model, process_group=group), backend="eager")
        start, optimizer = model[0].weight.clone(), torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            ddp(torch.randn(4, 8)).exp().mean().backward()
            optimizer.step()
        assert not torch.equal(start, model[0].weight)
        return model.state_dict()

    assert_as_on_gloo(train)


@pytest.mark.slow
def test_the_compiler_traces_none_of_shoals_code():
    def collectives(x, group):
        x, parts = x + 1, [torch.zeros(2), torch.zeros(2)]
        work = dist.all_reduce(x, group=group, async_op=True)
        work.wait()
        work.is_completed()
        dist.broadcast(y := work.get_future().wait()[0] * 2, 1, group)
        dist.all_gather(parts, x * y, group, async_op=True).wait()
        dist.reduce(x, 0, dist.ReduceOp.MAX, group)
        dist.scatter(y, parts if group.rank() == 0 else None, 0, group)
        dist.barrier(group)
        return y + 1, parts

    def compiled(group):
        time.sleep(LATE * group.rank())
        found = torch.compile(collectives, backend="eager")(torch.ones(2) * group.rank(), group)
        traced = {code().co_filename for code in torch._dynamo.convert_frame.input_codes.seen}
        assert [name for name in traced if name.startswith(str(ROOT / "src"))] == []
        return found

    assert_as_on_gloo(compiled)


def functional_collectives(x, group):
    results = [
        functional.all_reduce(x, "sum", group),
        functional.broadcast(x, 1, group),
        functional.all_gather_tensor(x, 1, group),
        functional.reduce_scatter_tensor(x, "max", 0, group),
        *functional.all_reduce_coalesced([x, x[0]], "min", group),
        *functional.all_gather_into_tensor_coalesced([x, x[0].long()], group),
        *functional.reduce_scatter_tensor_coalesced([x, x[0]], "sum", [0, 0], group),
    ]
    return [result + 1 for result in results]


@pytest.mark.parametrize("compiler", [None, "aot_eager"])
def test_functional_collectives_give_what_gloo_gives_through_shared_memory(compiler):
    def check(rank):
        fn, x = functional_collectives, torch.arange(8.0).view(2, 4) * (rank - 0.5) * 2
        # Gloo cannot gather tensors of two dtypes at once.
        expected = fn(x.long(), dist.new_group(backend="gloo"))
        is_whole = torch.__version__ >= "2.13"  # Older ones may break the graph at our group.
        fn = torch.compile(fn, backend=compiler, fullgraph=is_whole) if compiler else fn
        time.sleep(LATE * rank)
        torch.testing.assert_close(fn(x, dist.group.WORLD), expected, check_dtype=False)
        return [name for name in carriers(lambda: fn(x, dist.group.WORLD)) if name != "shoal:wait"]

    for names in run(2, check):
        assert len(names) == 7
        assert all(name.startswith("shoal:") for name in names)


def test_the_profiler_names_each_call_and_what_carried_it():
    def calls():
        x, parts = torch.ones(2), [torch.ones(2), torch.ones(2)]
        dist.all_reduce(x)
        dist.broadcast(x, 0)
        dist.reduce(x, 0)
        dist.all_gather(parts, x)
        dist.reduce_scatter(x, parts)
        dist.barrier()
        dist.all_reduce(x, dist.ReduceOp.PRODUCT)

    def check(rank):
        loss = (ddp := DistributedDataParallel(nn.Linear(2, 2)))(torch.ones(2)).sum()
        return carriers(calls), carriers(loss.backward), ddp is not None

    shared = ["all_reduce", "broadcast", "reduce", "all_gather", "reduce_scatter", "barrier"]
    names = [*(f"shoal:{name}" for name in shared), "gloo:all_reduce"]
    assert run(2, check) == [(names, ["shoal:all_reduce"], True)] * 2


@pytest.mark.slow
@pytest.mark.skipif(
    not hasattr(dist.Backend, "_ensure_backend_registered"),
    reason="This torch does not load backends by entry point.",
)
def test_torch_loads_the_backend_when_its_name_is_asked_for(tmp_path):
    # The metadata that an install would write, since the project may run from its sources.
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    target = project["entry-points"]["torch.distributed.backends"]["shoal"]
    (metadata := tmp_path / "shoal-0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: shoal\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(f"[torch.distributed.backends]\nshoal = {target}\n")
    text = """
        import sys
        import torch.distributed as dist

        assert "shoal" not in sys.modules
        dist.init_process_group("shoal", store=dist.HashStore(), rank=0, world_size=1)
        print(type(dist.group.WORLD).__name__)
    """
    done = execute(script(tmp_path, text).stem, cwd=tmp_path, env={"GLOO_SOCKET_IFNAME": "lo"})
    assert done.stdout == "ShoalProcessGroup\n", done.stderr
