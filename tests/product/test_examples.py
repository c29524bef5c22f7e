"""The examples and an installed copy, run as a user would."""

import io
import os
import re
import runpy
import shutil
import subprocess
import sys
import warnings
from contextlib import redirect_stdout
from pathlib import Path

import pytest
import torch

import shoal
from tests.support.harness import ROOT, execute, run
from tests.support.served import served
from tests.support.terminal import on_terminal

pytestmark = pytest.mark.slow


def install(folder, **environment):
    source = folder / "source"
    shutil.copytree(
        ROOT / "src", source / "src", ignore=shutil.ignore_patterns("*.so", "*.egg-info")
    )
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target"]
    subprocess.run([*pip, folder / "site", source], env=os.environ | environment, check=True)
    assert (folder / "site/_shoal_command.py").exists()
    return {"PYTHONPATH": os.pathsep.join([str(folder / "site"), os.environ["PYTHONPATH"]])}


def assert_a_line_an_epoch(lines):
    finished = r"\[0\] epoch  (\d)/2: 100%.* 23/23 .*loss \d"
    assert [re.match(finished, line)[1] for line in lines if "epoch" in line] == ["1", "2"]


@pytest.mark.extra
def test_the_demo_draws_a_bar_on_a_terminal():
    words = "_shoal_command", "run", "-n", 2, ROOT / "examples/digits.py", "--epochs", 2
    with on_terminal(*words) as terminal:
        assert_a_line_an_epoch(terminal.read_to_end())
    assert re.search(rb"\[0\] epoch  1/2: +\d\d?%", terminal.written)


@pytest.mark.extra_for(transport="shm")
@pytest.mark.parametrize("transport", ["shm", "gloo"])
def test_the_demo_equals_one_process_also_when_installed_without_a_compiler(tmp_path, transport):
    environment = install(tmp_path, CC="/no/compiler") if transport == "gloo" else {}
    words = "shoal", "run", "-n", 2, ROOT / "examples/digits.py", "--epochs", 2
    result = execute(*words, env=environment, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert f"{transport}>" in result.stdout
    assert "of 360 (9" in result.stdout
    assert_a_line_an_epoch(result.stdout.splitlines())
    assert float(result.stdout.split()[-1]) < 1e-9
    assert result.stderr.count("using Gloo") == (transport == "gloo")


@served
def test_fine_tuning_a_language_model_equals_one_process():
    from safetensors.torch import load_file
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate("$abcdef")}, "$"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="$").save_pretrained("tiny")
    no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    config = GPT2Config(vocab_size=7, n_embd=8, n_layer=1, n_head=2, **no_dropout)
    GPT2LMHeadModel(config).double().save_pretrained("tiny")
    Path("text").write_text("\r\n\r\n".join("a b c d e f "[: 2 * n] for n in (1, 6, 3, 2, 5)))

    def tune(strategy, output):
        sys.argv = ["", "text", "--model", "tiny", "--batch-size", "4", "--output", output]
        runpy.run_path(ROOT / "examples/finetune_gpt2.py", run_name="__main__")

    run(1, tune, "one")
    run(2, tune, "two")
    start, one, two = (load_file(f"{name}/model.safetensors") for name in ("tiny", "one", "two"))
    assert (one["transformer.wte.weight"] - start["transformer.wte.weight"]).abs().max() > 5e-5
    torch.testing.assert_close(two, one, rtol=0, atol=1e-7)  # The loss is taken in float32.


@pytest.mark.extra
@served
def test_tuning_a_chat_model_with_lora_equals_one_process():
    from safetensors.torch import load_file
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    example = runpy.run_path(ROOT / "examples/finetune_lora.py")
    known = ["$", "_", *sorted(set(re.findall(r"\w+", str([*example["conversations"]()]))))]
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(known)}, "_"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="$", pad_token="$")
    tokenizer.chat_template = "{% for each in messages %}{{ each.content }} {% endfor %}"
    tokenizer.save_pretrained("tiny")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=len(known), num_hidden_layers=1, eos_token_id=0, **sizes)
    LlamaForCausalLM(config).save_pretrained("tiny")

    def tune(strategy, output):
        rows = 10 // strategy.num_replicas
        sys.argv = ["", "--model=tiny", "--epochs=1", f"--batch-size={rows}", f"--output={output}"]
        with redirect_stdout(io.StringIO()) as printed:
            runpy.run_path(ROOT / "examples/finetune_lora.py", run_name="__main__")
        return re.findall(r"What is .*", printed.getvalue())

    (answers,) = run(1, tune, "one")
    assert len(answers) == 8
    assert run(2, tune, "two") == [answers] * 2
    one, two = (load_file(f"{name}/adapter_model.safetensors") for name in ("one", "two"))
    assert all(weight.any() for weight in one.values())  # Half of them start as zeros.
    torch.testing.assert_close(two, one, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "words", [("characters.py", "--steps=3"), ("contrastive.py", "--epochs=2")]
)
def test_the_short_scripts_print_the_same_losses_at_any_size(words):
    def losses(strategy):
        sys.argv = list(words)
        warnings.simplefilter("error", shoal.ShoalWarning)
        with redirect_stdout(io.StringIO()) as output:
            runpy.run_path(ROOT / "examples" / words[0], run_name="__main__")
        return [float(loss) for loss in re.findall(r": loss (\S+)", output.getvalue())]

    alone = run(1, losses)[0]
    assert 0 < alone[-1] < 5.2  # Below where both start.
    assert run(3, losses)[0] == pytest.approx(alone, abs=2e-3)
