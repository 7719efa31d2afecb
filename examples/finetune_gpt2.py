"""Fine-tunes distilgpt2 with the Hugging Face Trainer: with torch's AdamW, then with fastoptim's.

    pip install torch transformers accelerate
    python examples/finetune_gpt2.py --steps 20

The text is the language reference that ships with Python. The model is downloaded on first use.
"""

import argparse
import statistics
import tempfile
import time
from pydoc_data.topics import topics

from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

import fastoptim.torch

MODEL, TOKENS, BATCH, LR = "distilbert/distilgpt2", 64, 2, 1e-4


class StepTimer(TrainerCallback):
    def __init__(self):
        self.seconds = []

    def on_pre_optimizer_step(self, *args, **kwargs):
        self.start = time.perf_counter()

    def on_optimizer_step(self, *args, **kwargs):
        self.seconds.append(time.perf_counter() - self.start)


def passages():
    text = " ".join(" ".join(topics.values()).split())
    ids = AutoTokenizer.from_pretrained(MODEL)(text, verbose=False)["input_ids"]
    rows = [ids[start : start + TOKENS] for start in range(0, len(ids) - TOKENS, TOKENS)]
    return [{"input_ids": row, "labels": row} for row in rows]


def adamw_for(args):
    """fastoptim's class, with the keywords that the Trainer would have given to torch's."""
    _, keywords = Trainer.get_optimizer_cls_and_kwargs(args)
    return fastoptim.torch.AdamW, keywords


def finetune(choose_optimizer, dataset, steps):
    """Returns each step's loss, and the median seconds in the optimizer."""
    timer = StepTimer()
    with tempfile.TemporaryDirectory() as output:
        args = TrainingArguments(
            output,
            max_steps=steps,
            per_device_train_batch_size=BATCH,
            optim="adamw_torch_fused",
            learning_rate=LR,
            weight_decay=0.01,
            logging_steps=1,
            save_strategy="no",
            use_cpu=True,
            disable_tqdm=True,
        )
        trainer = Trainer(
            AutoModelForCausalLM.from_pretrained(MODEL),
            args,
            train_dataset=dataset,
            callbacks=[timer],
            optimizer_cls_and_kwargs=choose_optimizer(args),
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return losses, statistics.median(timer.seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=20)
    steps, dataset = parser.parse_args().steps, passages()
    theirs, their_time = finetune(Trainer.get_optimizer_cls_and_kwargs, dataset, steps)
    ours, our_time = finetune(adamw_for, dataset, steps)

    print("step     torch fastoptim")
    for step, (a, b) in enumerate(zip(theirs, ours, strict=True), 1):
        print(f"{step:4} {a:9.5f} {b:9.5f}")
    gap = max(abs(a - b) for a, b in zip(theirs, ours, strict=True))
    print(f"largest difference in loss: {gap:.1e}")
    print(f"optimizer step: torch (fused) {their_time:.3f} s, fastoptim {our_time:.3f} s")
    if not gap < 1e-3:
        raise SystemExit("The losses disagree.")
