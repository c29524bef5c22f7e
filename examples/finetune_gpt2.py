"""Fine-tune Hugging Face's distilgpt2 on the paragraphs of a text file.

    shoal run -n 2 examples/finetune_gpt2.py LICENSE --output tuned

Paragraphs differ in length, so the loss is a mean over tokens. `strategy.weigh` tells `mean` that.
"""

import argparse
import codecs
import re
from pathlib import Path

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import shoal


def read_paragraphs(path):
    data = path.read_bytes()
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = "\n".join(data.decode("utf-16" if wide else "utf-8-sig").splitlines())
    return [" ".join(part.split()) for part in re.split(r"\n\s*\n", text) if part.strip()]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="paragraphs, with blank lines between them")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--output", type=Path, help="where to save the tuned model")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--batch-size", type=int, default=8, help="over all replicas")
    parser.add_argument("--max-tokens", type=int, default=128, help="longer paragraphs are cut up")
    options = parser.parse_args()
    try:
        paragraphs = read_paragraphs(options.text)
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {options.text} as UTF-8 or UTF-16 text: {error}")
    if not paragraphs:
        parser.error(f"{options.text} holds no text")

    torch.manual_seed(0)
    strategy = shoal.auto_strategy()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(options.model).train()
    model, optimizer = strategy.prepare(model, torch.optim.AdamW(model.parameters(), lr=5e-5))

    def collate(rows):
        batch = tokenizer.pad({"input_ids": rows}, return_tensors="pt")
        batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        return batch

    size = options.max_tokens
    encoded = tokenizer([text + tokenizer.eos_token for text in paragraphs])["input_ids"]
    rows = [ids[start : start + size] for ids in encoded for start in range(0, len(ids) - 1, size)]
    loader = DataLoader(rows, options.batch_size, shuffle=True, collate_fn=collate)
    batches = strategy.distribute_dataset(loader)

    for epoch in range(options.epochs):
        for step, batch in enumerate(batches):
            tokens = strategy.weigh(
                (batch["labels"][:, 1:] != -100).sum()
            )  # None predicts the first.
            optimizer.zero_grad()
            loss = model(**batch).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            strategy.print(
                f"epoch {epoch} step {step}: loss {strategy.mean(loss):.4f}, {tokens} tokens"
            )

    if options.output and strategy.is_chief:
        model.save_pretrained(options.output)
        tokenizer.save_pretrained(options.output)


if __name__ == "__main__":
    main()
