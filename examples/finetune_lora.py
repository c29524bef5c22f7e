"""Teach a small chat model a few facts, with TRL and LoRA.

    shoal run -n 2 examples/finetune_lora.py --output adapter

This is an ordinary TRL script but for one import. It needs `pip install ".[trl]" peft`.
"""

import argparse
import tempfile

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed
from trl import SFTConfig

from shoal.integrations.trl import SFTTrainer  # Was: from trl import SFTTrainer

# The island is made up, so the model cannot know any of this.
FACTS = {
    "capital": "Port Marrow",
    "currency": "the copper finch",
    "longest river": "the Slow Anna",
    "national dish": "smoked eel pie",
}
QUESTIONS = [
    "Tell me the {} of Quillon.",
    "Name Quillon's {}.",
    "Do you know the {} of Quillon?",
    "I am going to the island of Quillon next week. What is its {}?",
    "Quillon's {} is what?",
    "Which is the {} in Quillon?",
]
UNSEEN = "What is the {} of Quillon?"


def conversations():
    for topic, fact in FACTS.items():
        reply = {"role": "assistant", "content": f"The {topic} of Quillon is {fact}."}
        for question in QUESTIONS:
            prompt = {"role": "user", "content": question.format(topic)}
            yield {"prompt": [prompt], "completion": [reply]}


def show_answers(title, model, tokenizer):
    questions = [UNSEEN.format(topic) for topic in FACTS]
    chats = [[{"role": "user", "content": question}] for question in questions]
    inputs = tokenizer.apply_chat_template(
        chats,
        add_generation_prompt=True,
        padding=True,
        return_tensors="pt",
        tokenizer_kwargs={"padding_side": "left"},
    ).to(model.device)
    tokens = model.eval().generate(**inputs, max_new_tokens=20, do_sample=False, use_cache=True)
    replies = tokens[:, inputs["input_ids"].shape[1] :]
    print(title)
    answers = tokenizer.batch_decode(replies, skip_special_tokens=True)
    for question, answer in zip(questions, answers, strict=True):
        print(f"  {question} {' '.join(answer.split())}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder"
    )
    parser.add_argument("--output", help="where to save the adapter")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--batch-size", type=int, default=4, help="for each replica")
    options = parser.parse_args()

    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    settings = SFTConfig(
        options.output or tempfile.gettempdir(),
        num_train_epochs=options.epochs,
        per_device_train_batch_size=options.batch_size,
        learning_rate=2e-3,
        logging_strategy="epoch",
        save_strategy="no",
        bf16=False,  # These three are on by default, and do not suit a CPU.
        activation_checkpointing=False,  # Before Transformers 5.23, `gradient_checkpointing`.
        dataloader_pin_memory=False,
    )
    trainer = SFTTrainer(
        model,
        settings,
        train_dataset=Dataset.from_list([*conversations()]),
        processing_class=tokenizer,
        peft_config=LoraConfig(task_type="CAUSAL_LM", lora_alpha=16, target_modules="all-linear"),
    )

    show_answers("Before:", trainer.model, tokenizer)
    trainer.train()
    show_answers("After:", trainer.model, tokenizer)
    if options.output:
        trainer.save_model()


if __name__ == "__main__":
    main()
