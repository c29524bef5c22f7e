"""The contracts of Transformers, Accelerate, PEFT and Lightning. Absent libraries are skipped."""

import importlib
import inspect
import itertools
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import Any
from unittest import SkipTest, mock

import torch

from shoal import compat
from shoal.compat import generation, shortcuts
from shoal.contracts import names
from shoal.whole.trial import attention


def _load(module: str, *packages: str) -> Any:
    if absent := [name for name in packages or [module] if find_spec(name) is None]:
        raise SkipTest(f"{absent[0]} is not installed")
    return importlib.import_module(module)


def _bert() -> Any:
    transformers = _load("transformers")
    sizes = {"vocab_size": 4, "hidden_size": 2, "intermediate_size": 2}
    config = transformers.BertConfig(num_hidden_layers=1, num_attention_heads=1, **sizes)
    return transformers.BertForMaskedLM(config)


@contextmanager
def _all_called(kind: type, hooks: Iterable[str]) -> Iterator[None]:
    """An override that the library no longer calls would fail in silence."""
    with ExitStack() as stack:
        spies = {
            name: stack.enter_context(
                mock.patch.object(kind, name, autospec=True, side_effect=getattr(kind, name))
            )
            for name in hooks
        }
        yield
    idle = [name for name, spy in spies.items() if not spy.called]
    assert not idle, f"nothing calls {', '.join(idle)}"


def pretrained_models_describe_their_weights() -> None:
    model = _bert()
    used = names.borrowed_by("compat/pretrained.py")
    assert not [name for name in used if not hasattr(model, name)]
    assert "cls.predictions.decoder.weight" in compat.pretrained.tied_keys(model)
    assert not {*compat.pretrained.optional_keys(model)} & {*compat.pretrained.ignored_keys(model)}
    assert [*compat.pretrained.renamed(model, ["LayerNorm.gamma"]).values()] == ["LayerNorm.weight"]
    assert not compat.pretrained.needs_conversion(model, model.state_dict())
    (norm := model.bert.embeddings.LayerNorm).weight.data.zero_()
    compat.pretrained.initialiser(model)(norm)
    assert norm.weight.tolist() == [1, 1]


def flash_attention_takes_what_its_stand_in_does() -> None:
    real = getattr(_load(attention.FLASH, "transformers"), attention.FLASH_FUNCTION)
    theirs = [*inspect.signature(real).parameters]
    *ours, _ = inspect.signature(attention.Attention().flash).parameters
    assert theirs[: len(ours)] == ours
    assert "cu_seq_lens_k" in theirs


def masks_have_their_shortcuts() -> None:
    module = _load(shortcuts.MASKS, "transformers")
    for name in shortcuts.MASK_TESTS:
        assert inspect.signature(getattr(module, name)).return_annotation is bool


def experts_are_summed_as_their_stand_in_does() -> None:
    module = _load(shortcuts.EXPERTS, "transformers")
    real = getattr(module, shortcuts.WEIGHTED_SUM, shortcuts.weighted_sum)  # Older ones have none.
    results, weights = torch.randn(5, 2, 3, device="cpu"), torch.rand(5, 2, device="cpu")
    torch.testing.assert_close(real(results, weights), shortcuts.weighted_sum(results, weights))


def finished_texts_are_padded_as_foreseen() -> None:
    kind = _load("transformers").GPT2LMHeadModel
    model = kind(kind.config_class(vocab_size=9, n_embd=2, n_layer=1, n_head=1)).eval()
    used = names.borrowed_by("compat/generation.py")
    names.require_in_source(used, "transformers/generation/utils.py")
    # The first prompt ends at once, and the second never does.
    bias = {"sequence_bias": [[[3, 1], 99.0], [[4, 4], 99.0]], "max_new_tokens": 2}
    for beams, pad in itertools.product((1, 2), (None, 0, 2)):
        given = {"inputs": torch.tensor([[3, 3], [4, 4]], device="cpu"), "num_beams": beams}
        given |= {"pad_token_id": pad, "eos_token_id": 1}
        search: Any = generation.read_search(model, given)
        assert model.generate(**given, **bias)[0].tolist() == [3, 3, 1, search.filler]


def adapters_name_their_parts() -> None:
    peft = _load("peft")
    plain = set((model := _bert()).state_dict())
    model = peft.get_peft_model(model, peft.LoraConfig(r=1, target_modules=["query"]))
    assert [*compat.pretrained.adapter_configs(model)] == ["default"]
    added = [f"{path}.weight" for path in compat.pretrained.adapter_parts(model)]
    saved = {compat.pretrained.as_in_adapter_file(key, "default") for key in added}
    assert saved == set(peft.get_peft_model_state_dict(model, save_embedding_layers=False))
    assert plain <= {*map(compat.pretrained.without_wrappers, model.get_base_model().state_dict())}


def the_trainer_calls_its_hooks() -> None:
    trainer = _load("shoal.integrations.transformers", "transformers", "accelerate").Trainer
    used = names.borrowed_by("compat/trainer.py")
    names.require_in_source(used, "transformers/train*.py", "accelerate/state.py")
    rows = [{"input_ids": [1, 2], "labels": [1, 2]}] * 2
    hooks = "_prepare_model _prepare_loader _prepare_optimizer save_model is_world_process_zero"
    with tempfile.TemporaryDirectory() as folder, _all_called(trainer, hooks.split()):
        for epochs in (1, 2):
            args = _load("transformers").TrainingArguments(
                folder,
                num_train_epochs=epochs,
                eval_strategy="epoch",
                save_strategy="epoch",
                load_best_model_at_end=True,
                use_cpu=True,
                report_to="none",
            )
            trainer(_bert(), args, train_dataset=rows, eval_dataset=rows).train(epochs > 1 or None)


def lightning_calls_its_hooks() -> None:
    strategy = _load("shoal.integrations.lightning", "lightning").ShoalStrategy
    used = names.borrowed_by("integrations/lightning.py")
    names.require_in_source(used, "lightning/pytorch/**/*.py")
    trainer = _load("lightning").Trainer(strategy=strategy(), accelerator="cpu", barebones=True)
    with _all_called(strategy, ["_setup_model"]):
        model = _load("lightning.pytorch.demos.boring_classes", "lightning").BoringModel()
        trainer.test(model)
