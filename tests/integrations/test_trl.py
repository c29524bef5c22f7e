"""Each of TRL's trainers gives its own one-process results, with the work divided."""

import asyncio
import random
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import shoal
from shoal.base.errors import ShoalError
from tests.integrations.trl_jobs import build, fit, odd_words, save_models
from tests.support.harness import ROOT, case, execute, run, script
from tests.support.served import served

KINDS = "SFT", "DPO", "KTO", "Reward", "GRPO", "RLOO", "Distillation"
DROPOUT = {"attention_dropout": 0.1}


def check(replicas, cases, most=None, **model):
    """`cases` has a trainer's kind and the options of `build`, by name."""

    def fit_all(strategy):
        return {name: fit(strategy, kind, **options) for name, (kind, options) in cases.items()}

    save_models(**model)
    (expected,) = run(1, fit_all)
    for outcomes in run(replicas, fit_all):
        for name, outcome in outcomes.items():
            with case(name):
                assert expected[name].moved > 1e-4
                # TRL's fused heads work in float32, whatever the model's type.
                assert_close(
                    outcome.logs, expected[name].logs, rtol=1e-4, atol=1e-5, equal_nan=True
                )
                assert_close(outcome.weights, expected[name].weights, rtol=1e-5, atol=1e-6)
                assert most is None or outcome.work <= most * expected[name].work


def with_dropout(kind, **options):
    return kind, options | ({} if kind in ("SFT", "GRPO", "RLOO") else {"disable_dropout": False})


@served
def test_each_trainer_gives_one_process_results_with_half_the_work():
    # The trials of padding take most of the time of so short a run.
    check(2, {kind: (kind, {"skip_padding": kind == "SFT"}) for kind in KINDS[:5]}, most=0.6)


@pytest.mark.extra
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("replicas", [2, 3])
@served
def test_it_does_so_with_dropout_adapters_and_shards(kind, replicas):
    ways = {"plain": {}, "sharded": {"shard": True}, "adapters": {"lora": True}}
    ways |= {"sharded adapters": {"lora": True, "shard": True}}
    cases = {name: with_dropout(kind, **options) for name, options in ways.items()}
    check(replicas, cases, most=0.6, **DROPOUT)


FURTHER = {
    "checkpointing": ("SFT", {"activation_checkpointing": True}),
    "accumulation": ("SFT", {"gradient_accumulation_steps": 2, "loss_type": "dft"}),
    "packed rows": ("SFT", {"packing": True, "max_length": 24, "num_train_epochs": 2}),
    "one packed row": ("SFT", {"padding_free": True, "max_length": None}),
    "checkpointed adapters": ("DPO", {"activation_checkpointing": True, "lora": True}),
    "precomputed references": ("DPO", {"precompute_ref_log_probs": True}),
    "precomputed references of shards": ("KTO", {"precompute_ref_log_probs": True, "shard": True}),
    "a reference that follows": ("DPO", {"sync_ref_model": True, "ref_model_sync_steps": 1}),
    "a loss over the batch": ("GRPO", {"loss_type": "bnpo", "gradient_accumulation_steps": 2}),
    "reused completions": ("GRPO", {"num_iterations": 2, "entropy_coef": 0.1}),
    "a reward model": ("GRPO", {"arguments": {"reward_funcs": ["judge", odd_words]}}),
}


@pytest.mark.extra
@pytest.mark.parametrize("name", FURTHER)
@served
def test_it_does_so_with_other_settings(name):
    check(2, {name: FURTHER[name]}, width=256)  # So wide that hidden states stay split.


SCRIPT = """
from types import SimpleNamespace

from tests.integrations.trl_jobs import build

build(SimpleNamespace(num_replicas={}), "{}").train()  # The run on one process is given the same.
"""


@pytest.mark.extra
@pytest.mark.parametrize("kind", KINDS[:5])
@pytest.mark.parametrize("replicas", [2, 3])
@served
def test_the_check_agrees(kind, replicas):
    save_models()
    path = script(Path.cwd(), SCRIPT.format(replicas, kind))
    paths = {"PYTHONPATH": f"{ROOT}:{ROOT / 'src'}"}
    done = execute("shoal", "check", "-n", replicas, "--steps", 3, path, env=paths)
    assert "Same: over" in done.stdout, done.stdout + done.stderr


# ---- Rewards ----


def score(strategy):
    """Returns the outcome, the column that was logged, and what each function was given."""
    from shoal.integrations.trl import by_group

    seen = {"ranks": [], "later": [], "groups": []}

    def ranks(completions, log_metric, **_):
        """It compares the whole batch, keeps state and draws at random."""
        seen["ranks"].append(len(completions))
        log_metric("calls", len(seen["ranks"]))
        noise = random.random() + torch.rand(()).item()
        return [
            sorted(completions).index(each) * noise * len(seen["ranks"]) for each in completions
        ]

    async def later(bonus, completions, **_):
        await asyncio.sleep(0)
        seen["later"].append(len(bonus))
        return [None if n % 2 else len(each) for n, each in zip(bonus, completions, strict=True)]

    def groups(prompts, completions, bonus, log_metric, log_extra, **_):
        seen["groups"].append(len(prompts))
        assert prompts[::2] == prompts[1::2]
        log_metric("bonus", sum(bonus) / len(bonus))
        log_extra("bonus", bonus)
        return [len(each) > len(completions[n ^ 1]) for n, each in enumerate(completions)]

    trainer = build(
        strategy,
        "GRPO",
        {"reward_funcs": [ranks, later, by_group(groups)]},
        beta=0.0,
        skip_padding=False,
    )
    trainer.train()
    logs = [{k: v for k, v in log.items() if "time" not in k} for log in trainer.state.log_history]
    column = [*trainer._logs["extra"]["bonus"]]
    return (logs[:-1], random.random(), torch.rand(())), column, seen


@served
def test_each_completion_is_scored_once_and_all_get_the_same_rewards():
    save_models()
    ((expected, column, seen),) = run(1, score)
    chief, other = run(2, score)
    for results, *_ in chief, other:
        assert_close(results, expected, rtol=1e-4, atol=1e-5, equal_nan=True)
    assert chief[1:] == (column, seen | {"groups": [4] * 3})
    assert other[2] == {"ranks": [], "later": [], "groups": [2] * 3}


@pytest.mark.extra
@served
def test_a_reward_function_that_raises_on_one_replica_stops_all():
    from shoal.integrations.trl import by_group

    def train(strategy):
        def judge(completions, **_):
            return [1 / (1 - strategy.replica_id)] * len(completions)

        kind = ZeroDivisionError if strategy.replica_id else ShoalError
        with pytest.raises(kind, match="division by zero"):
            build(strategy, "GRPO", {"reward_funcs": by_group(judge)}).train()
        strategy.barrier()

    save_models()
    run(2, train)


@pytest.mark.extra
@pytest.mark.filterwarnings("ignore:You are using `rollout_func`")
@served
def test_what_every_replica_would_repeat_is_refused():
    def make(strategy):
        with pytest.raises(ValueError, match=r"`use_vllm` .* Leave it out"):
            build(strategy, "GRPO", use_vllm=True)
        with pytest.raises(ShoalError, match="repeated_rollouts"):
            build(strategy, "GRPO", {"rollout_func": print})
        shoal.allow("repeated_rollouts")
        build(strategy, "GRPO", {"rollout_func": print})

    save_models()
    run(2, make)


@pytest.mark.extra
@served
def test_a_model_given_by_name_is_not_spread_over_the_gpus():
    def make(strategy):  # TRL's default is "auto" wherever there is a GPU.
        trainer = build(strategy, "DPO", model_init_kwargs={"device_map": {"": "meta"}})
        return [model.device.type for model in (trainer.model, trainer.ref_model)]

    save_models()
    assert run(2, make) == [["cpu", "cpu"]] * 2
