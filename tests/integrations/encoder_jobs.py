"""Tiny models, data and runs for the tests of sentence-transformers. It is slow to import."""

import random
from pathlib import Path

import datasets
import sentence_transformers as S
import torch
import transformers
from sentence_transformers.cross_encoder import evaluation as cross_evaluation
from sentence_transformers.cross_encoder import losses as cross_losses
from sentence_transformers.sentence_transformer import evaluation, losses, modules
from sentence_transformers.sparse_encoder import losses as sparse_losses
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn
from torch.testing import assert_close

from shoal.integrations import sentence_transformers as ours
from shoal.integrations.transformers import Trainer
from shoal.whole import boundary
from tests.support.harness import case, run
from tests.support.whole import Multiplications, seed

ROWS, WIDTH = 12, 16
WORDS = [f"w{number}" for number in range(60)]
Ranking = losses.MultipleNegativesRankingLoss
transformers.logging.disable_progress_bar()


def save_bert(folder, kind="BertModel", **settings):
    vocabulary = {word: number for number, word in enumerate(["<pad>", *WORDS])}
    core = Tokenizer(models.WordLevel(vocabulary, "<pad>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    names = ["input_ids", "attention_mask"]
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", model_input_names=names
    ).save_pretrained(folder)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 24, "num_attention_heads": 2}
    sizes |= {"vocab_size": len(vocabulary), "num_hidden_layers": 2, "initializer_range": 0.2}
    config = transformers.BertConfig(**sizes | settings)
    getattr(transformers, kind)(config).save_pretrained(folder)


def save_models():
    seed(0)
    save_bert("bert")
    save_bert("guide")
    save_bert("scorer", "BertForSequenceClassification", num_labels=1)
    save_bert("filler", "BertForMaskedLM")


def load(folder="bert", kind=S.SentenceTransformer):
    return kind(folder, device="cpu", local_files_only=True).double()


def texts(count):
    lengths = [random.choice([3, 4, 6, 9, 60]) for _ in range(count)]
    return [" ".join(random.choices(WORDS, k=length)) for length in lengths]


def table(*columns, count=3 * ROWS + 7, **labels):
    """Its last batch is short."""
    drawn = {name: [draw() for _ in range(count)] for name, draw in labels.items()}
    return datasets.Dataset.from_dict({name: texts(count) for name in columns or "ab"} | drawn)


def similarity():
    return evaluation.EmbeddingSimilarityEvaluator(texts(19), texts(19), [*range(19)], name="sts")


def retrieval():
    queries, corpus = ({str(n): text for n, text in enumerate(texts(k))} for k in (7, 33))
    relevant = {key: {key} for key in queries}
    return evaluation.InformationRetrievalEvaluator(queries, corpus, relevant, name="search")


class ReadsPadding(Ranking):
    def forward(self, columns, labels):
        means = [self.model(each)["token_embeddings"].mean(1) for each in columns]
        return self.compute_loss_from_embeddings(means, labels)


class Remembers(Ranking):
    """Earlier batches are negatives too, so to run a batch twice would change the result."""

    earlier = ()

    def forward(self, columns, labels):
        own = [self.model(each)["sentence_embedding"] for each in columns]
        before, self.earlier = self.earlier, [*self.earlier, own[1].detach()]
        return self.compute_loss_from_embeddings([*own, *before], labels)


# ---- Each case gives a trainer's arguments, with settings for its `args` among them ----


def with_loss(make, *columns, model=load, settings=None, **labels):
    def build():
        built = model()
        data = {"train_dataset": table(*columns, **labels)}
        data["eval_dataset"] = table(*columns, count=ROWS + 1, **labels)
        return {"model": built, "loss": make(built), "args": settings or {}} | data

    return build


def evaluated(**settings):
    best = {"load_best_model_at_end": True, "metric_for_best_model": "sts_pearson_cosine"}
    often = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 2, "save_steps": 2}
    build = with_loss(
        lambda model: Ranking(model, gather_across_devices=True),
        model=with_head,
        settings=best | often | {"optim": "adamw_torch", "learning_rate": 0.01} | settings,
    )
    return lambda: build() | {"evaluator": [similarity(), retrieval()]}


def with_head():
    return load().append(modules.Dense(WIDTH, WIDTH)).append(modules.Normalize()).double()


def several():
    model = load()
    softmax = losses.SoftmaxLoss(model, WIDTH, 3).double()
    guided = losses.GISTEmbedLoss(model, load("guide"), temperature=0.5)
    data = {"pairs": table(count=ROWS + 2), "classes": table(label=lambda: random.randrange(3))}
    loss = {"pairs": guided, "classes": softmax}
    settings = {"batch_sampler": "no_duplicates"}
    return {"model": model, "loss": loss, "train_dataset": data, "args": settings}


def from_model_init():
    def loss(model):
        return losses.GISTEmbedLoss(model, load("guide"), temperature=0.5)

    return {"model_init": lambda: load(), "loss": loss, "train_dataset": table(), "args": {}}


def scored():
    build = with_loss(
        cross_losses.BinaryCrossEntropyLoss,
        model=lambda: load("scorer", S.CrossEncoder),
        settings={"save_strategy": "epoch"},
        label=random.random,
    )
    pairs = [*map(list, zip(texts(9), texts(9), strict=True))]
    evaluator = cross_evaluation.CrossEncoderCorrelationEvaluator(pairs, [*range(9)])
    return build() | {"evaluator": evaluator}


def splade(model):
    inner = sparse_losses.SparseMultipleNegativesRankingLoss(model)
    return sparse_losses.SpladeLoss(model, inner, 0.01, 0.01)


def matryoshka(inner, **options):
    return lambda model: losses.MatryoshkaLoss(model, inner(model), [WIDTH, 8, 4], **options)


def cached(model):
    return losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=6)


def pooled(mode):
    return lambda: S.SentenceTransformer(modules=[load()[0], modules.Pooling(WIDTH, mode)])


# With the most of one process's multiplications that either of two replicas may do in training.
CASES = {
    "evaluators and checkpoints": (evaluated(), 0.4),
    "several datasets, a guide and a classifier": (several, 0.6),
    "triplets": (with_loss(Ranking, "a", "b", "c"), 0.4),
    "scores": (with_loss(losses.CoSENTLoss, score=random.random), 0.4),
    "Matryoshka": (with_loss(matryoshka(Ranking)), 0.4),
    "Matryoshka at random": (with_loss(matryoshka(Ranking, n_dims_per_step=2)), 0.6),
    "cached": (with_loss(cached), 0.6),
    "cached Matryoshka": (with_loss(matryoshka(cached)), 0.6),
    "cached with a guide": (
        with_loss(lambda model: losses.CachedGISTEmbedLoss(model, load("guide"), 0.5, 6)),
        0.6,
    ),
    "adaptive layers": (with_loss(lambda x: losses.AdaptiveLayerLoss(x, Ranking(x))), 0.6),
    "a second model": (with_loss(losses.ContrastiveTensionLossInBatchNegatives, "a"), 0.6),
    "labels in groups": (
        with_loss(
            losses.BatchAllTripletLoss,
            "a",
            settings={"batch_sampler": "group_by_label"},
            label=lambda: random.randrange(3),
        ),
        0.6,
    ),
    "the greatest token": (with_loss(Ranking, model=pooled("max")), 0.4),
    "the first token": (with_loss(Ranking, model=pooled("cls")), 0.4),
    "a loss that reads the padding": (with_loss(ReadsPadding), 0.6),
    "a loss with state": (with_loss(Remembers, settings={"dataloader_drop_last": True}), 0.6),
    "accumulation": (with_loss(Ranking, settings={"gradient_accumulation_steps": 3}), 0.6),
    "checkpointing": (with_loss(Ranking, settings={"activation_checkpointing": True}), 0.6),
    "model_init": (from_model_init, 0.6),
    "a cross-encoder": (scored, 0.6),
    "a sparse encoder": (with_loss(splade, model=lambda: load("filler", S.SparseEncoder)), 0.6),
}


def kinds(way, model):
    """A trainer's class and its arguments'. The `way` is "stock", "ours" or "recipe"."""
    name = "SentenceTransformer" if model is None else type(model).__name__
    stock = getattr(S, f"{name}Trainer")
    found = {"stock": stock, "ours": getattr(ours, stock.__name__)}
    found["recipe"] = type("Mine", (Trainer, stock), {})
    return found[way], getattr(S, f"{name}TrainingArguments")


def trainer_for(strategy, way, name, shard=False, **changes):
    seed(0)
    given, replicas = CASES[name][0](), strategy.num_replicas
    kind, arguments = kinds(way, given.get("model"))
    settings = {"optim": "sgd", "learning_rate": 0.1, "num_train_epochs": 2, "logging_steps": 1}
    settings |= {"save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
    settings |= {f"per_device_{x}_batch_size": ROWS // replicas for x in ("train", "eval")}
    given["args"] = arguments(f"{name} on {replicas}", **settings | given["args"] | changes)
    trainer = kind(**given, **{"shard": True} if shard else {})
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def fit(strategy, way, name, shard=False, resume=None, **changes):
    """Returns the results, the multiplications of the later steps, and `explain`."""
    trainer = trainer_for(strategy, way, name, shard, **changes)
    before, counts, folder = weights_of(trainer), [], Path(trainer.args.output_dir)
    trainer.add_callback(callback := transformers.TrainerCallback())
    callback.on_step_begin = callback.on_step_end = lambda *_, **__: counts.append(work.count)
    with Multiplications() as work:
        trainer.train(resume)
    if trainer.eval_dataset is not None:
        trainer.evaluate()
    after = weights_of(trainer)
    assert not all(map(torch.equal, before, after))
    timings = ("runtime", "per_second", "flos", "train_loss")
    logs = [
        {key: float(value) for key, value in log.items() if not key.endswith(timings)}
        for log in trainer.state.log_history
    ]
    strategy.barrier()
    files = {  # The rows of each evaluator's table, and what each card shows of the model's output.
        str(path.relative_to(folder)): path.read_text().count(sign)
        for pattern, sign in {"*.csv": "\n", "*.md": "\n# "}.items()
        for path in folder.rglob(pattern)
    }
    last_steps = counts[len(counts) // 4 * 2 :]
    explained = strategy.explain(trainer.model) if strategy.num_replicas > 1 else ""
    results = after, logs, files, torch.rand(()), trainer.model.training
    return results, sum(last_steps[1::2]) - sum(last_steps[::2]), explained


def weights_of(trainer):
    held = trainer.loss.values() if isinstance(trainer.loss, dict) else [trainer.loss]
    everything = nn.ModuleList([trainer.model, *held])
    return [torch.tensor(each.tolist(), dtype=torch.float64) for each in everything.parameters()]


def check(replicas, names, way="ours", shard=False, small=ROWS * WIDTH):
    """Outputs of more than `small` elements stay split. By default tokens do, as in real models."""

    def fit_all(strategy, *options):
        boundary.SMALL = small
        return [fit(strategy, options[0], name, *options[1:]) for name in names]

    save_models()
    (expected,) = run(1, fit_all, "stock")
    for results in run(replicas, fit_all, way, shard):
        for name, found, (wanted, all_work, _) in zip(names, results, expected, strict=True):
            result, work, explained = found
            with case(f"{name}: {explained}"):
                assert_same(result, wanted)
                most = 0.6 if shard or way == "recipe" else CASES[name][1]
                assert work / all_work <= most, work / all_work


def assert_same(result, expected):
    assert_close(result[0], expected[0], rtol=1e-6, atol=1e-7)
    assert_close(result[1:], expected[1:], rtol=1e-5, atol=1e-6)
