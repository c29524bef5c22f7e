"""`weights=`: starting on the meta device, against models that were loaded in the ordinary way."""

import io
import json
import os
import re
import runpy
import sys
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file, save_model
from torch import nn

import shoal
from shoal.sharding import weight_files
from tests.support.harness import ROOT, case, run
from tests.support.served import served

pytestmark = pytest.mark.slow

assert_equal = partial(torch.testing.assert_close, rtol=0, atol=0)
TOKENS = torch.arange(20).remainder(7).view(5, 4)


class Scaled(nn.Module):
    """With a buffer and a plain tensor that no file holds."""

    def __init__(self, width):
        super().__init__()
        self.linear, self.gain = nn.Linear(width, width), nn.Parameter(torch.rand(()))
        self.register_buffer("seen", torch.randint(9, (2,)))
        self.register_buffer("ramp", torch.arange(width), persistent=False)
        self.shift = torch.full((width,), 0.5)

    def reset_parameters(self):
        nn.init.zeros_(self.linear.weight)
        self.ramp.copy_(torch.arange(len(self.ramp)))
        self.shift = torch.full(self.shift.shape, 0.5)

    def forward(self, x):
        return x + self.gain * self.linear(x * self.ramp).tanh() + self.shift * self.seen[0]


class Net(nn.Module):
    def __init__(self, width=4, depth=2):
        super().__init__()
        self.embed, self.head = nn.Embedding(7, width), nn.Linear(width, 7, bias=False)
        self.blocks = nn.Sequential(*(Scaled(width) for _ in range(depth)))
        self.head.weight = self.embed.weight
        self.double()

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens)))


def on_meta(build=Net, *args, **options):
    with torch.device("meta"):
        return build(*args, **options)


def seeded(build=Net):
    torch.manual_seed(1)
    return build()


def write(path, state):
    path.parent.mkdir(exist_ok=True)
    save_file({key: value.clone() for key, value in state.items()}, path)
    return path


def write_parts(folder, state):
    places = {key: f"part-{index % 2}.safetensors" for index, key in enumerate(state)}
    for part in set(places.values()):
        write(folder / part, {key: state[key] for key in state if places[key] == part})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


def train(model, loss_of=lambda model: model(TOKENS).square().mean()):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4)
    for _ in range(2):
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()
    return model


def assert_state(strategy, model, expected, atol=0):
    state = strategy.full_state_dict(model)
    if strategy.is_chief:
        torch.testing.assert_close(dict(state), dict(expected), rtol=0, atol=atol)


@pytest.mark.parametrize("n", [3, 1])
def test_a_meta_model_loads_and_trains_as_one_that_was_loaded_whole(tmp_path, n):
    state = seeded().state_dict()
    save_model(seeded(), tmp_path / "tied-once.safetensors")
    parts = write_parts(tmp_path / "parts", state)
    forms = {
        "a file that holds tied weights once": tmp_path / "tied-once.safetensors",
        "a folder": str(write(tmp_path / "one/net.safetensors", state).parent),
        "an index": parts,
        "a list": sorted(parts.glob("*.safetensors")),
    }
    halved = {key: v.bfloat16() if v.is_floating_point() else v for key, v in state.items()}
    write(tmp_path / "half.safetensors", halved)
    trained = train(seeded()).state_dict()
    assert not torch.equal(trained["embed.weight"], state["embed.weight"])

    def job(strategy):
        weight_files._BLOCK_ELEMENTS = 8
        for name, weights in forms.items():
            for shard in (True, False):
                with case((name, shard)):
                    model = strategy.distribute(on_meta(), shard=shard, weights=weights)
                    assert model.head.weight is model.embed.weight
                    assert_state(strategy, model, state)
                    if name == "an index":
                        assert_state(strategy, train(model), trained, atol=1e-12)
        with case("another dtype"):
            model = shoal.distribute(on_meta(), shard=True, weights=tmp_path / "half.safetensors")
            assert_state(strategy, model, {k: v.to(state[k].dtype) for k, v in halved.items()})
        with case("a model that has values already"):
            assert_state(strategy, strategy.distribute(Net(), shard=True, weights=parts), state)
        with case("the per-replica loop"):
            model = strategy.prepare(on_meta(), shard=True, weights=parts)
            (mine,) = strategy.distribute_dataset([TOKENS])
            assert_equal(model(mine), seeded()(mine), atol=1e-12)
        with case("an optimizer that was made on the meta device"):
            model = on_meta()
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            strategy.prepare(model, optimizer, weights=parts)
            assert optimizer.param_groups[0]["params"][0] is model.embed.weight
            assert_state(strategy, model, state)
        with case("a step of the Checkpointer"):
            model = strategy.distribute(on_meta(), weights=parts)
            shoal.Checkpointer(strategy, tmp_path / "run", model=train(model)).save(2)
            strategy.barrier()
            (step,) = (tmp_path / "run").glob("step*")
            model = strategy.distribute(on_meta(), shard=True, weights=step)
            assert_state(strategy, model, trained, atol=1e-12)

    run(n, job)


def test_a_part_with_real_values_that_no_file_holds_keeps_the_chiefs(tmp_path):
    state = seeded().state_dict()
    path = write(tmp_path / "net.safetensors", state)

    def job(strategy):
        model = on_meta()
        model.extra = nn.Linear(4, 1, bias=False).double()  # One replica gets no row.
        nn.init.constant_(model.extra.weight, 3 + strategy.replica_id)
        strategy.distribute(model, shard=True, weights=path)
        assert_state(strategy, model, state | {"extra.weight": torch.full((1, 4), 3.0).double()})

    run(2, job)


def test_files_may_lack_only_a_part_that_is_listed_as_new(tmp_path):
    def build(classes=2):
        return nn.Sequential(nn.Linear(8, 8), nn.Linear(8, classes))

    state = seeded(partial(build, 5)).state_dict()
    body = {key: value for key, value in state.items() if key.startswith("0.")}
    part = write(tmp_path / "part.safetensors", body)
    whole = write(tmp_path / "whole.safetensors", state)

    def job(strategy):
        for model in (build(), on_meta(build)):
            with pytest.raises(shoal.CheckpointError, match=r"(?s)lack `1.weight`.*model.head\]"):
                strategy.distribute(model, weights=part)
        with pytest.raises(shoal.CheckpointError, match=r"lack `1.bias` \(2,\)\."):
            strategy.distribute(model, weights=[part, model[1].weight])
        with pytest.raises(ValueError, match="no part of this model"):
            strategy.distribute(build(), weights=[part, model[1]])
        for path, shard in [(part, False), (whole, True)]:
            model = seeded(build)
            expected = {key: value.clone() for key, value in model.state_dict().items()} | body
            strategy.distribute(model, shard=shard, weights=[path, model[1]])
            assert_state(strategy, model, expected)
        model = on_meta(build)
        strategy.distribute(model, weights=[whole, model[1]])
        assert_equal(model[0].weight, body["0.weight"])
        assert 0 < model[1].weight.abs().max() <= 8**-0.5

    run(2, job)


def test_replicas_in_one_process_load_a_recurrent_layer(tmp_path):
    expected, x = seeded(partial(nn.GRU, 2, 3)), torch.rand(4, 2)
    path = write(tmp_path / "gru.safetensors", expected.state_dict())
    with shoal.MirroredStrategy(["cpu:0", "cpu:1"]) as strategy:
        model = strategy.prepare(on_meta(nn.GRU, 2, 3), weights=path)
        for output in strategy.local_results(strategy.run(lambda: model(x)[0])):
            assert_equal(output, expected(x)[0])


def test_every_replica_is_told_what_is_wrong_and_the_model_is_untouched(tmp_path):
    state = seeded().state_dict()
    good = write(tmp_path / "good.safetensors", state)
    (tmp_path / "cut.safetensors").write_bytes(good.read_bytes()[:-9])
    (tmp_path / "noise.safetensors").write_bytes(b"version https://git-lfs")
    (tmp_path / "old").mkdir()
    torch.save(state, tmp_path / "old/pytorch_model.bin")
    (tmp_path / "empty").mkdir()
    os.mkfifo(tmp_path / "pipe")
    for name in "ab":
        write(tmp_path / f"two/{name}.safetensors", state)
    (write_parts(tmp_path / "gap", state) / "part-1.safetensors").unlink()
    (write_parts(tmp_path / "index", state) / "model.safetensors.index.json").write_text("[]")
    (tmp_path / "deep.safetensors.index.json").write_text("[" * 200_000)
    with (tmp_path / "long.safetensors.index.json").open("w") as file:
        file.truncate(8 << 30)
    untied = state | {"head.weight": state["head.weight"].clone()}
    untied["head.weight"][-1] += 1
    write(tmp_path / "untied.safetensors", untied)
    whole_numbers = {key: value.to(torch.int8) for key, value in state.items()}
    write(tmp_path / "int8.safetensors", whole_numbers)
    other = write(tmp_path / "other.safetensors", Net().state_dict())

    def half_filled():
        model = Net()
        model.blocks[0].register_buffer("table", torch.ones(3), persistent=False)
        return model

    cases = [
        (Net, "nowhere", "nowhere does not exist"),
        (Net, "cut.safetensors", "cut short"),
        (Net, "noise.safetensors", "not a safetensors file"),
        (Net, "old", "pytorch_model.bin but no safetensors"),
        (Net, "old/pytorch_model.bin", "loads no pickles"),
        (Net, "empty", "holds no safetensors"),
        (Net, "pipe", "not a plain file"),
        (Net, "two", "no index that makes them one model"),
        (Net, "deep.safetensors.index.json", "deeper than the limit"),
        (Net, "long.safetensors.index.json", "within the limit"),
        (Net, "gap", "lists part-1.safetensors, which the folder lacks"),
        (Net, "index", "not a readable index"),
        (Net, "untied.safetensors", "`embed.weight` and `head.weight` differ"),
        (Net, "int8.safetensors", "I8 in the files and torch.float64 in the model"),
        (partial(Net, 5), good, "`embed.weight` is (7, 4) in the files and (7, 5) in the model"),
        (partial(Net, depth=3), good, "`blocks.2.linear.weight` (4, 4)"),
        (partial(Net, depth=1), good, "no place for `blocks.1.gain` ()"),
        (half_filled, good, "Nothing gives values to `blocks.0.table`"),
    ]

    def job(strategy):
        for build, name, phrase in cases:
            model = on_meta(build)
            with case(phrase), pytest.raises(shoal.CheckpointError, match=re.escape(phrase)):
                strategy.distribute(model, shard=True, weights=tmp_path / name)
            assert all(type(p) is nn.Parameter and p.is_meta for p in model.parameters())
            assert model.blocks[0].ramp.is_meta

        model, mine = on_meta(), strategy.replica_id
        for enter in (strategy.distribute, strategy.prepare):
            for shard in (True, False):
                with pytest.raises(shoal.ShoalError, match=r"meta device.*weights="):
                    enter(model, shard=shard)
        with pytest.raises(shoal.CheckpointError, match=r"On replica 1: .*absent does not exist"):
            strategy.distribute(model, shard=True, weights=[good, tmp_path / "absent"][mine])
        with pytest.raises(shoal.MismatchError, match=r"different weights: `embed.weight`"):
            strategy.distribute(model, shard=True, weights=[good, other][mine])
        with pytest.raises(shoal.CheckpointError, match="is in both"):
            strategy.distribute(model, weights=[good, other])
        with pytest.raises(TypeError, match="load_state_dict"):
            strategy.distribute(model, weights=state)
        with pytest.raises(ValueError, match="loader"):
            strategy.distribute([TOKENS], weights=good)
        assert_state(strategy, strategy.distribute(model, shard=True, weights=good), state)

    run(2, job)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.integers(0, 40), st.integers(0, 40), st.integers(0, 40), st.integers(1, 1 << 23))
def test_blocks_cover_the_rows_once(length, start, stop, width):
    blocks = weight_files.Stored(None, "", (length, width), "F32", None).blocks(slice(start, stop))
    rows = list(range(length))
    assert [row for block in blocks for row in rows[block]] == rows[start:stop]


def assert_example_tunes(strategy, folder, scratch):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    if strategy.is_chief:
        words = Tokenizer(models.WordLevel({word: i for i, word in enumerate("$abcdef")}, "$"))
        words.pre_tokenizer = pre_tokenizers.Whitespace()
        PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
        (scratch / "text").write_text("a b c d e f " * 4)
    strategy.barrier()
    sys.argv = ["", f"{scratch}/text", f"--model={folder}", f"--output={scratch}/tuned"]
    sys.argv += ["--tokens=4", "--batch-size=5"]
    with redirect_stdout(io.StringIO()) as output:
        runpy.run_path(ROOT / "examples/finetune_gpt2_sharded.py", run_name="__main__")
    if strategy.is_chief:
        losses = dict(re.findall(r"(.*): loss (\S+)", output.getvalue()))
        assert float(losses["from_pretrained"]) == pytest.approx(float(losses["tuned"]), abs=2e-4)
        start, tuned = (
            load_file(each / "model.safetensors") for each in (folder, scratch / "tuned")
        )
        assert start.keys() == tuned.keys()
        assert all(0 < (tuned[key] - start[key]).abs().max() < 2e-4 for key in start)


@served
def test_hugging_face_models_load_as_from_pretrained_loads_them():
    import peft
    import transformers as hf

    tmp_path = Path.cwd()

    def job(strategy):
        def saved(name, model, **options):
            if strategy.is_chief:
                model.save_pretrained(tmp_path / name, **options)
            strategy.barrier()
            return tmp_path / name

        def check(kind, folder):
            expected = kind.from_pretrained(folder)
            model = on_meta(kind, expected.config).double().eval()
            strategy.distribute(model, shard=True, weights=folder)
            assert_state(strategy, model, expected.double().state_dict())
            assert_equal(dict(model.named_buffers()), dict(expected.named_buffers()), atol=1e-7)

        torch.manual_seed(0)
        gpt2 = hf.GPT2Config(vocab_size=7, n_embd=8, n_layer=2, n_head=2)
        sizes = {"vocab_size": 7, "hidden_size": 8, "intermediate_size": 8}
        sizes |= {"num_hidden_layers": 2, "num_attention_heads": 2}
        with case("a prefix to add, and a key to ignore"):
            base = hf.GPT2Model(gpt2)
            state = base.state_dict() | {"h.0.attn.bias": torch.ones(3)}
            check(hf.GPT2LMHeadModel, saved("base", base, state_dict=state))
        with case("a prefix to remove"):
            check(hf.GPT2Model, saved("headed", hf.GPT2LMHeadModel(gpt2)))
        with case("rotary tables, and parts"):
            llama = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes))
            check(hf.LlamaForCausalLM, saved("llama", llama, max_shard_size="1KB"))
        with case("older names, integer buffers and another task's head"):
            bert = hf.BertForPreTraining(hf.BertConfig(**sizes))
            state = bert.state_dict()
            state = {k.replace("LayerNorm.weight", "LayerNorm.gamma"): state[k] for k in state}
            with pytest.warns(shoal.ShoalWarning, match=r"no place for `cls.*left out"):
                check(hf.BertModel, saved("bert", bert, state_dict=state))
        shallow = hf.LlamaConfig(**sizes | {"num_hidden_layers": 1})
        with case("fewer layers"), pytest.raises(shoal.CheckpointError, match=r"model.layers.1"):
            strategy.distribute(on_meta(hf.LlamaForCausalLM, shallow), weights=tmp_path / "llama")
        config = hf.MixtralConfig(**sizes, num_key_value_heads=2, num_local_experts=2)
        folder = saved("experts", hf.MixtralForCausalLM(config))
        with case("fused experts"), pytest.raises(shoal.CheckpointError, match="original_format"):
            strategy.distribute(on_meta(hf.MixtralForCausalLM, config), weights=folder)

        def adapted(base, **options):
            targets = {"target_modules": ["q_proj", "embed_tokens"], "modules_to_save": ["norm"]}
            return peft.get_peft_model(base, peft.LoraConfig(r=2, **targets, **options))

        def with_lora(weights, shard=True, **options):
            model = adapted(on_meta(hf.LlamaForCausalLM, llama.config), **options)
            torch.manual_seed(0)
            return strategy.distribute(model, shard=shard, weights=weights)

        with case("new adapters"):
            model, whole = with_lora(tmp_path / "llama"), with_lora(tmp_path / "llama", False)
            assert_state(strategy, model, whole.state_dict())
            assert all(v.any() for k, v in whole.state_dict().items() if "lora_A." in k)
            torch.testing.assert_close(model(TOKENS).logits + 0, llama(TOKENS).logits)
        with case("saved adapters"):
            tuned = train(adapted(llama), lambda model: model(TOKENS, labels=TOKENS).loss)
            folder = saved("adapter", tuned, save_embedding_layers=False)
            assert_state(strategy, with_lora([tmp_path / "llama", folder]), tuned.state_dict())
        with case("DoRA"), pytest.raises(shoal.CheckpointError, match="magnitude"):
            with_lora(tmp_path / "llama", use_dora=True)

        with case("the example"):
            assert_example_tunes(strategy, tmp_path / "headed", tmp_path)

    run(2, job)
