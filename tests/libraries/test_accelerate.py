"""Accelerate's scripts with the one line, against the same scripts in one process."""

import os
import random
import re
import sys
from argparse import Namespace
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import shoal
from shoal import libraries
from tests.support.harness import assert_all_raised, outcomes, unless_failed
from tests.support.served import served


def launch(replicas, script, *args, **options):
    """With the variables that make `Accelerator(cpu=True)` form a process group."""

    def work():
        torch.set_default_dtype(torch.float64)
        return script(*args, **options)

    def variables(rank):
        return {"LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": str(replicas), "OMP_NUM_THREADS": "1"}

    return outcomes(replicas, work, env=variables if replicas > 1 else None, timeout=20)


def compare(replicas, script, tolerance=1e-10, **options):
    """Returns the job's results. `script` takes a folder, and what stands for the one line."""
    (plain,) = unless_failed(launch(1, script, Path("one"), lambda model, **_: model, **options))
    results = unless_failed(launch(replicas, script, Path("job"), shoal.distribute, **options))
    for result in results:
        torch.testing.assert_close(result[0], plain[0], rtol=0, atol=tolerance)
    torch.testing.assert_close(results[0][1], plain[1], rtol=0, atol=tolerance)
    names = [{p.relative_to(each) for p in Path(each).rglob("*")} for each in ("one", "job")]
    assert names[0] == names[1]
    return results


def network():
    return nn.Sequential(nn.Linear(6, 16), nn.Dropout(0.2), nn.Tanh(), nn.Linear(16, 6))


def weights_of(model):
    return [each.tolist() for each in model.parameters()]


def diffusion(folder, line, is_first=False, precision="no", shard=False):
    """Shaped like diffusers' examples. Returns what all replicas have, and what the chief saw."""
    from accelerate import Accelerator
    from accelerate.tracking import GeneralTracker
    from accelerate.utils import ProjectConfiguration, set_seed

    class Tracker(GeneralTracker):
        name, requires_logging_directory, tracker = "list", False, None

        def log(self, values, step):
            seen.append(values["loss"])

    seen, torch_type = [], torch.float64 if precision == "no" else torch.float32
    torch.set_default_dtype(torch_type)
    torch.manual_seed(0)
    model = line(network(), shard=shard) if is_first else network()
    accelerator = Accelerator(
        cpu=True,
        gradient_accumulation_steps=2,
        mixed_precision=precision,
        log_with=Tracker(),
        project_config=ProjectConfiguration(str(folder), automatic_checkpoint_naming=True),
    )
    set_seed(1, device_specific=True)
    model = model if is_first else line(model, shard=shard)
    with accelerator.main_process_first(), accelerator.local_main_process_first():
        loader = DataLoader(torch.randn(23, 6), 5, shuffle=True)
    optimizer = torch.optim.Adam(model.parameters(), 0.01 * accelerator.num_processes)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)
    model, optimizer, loader, schedule = accelerator.prepare(model, optimizer, loader, schedule)
    accelerator.init_trackers("run")
    before, outputs = weights_of(model), []

    @torch.no_grad()
    def sample():
        return model(model(torch.randn(4, 6, generator=torch.Generator().manual_seed(2)))).tolist()

    for epoch in range(3):
        if epoch == 2:
            accelerator.load_state(folder / "checkpoints/checkpoint_0")
        model.train()
        for x in loader:
            with accelerator.accumulate(model):
                loss = (model(x + (noise := torch.randn_like(x))) - noise).square().mean()
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step(), schedule.step(), optimizer.zero_grad()
            accelerator.log({"loss": accelerator.reduce(loss, "sum").item()})
        model.eval()
        if accelerator.is_main_process or shard:
            accelerator.save_state()  # With automatic names, it waits for everyone.
            seen.append(sample())
        outputs.append(sample())
        with torch.no_grad():
            outputs += [accelerator.gather_for_metrics(model(x)).tolist() for x in loader]
    accelerator.save_model(accelerator.unwrap_model(model, keep_fp32_wrapper=False), folder / "end")
    accelerator.end_training()
    assert weights_of(model) != before
    report = shoal.get_strategy().explain(model) if line is shoal.distribute else ""
    return (weights_of(model), outputs), seen, report


@pytest.mark.parametrize(
    ("replicas", "options"),
    [
        (2, {}),
        (3, {"is_first": True}),
        (2, {"shard": True}),
        pytest.param(2, {"precision": "bf16", "tolerance": 0.03}, marks=pytest.mark.extra),
        pytest.param(5, {}, marks=pytest.mark.extra),
    ],
)
@served
def test_a_script_gives_its_one_process_run(replicas, options):
    from safetensors.torch import load_file

    chiefs, *others = compare(replicas, diffusion, **options)
    assert int(re.search(r"This one does (\d+)%", chiefs[2])[1]) <= 60
    assert options.get("shard") or not any(seen for _, seen, _ in others)
    saved = [load_file(f"{each}/end/model.safetensors") for each in ("one", "job")]
    torch.testing.assert_close(*saved, rtol=0, atol=options.get("tolerance", 1e-10))


def shuffled(folder, line, seed):
    """Guards, waits, files and calls in a random order, each on a line of its own."""
    from accelerate import Accelerator, utils

    accelerator = Accelerator(cpu=True)
    torch.manual_seed(0)
    model, x = line(network()), torch.randn(7, 6)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    folder.mkdir()
    both, chiefs, log = [], [], folder / "log.txt"
    infer = torch.no_grad()(lambda: model(x).sum().item())

    def note():
        with log.open("a") as file:
            file.write("x")

    names = locals() | {"torch": torch, "utils": utils}
    guard, wait = "if accelerator.is_main_process:", "accelerator.wait_for_everyone()"
    pieces = [
        "optimizer.zero_grad(); model(x).square().mean().backward(); optimizer.step()",
        "both.append(infer())",
        "note()",
        "note(); both.append(len(log.read_text()))",
        f"{guard} chiefs.append(infer())",  # Its dropout draws, as one process's would.
        f"{guard} torch.rand(3)",
        f"{guard} model.eval()\nboth.append(infer())",  # One process goes on without dropout.
        f"{guard} model[1].train()\nboth.append(infer())",
        f"{guard} chiefs.append(infer())\n{wait}\nx.copy_(torch.randn(7, 6))",
        f"{guard} {wait}\nelse: {wait}",
        f"{guard}\n with accelerator.main_process_first(): chiefs.append(infer())",
        f"{wait}\nwith accelerator.main_process_first(): both.append(infer())",
        f"got = [0]\n{guard} got = [1]\nboth += utils.broadcast_object_list(got)",
        f"got = torch.zeros(())\n{guard} got += 2\nboth.append(utils.broadcast(got).item())",
        f"{guard} accelerator.set_trigger()\nboth.append(accelerator.check_trigger())",
    ]
    pieces *= 3
    random.Random(seed).shuffle(pieces)
    exec("\n".join(pieces), names)
    return (both, weights_of(model)), chiefs


@pytest.mark.parametrize(
    ("replicas", "seed"), [(3, 0), pytest.param(2, 1, marks=pytest.mark.extra)]
)
@served
def test_guards_may_come_in_any_order(replicas, seed):
    compare(replicas, shuffled, seed=seed)


def generates(folder, line):
    from accelerate import Accelerator
    from transformers import GPT2Config, GPT2LMHeadModel

    accelerator = Accelerator(cpu=True)
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=2, eos_token_id=0)
    model, prompts = line(GPT2LMHeadModel(config).eval()), torch.randint(1, 20, (4, 3))
    both, chiefs = [], []
    for _ in range(2):
        if accelerator.is_main_process:
            chiefs.append(model.generate(prompts, max_new_tokens=3, do_sample=True).tolist())
        accelerator.wait_for_everyone()
        both.append(model.generate(prompts, max_new_tokens=3, do_sample=True).tolist())
    return both, chiefs


@pytest.mark.extra
@served
def test_the_chief_may_generate_under_a_guard():
    compare(2, generates)


def distributed(shard=False):
    from accelerate import Accelerator

    return Accelerator(cpu=True), shoal.distribute(network(), shard=shard)


def draws_under_a_guard():
    accelerator, model = distributed()
    if accelerator.is_main_process:
        torch.rand(1)
    model(torch.randn(4, 6))


def uses_shards_under_a_guard(use):
    accelerator, model = distributed(shard=True)
    if accelerator.is_main_process:
        with torch.no_grad(), pytest.raises(shoal.ShoalError, match=r"accelerator\.is_main_proc"):
            use(accelerator, model)
    accelerator.wait_for_everyone()


@served
def test_what_cannot_be_right_under_a_guard_names_it():
    assert_all_raised(launch(2, draws_under_a_guard), shoal.MismatchError, "wait_for_everyone()")
    unless_failed(launch(2, uses_shards_under_a_guard, lambda _, model: model(torch.ones(4, 6))))
    unless_failed(launch(2, uses_shards_under_a_guard, lambda a, model: a.save_model(model, "m")))


def comes_too_late():
    from accelerate import Accelerator

    def refused(phrase):
        return pytest.raises(shoal.ShoalError, match=f"Accelerate.*{phrase}")

    def scales():
        assert accelerator.num_processes == 2
        shoal.distribute(network())

    accelerator, options = Accelerator(cpu=True), Namespace(num_processes=4)
    assert options.num_processes == 4  # This one is not Accelerate's.
    loader = accelerator.prepare(DataLoader(range(8)))
    with refused("a loader"):
        shoal.distribute(network())
    accelerator.free_memory()
    del loader
    with refused("reads `num_processes`"):
        scales()
    with pytest.raises(ValueError, match="Accelerate"):
        shoal.distribute(nn.parallel.DistributedDataParallel(network()))
    os.environ["ACCELERATE_USE_FSDP"] = "true"
    with refused("shard=True"):
        accelerator.prepare(network())


@served
def test_a_distributed_path_that_was_taken_is_refused():
    unless_failed(launch(2, comes_too_late))


def looks():
    from accelerate import PartialState
    from accelerate.state import AcceleratorState

    def look():
        state = PartialState(cpu=True)
        return state.num_processes, state.process_index, state.is_main_process

    first = look()
    with shoal.get_strategy() as strategy:
        strategy.distribute(network())
        seen = [look()]
        with libraries.showing_the_job(strategy._local.whole):
            assert look() == first
        AcceleratorState._reset_state(reset_partial_state=True)
        seen.append(look())
    AcceleratorState._reset_state(reset_partial_state=True)
    assert look() == first
    return first, *seen


@served
def test_the_state_may_be_remade_and_is_its_own_again_after_close():
    assert unless_failed(launch(2, looks)) == [
        ((2, 0, True), (1, 0, True), (1, 0, True)),
        ((2, 1, False), (1, 0, False), (1, 0, False)),
    ]


@pytest.mark.slow
def test_accelerate_may_be_imported_after_the_line():
    def script():
        shoal.distribute(network())
        assert "accelerate" not in sys.modules
        from accelerate import Accelerator

        return Accelerator(cpu=True).is_main_process

    assert launch(2, script) == [True, False]
