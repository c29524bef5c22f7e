"""Padded batches of uneven rows, and training on them with `skip_padding`."""

import torch

from tests.support.whole import Case, seed, train

WORDS = 50


def padded(rows=12, width=96, side="right", has_holes=False):
    lengths = torch.empty(rows, 1).log_normal_(2.8, 0.8).long().clamp(1, width)
    starts = {"right": 0, "left": width - lengths, "both": (width - lengths) // 2}[side]
    shown = (torch.arange(width) >= starts) & (torch.arange(width) < starts + lengths)
    if has_holes:
        shown &= (torch.rand(rows, width) < 0.8) | (torch.arange(width) == starts)
    tokens = torch.randint(3, WORDS, (rows, width)) * shown
    labels = tokens.masked_fill(~shown, -100)
    return {"input_ids": tokens, "attention_mask": shown.long(), "labels": labels}


def compare(strategy, build, loss, steps=3, tolerance=1e-9, **options):
    """Require plain PyTorch's result. Returns this replica's share of its work, and `explain`."""
    torch.set_default_dtype(torch.float64)
    plain, model = ((seed(0), build())[1] for _ in range(2))
    case = Case(build, loss, steps=steps)
    expected, all_work = train(plain, case)
    assert expected["losses"][0] != expected["losses"][-1]
    result, own_work = train(strategy.distribute(model, skip_padding=True, **options), case)
    torch.testing.assert_close(result, expected, rtol=tolerance, atol=tolerance)
    return own_work / all_work, strategy.explain(model)


def architecture(name, dropout=0.1, **settings):
    """What builds that class, with every dropout on. Only the replicas import the library."""

    def build():
        import transformers

        transformers.logging.set_verbosity_error()
        kind = getattr(transformers, name)
        config = kind.config_class(**settings)
        for key, value in vars(config).items():
            if "drop" in key and type(value) is float:
                setattr(config, key, dropout)
        return kind(config)

    return build
