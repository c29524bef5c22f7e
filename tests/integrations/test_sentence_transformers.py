"""The trainers of sentence-transformers give their own one-process results.

`encoder_jobs.py` has the cases. Only the bodies import it, as they run in the server.
"""

import random
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from tests.support.harness import execute, run, script
from tests.support.served import served

USUAL = "evaluators and checkpoints"
SEVERAL = "several datasets, a guide and a classifier"
FURTHER = [
    *(SEVERAL, "triplets", "scores", "Matryoshka", "Matryoshka at random", "adaptive layers"),
    *("cached", "cached Matryoshka", "cached with a guide", "a second model", "labels in groups"),
    *("the greatest token", "the first token", "a loss that reads the padding"),
    *("a loss with state", "accumulation", "checkpointing", "model_init"),
    *("a cross-encoder", "a sparse encoder"),
]


@served
def test_it_trains_evaluates_and_saves_as_the_stock_one_with_less_work():
    from tests.integrations import encoder_jobs as jobs

    jobs.check(2, [USUAL])


@pytest.mark.extra
@pytest.mark.parametrize("name", FURTHER)
@served
def test_it_does_so_with_other_losses_models_and_settings(name):
    from tests.integrations import encoder_jobs as jobs

    jobs.check(2, [name])


@pytest.mark.extra
@pytest.mark.parametrize("name", [USUAL, SEVERAL, "cached", "a second model", "a cross-encoder"])
@served
def test_it_does_so_sharded_on_three_replicas(name):
    from tests.integrations import encoder_jobs as jobs

    jobs.check(3, [name], shard=True)


@pytest.mark.extra
@pytest.mark.parametrize("shard", [False, True])
@served
def test_a_class_that_inherits_from_both_trainers_does_so_too(shard):
    from tests.integrations import encoder_jobs as jobs

    jobs.check(2, [USUAL], "recipe", shard)


@pytest.mark.extra
@pytest.mark.parametrize("number", range(3))
@served
def test_it_does_so_for_a_case_drawn_at_random(number):
    from tests.integrations import encoder_jobs as jobs

    draw = random.Random(number)
    replicas, small = draw.choice([2, 3, 4]), draw.choice([0, 100, 1 << 15])
    jobs.check(replicas, [draw.choice(FURTHER)], shard=draw.random() < 0.5, small=small)


@pytest.mark.extra
@pytest.mark.parametrize("shard", [False, True])
@served
def test_it_resumes_on_another_number_of_replicas(shard):
    from tests.integrations import encoder_jobs as jobs

    def fit(strategy, way, shard, resume=None):
        return jobs.fit(strategy, way, USUAL, shard, resume, load_best_model_at_end=False)[0][0]

    jobs.save_models()
    (expected,) = run(1, fit, "stock", False)
    run(2, fit, "ours", shard)
    for weights in run(3, fit, "ours", shard, f"{USUAL} on 2/checkpoint-2"):
        assert_close(weights, expected, rtol=1e-6, atol=1e-7)


@pytest.mark.extra
@pytest.mark.parametrize("who", ["the chief", "all", "all, sharded"])
@served
def test_a_script_encodes_and_saves_the_model_itself(who):
    from tests.integrations import encoder_jobs as jobs

    def job(strategy):
        model = jobs.trainer_for(strategy, "ours", USUAL, "sharded" in who).model
        if strategy.is_chief or who != "the chief":
            model.save_pretrained("final")
        sentences = jobs.texts(33)  # The last batch has fewer rows than there are replicas.
        return sentences, model.encode(sentences, convert_to_tensor=True)

    jobs.save_models()
    for sentences, embeddings in run(2, job):
        assert type(embeddings) is torch.Tensor
        assert_close(embeddings, jobs.load("final").encode(sentences, convert_to_tensor=True))
    assert "# tensor([[1.0000" in Path("final/README.md").read_text()


SCRIPT = """
import shoal
from tests.integrations import encoder_jobs as jobs

strategy = shoal.get_strategy()
if strategy.is_chief:
    jobs.save_models()
strategy.barrier()
jobs.trainer_for(strategy, "ours", "{}", per_device_train_batch_size=6).train()
"""


@pytest.mark.extra
def test_the_check_agrees(tmp_path):
    path, root = script(tmp_path, SCRIPT.format(SEVERAL)), Path(__file__).parents[2]
    paths = {"PYTHONPATH": f"{root}:{root / 'src'}"}
    done = execute("shoal", "check", "-n", 2, path, cwd=tmp_path, env=paths)
    assert "Same: over" in done.stdout, done.stdout + done.stderr
