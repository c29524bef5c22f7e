"""A search that is like an earlier one runs on each replica's own prompts, with no exchanges."""

import copy
from unittest import mock

import pytest
import torch

from shoal import MismatchError
from tests.support import cuda
from tests.support.harness import run
from tests.support.searches import ENDLESS, MODELS, WORDS, is_apart, prompts, random_searches, twins
from tests.support.whole import Multiplications


@pytest.mark.extra
@pytest.mark.parametrize(("replicas", "rows"), [(2, 4), (3, 7), (5, 5)])
def test_other_architectures_and_sizes(replicas, rows):
    def job(strategy):
        for name in MODELS if replicas == 2 else ["T5ForConditionalGeneration"]:
            random_searches(strategy, name, rows, 6)

    run(replicas, job)


@pytest.mark.extra
def test_each_replica_does_its_share_of_the_work():
    def job(strategy):
        counts, (plain, model) = [], twins(strategy)
        tokens = torch.randint(3, WORDS, (8, 5))
        assert [is_apart(plain, model, tokens, **ENDLESS) for _ in "ab"] == [False, True]
        for each in plain, model:
            with Multiplications() as work:
                each.generate(tokens, **ENDLESS)
            counts.append(work.count)
        assert counts[1] <= 0.6 * counts[0]
        assert "generate" not in vars(copy.deepcopy(model))

    run(2, job)


@pytest.mark.extra
def test_a_search_without_evidence_goes_token_by_token():
    def centred(_, scores):
        return scores - scores.mean(0)

    def job(strategy):
        plain, model = twins(strategy)
        batch = prompts(4)

        def second_is_apart(batch=batch, **options):
            return [is_apart(plain, model, **batch, **ENDLESS | options) for _ in "ab"][1]

        assert second_is_apart()
        assert not is_apart(plain, model, **prompts(4, width=9), **ENDLESS)
        assert is_apart(plain, model, **prompts(4, width=7), **ENDLESS)
        longer = {"max_new_tokens": 9, "min_new_tokens": 9}
        assert [is_apart(plain, model, **batch, **longer) for _ in "ab"] == [False, True]
        assert not second_is_apart(do_sample=True)
        assert not second_is_apart(logits_processor=[centred])
        assert not second_is_apart(max_time=1000.0)
        assert not second_is_apart(max_time=1000.0 if strategy.is_chief else None)
        assert not second_is_apart(prompts(1))
        with strategy.alone():
            is_apart(plain, model, **prompts(4 + strategy.replica_id), **ENDLESS)

        def centre(module, args, output):
            output.logits = centred(None, output.logits)

        with plain.register_forward_hook(centre), model.register_forward_hook(centre):
            assert not second_is_apart()
        assert second_is_apart()
        for each in plain, model:
            each.train().model.layers[0].self_attn.attention_dropout = 0.5
        assert not second_is_apart()

        rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
        plain, model = twins(strategy, rope_parameters=rope, max_position_embeddings=4)
        assert not second_is_apart()

    run(2, job)


@pytest.mark.extra
def test_a_replica_s_error_and_unlike_prompts_are_reported():
    def job(strategy):
        plain, model = twins(strategy)
        tokens = torch.randint(3, WORDS, (4, 5))
        is_apart(plain, model, tokens, **ENDLESS)
        with pytest.raises(ValueError, match="penalty"):
            model.generate(tokens, repetition_penalty=-1.0, **ENDLESS)
        if strategy.is_chief:  # It fails only while the replicas are apart.
            once = [MemoryError, *[mock.DEFAULT] * 9]
            mock.patch("torch.argmax", wraps=torch.argmax, side_effect=once).start()
        result = model.generate(tokens, **ENDLESS)
        mock.patch.stopall()
        assert torch.equal(result, plain.generate(tokens, **ENDLESS))
        with pytest.raises(MismatchError, match="different batches"):
            model.generate(tokens - strategy.replica_id, **ENDLESS)

    run(2, job)


@pytest.mark.extra
def test_unlike_settings_are_reported():
    def job(strategy):
        plain, model = twins(strategy)
        batch = prompts(4)
        assert [is_apart(plain, model, **batch, **ENDLESS) for _ in "ab"] == [False, True]
        with pytest.raises(MismatchError):  # noqa: PT012
            model.generate(**batch, **ENDLESS | {"max_new_tokens": 4 + strategy.replica_id})
            strategy.any(False)  # The replica that finishes first learns of it here.

    run(2, job)


@pytest.mark.extra
def test_adapters_between_steps_of_training():
    def job(strategy):
        import peft

        plain, _ = twins(strategy)
        config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False)
        plain = peft.get_peft_model(plain, config)
        model, batch, found = strategy.distribute(copy.deepcopy(plain)), prompts(4), []
        optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (plain, model)]
        for _ in range(3):
            for each, optimizer in zip((plain, model), optimizers, strict=True):
                each.train()(**batch).logits.square().mean().backward()
                optimizer.step(), optimizer.zero_grad()
            found.append(is_apart(plain.eval(), model.eval(), **batch, **ENDLESS))
        assert found == [False, True, True]

    run(2, job)


@pytest.mark.extra
def test_a_sharded_model_stays_in_step():
    def job(strategy):
        plain, _ = twins(strategy)
        model, batch = strategy.distribute(copy.deepcopy(plain), shard=True), prompts(4)
        assert not any(is_apart(plain, model, **batch, **ENDLESS) for _ in "ab")

    run(2, job)


@pytest.mark.extra
def test_on_gpus():
    def job(strategy):
        plain, model = (each.cuda() for each in twins(strategy))
        batch = {key: each.cuda() for key, each in prompts(4).items()}
        assert [is_apart(plain, model, **batch, **ENDLESS) for _ in "abc"] == [False, True, True]

    cuda.run(2, job)
