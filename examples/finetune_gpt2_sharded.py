"""Fine-tune Hugging Face's GPT-2 on a text file, with no replica ever holding the whole model.

    shoal run -n 2 examples/finetune_gpt2_sharded.py LICENSE --output tuned

The model is built on the meta device, which takes no memory, and each replica reads its own rows of
the weights. Only to save does the chief gather them. `from_pretrained` then loads the result.
"""

import argparse
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from torch.utils.data import DataLoader
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import shoal


def folder_of(name):
    if Path(name).is_dir():
        return name
    wanted = ["*.json", "*.txt", "*.model", "model*.safetensors"]
    return snapshot_download(name, allow_patterns=wanted, ignore_patterns="*/*")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument("--model", default="openai-community/gpt2", help="a name or a folder")
    parser.add_argument("--output", type=Path, help="where to save the tuned model")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--batch-size", type=int, default=8, help="over all replicas")
    parser.add_argument("--tokens", type=int, default=128, help="in each row")
    options = parser.parse_args()
    try:
        text = options.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {options.text} as UTF-8 text: {error}")

    torch.manual_seed(0)
    strategy = shoal.auto_strategy()
    folder = folder_of(options.model)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    if len(ids) < options.tokens:
        parser.error(f"{options.text} has {len(ids)} tokens, and a row takes {options.tokens}")
    rows = ids.unfold(0, options.tokens, options.tokens)

    config = AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    model = strategy.distribute(model, shard=True, weights=folder)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)

    def loss_of(model, batch):
        batch = batch.to(model.device)
        return model(input_ids=batch, labels=batch, use_cache=False).loss

    for epoch in range(options.epochs):
        for step, batch in enumerate(DataLoader(rows, options.batch_size, shuffle=True)):
            optimizer.zero_grad()
            loss = loss_of(model, batch)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            strategy.print(f"epoch {epoch} step {step}: loss {loss.item():.4f}")

    first_rows = rows[: options.batch_size]
    with torch.no_grad():
        strategy.print(f"tuned: loss {loss_of(model.eval(), first_rows).item():.4f}")
    if options.output:
        state = strategy.full_state_dict(model)  # All call it, and the chief gets the weights.
        if strategy.is_chief:
            model.save_pretrained(options.output, state_dict=state)
            tokenizer.save_pretrained(options.output)
            loaded = AutoModelForCausalLM.from_pretrained(options.output)
            with torch.no_grad():
                print(f"from_pretrained: loss {loss_of(loaded, first_rows).item():.4f}")


if __name__ == "__main__":
    main()
