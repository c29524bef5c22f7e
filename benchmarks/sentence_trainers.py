"""python -m benchmarks.sentence_trainers: sentence-transformers' trainer, beside its tuned DDP.

The model is a random BERT of all-MiniLM-L6-v2's size, in float32 and with dropout. The loss is
`MultipleNegativesRankingLoss`. A passage has 5 tokens and a log-normal number more, with a median
of 33 and at most 256 in all, and a query is a third as long. Each of DDP's replicas pads only its
own rows. "DDP" gathers its negatives across devices, and so has Shoal's loss; "local" does not.
"""

import os
import tempfile
import warnings
from functools import partial
from itertools import count
from typing import Annotated

import torch
import torch.distributed as dist
import typer
from typer import Option

from shoal.bench.language import side_by_side
from shoal.bench.report import Comparisons
from shoal.bench.runner import Runner
from shoal.bench.timing import take_turns

_WORDS = 30_522


def main(
    sigma: Annotated[list[float], Option(min=0, help="Of the lengths' logarithm.")] = [0.6, 0],  # noqa: B006
    rows: Annotated[int, Option(min=1, help="Pairs for each replica.")] = 8,
    rounds: Annotated[int, Option(min=1, help="Turns for each, on new rows every time.")] = 7,
    steps: Annotated[int, Option(min=1, help="In a turn.")] = 1,
):
    """Time a step on two replicas."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    cases = Runner(2, rounds).job(_time_all, sigma, rows, rounds, steps)
    title = f"A step of `SentenceTransformerTrainer` on 2 replicas, {rows} pairs each"
    Comparisons(title, "sigma", cases).show(False)


def _time_all(strategy, sigmas, rows, rounds, steps):
    import sentence_transformers as stock

    from shoal.integrations import sentence_transformers as ours

    warnings.simplefilter("ignore", FutureWarning)  # Of what the libraries ask of torch.
    torch.set_flush_denormal(True)
    with tempfile.TemporaryDirectory() as folder:
        _save_bert(folder)
        dist.init_process_group("gloo")  # From now on only its first process would save.
        makers = [partial(_trainer, module, folder, rows) for module in (ours, stock)]
        shoal, ddp = side_by_side(strategy, *makers)

        def compare(sigma):
            a_turn = steps * rows * strategy.num_replicas
            pairs = _pairs((rounds + 1) * a_turn, sigma)
            starts = {who: count(0, a_turn) for who in ("Shoal", "DDP", "local")}

            def turn(who):
                start = next(starts[who])
                torch.manual_seed(start)
                ddp.trainer.loss.gather_across_devices = who == "DDP"
                return (shoal if who == "Shoal" else ddp)(
                    pairs.select(range(start, start + a_turn))
                )

            take_turns(starts, 1, turn)  # Shoal holds its trials, and DDP makes its buckets again.
            return take_turns(starts, rounds, turn)

        return {f"{sigma:g}": compare(sigma) for sigma in sigmas}


def _trainer(module, folder, rows):
    import sentence_transformers as stock
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    model = stock.SentenceTransformer(folder, device="cpu", local_files_only=True)
    model.transformers_model.pooler.requires_grad_(
        False
    )  # It is unused, and DDP would wait for it.
    arguments = stock.SentenceTransformerTrainingArguments(
        tempfile.gettempdir(),  # Nothing is saved.
        **{"per_device_train_batch_size": rows, "num_train_epochs": 1, "use_cpu": True},
        **{"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True},
        ddp_find_unused_parameters=False,
    )
    loss = MultipleNegativesRankingLoss(model)
    trainer = module.SentenceTransformerTrainer(model, arguments, loss=loss)
    vars(trainer.accelerator.ddp_handler).update(gradient_as_bucket_view=True, static_graph=True)
    return trainer


def _pairs(rows, sigma):
    import datasets

    def texts(scale):
        lengths = (5 + (3.5 + sigma * torch.randn(rows)).exp()).clamp(max=256) * scale
        numbers = [torch.randint(1, _WORDS, (int(length),)).tolist() for length in lengths]
        return [" ".join(f"w{number}" for number in each) for each in numbers]

    torch.manual_seed(0)
    return datasets.Dataset.from_dict({"query": texts(1 / 3), "passage": texts(1)})


def _save_bert(folder):
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    core = Tokenizer(models.WordLevel({f"w{number}": number for number in range(_WORDS)}, "w0"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    names = ["input_ids", "attention_mask"]
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="w0", model_input_names=names
    ).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 12}
    config = transformers.BertConfig(vocab_size=_WORDS, num_hidden_layers=6, **sizes)
    transformers.BertModel(config).save_pretrained(folder)


if __name__ == "__main__":
    typer.run(main)
