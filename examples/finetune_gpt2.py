"""Fine-tunes distilgpt2 with the Hugging Face Trainer: with an optimizer, then with fastoptim's.

    pip install torch transformers accelerate schedulefree
    python examples/finetune_gpt2.py --rule adamw --steps 20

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

MODEL, TOKENS, BATCH = "distilbert/distilgpt2", 64, 2
RATES = {"adamw": 1e-4, "adafactor": 1e-3, "schedule-free": 1e-4}
ORIGINALS = {
    "adamw": "adamw_torch_fused",
    "adafactor": "adafactor",
    "schedule-free": "schedule_free_adamw",
}


class Timer(TrainerCallback):
    def __init__(self):
        self.steps, self.iterations = [], []

    def on_step_begin(self, *args, **kwargs):
        self.iteration_start = time.perf_counter()

    def on_pre_optimizer_step(self, *args, **kwargs):
        self.step_start = time.perf_counter()

    def on_optimizer_step(self, *args, **kwargs):
        self.steps.append(time.perf_counter() - self.step_start)

    def on_step_end(self, *args, **kwargs):
        self.iterations.append(time.perf_counter() - self.iteration_start)


def passages():
    text = " ".join(" ".join(topics.values()).split())
    ids = AutoTokenizer.from_pretrained(MODEL)(text, verbose=False)["input_ids"]
    rows = [ids[start : start + TOKENS] for start in range(0, len(ids) - TOKENS, TOKENS)]
    return [{"input_ids": row, "labels": row} for row in rows]


def optimizer_for(args, rule="adamw", ours=True):
    """A class, with the keywords that the Trainer would have given to the original."""
    original, keywords = Trainer.get_optimizer_cls_and_kwargs(args)
    if ours and rule == "adafactor":  # transformers' Adafactor has other keywords than torch's.
        keywords = {"lr": args.learning_rate, "eps": (1e-15, 0), "scale_parameter": False}
        return fastoptim.torch.Adafactor, keywords
    replacement = fastoptim.torch.AdamW if rule == "adamw" else fastoptim.torch.ScheduleFreeAdamW
    return replacement if ours else original, keywords


def finetune(rule, ours, dataset, steps):
    """Returns each step's loss, and the median seconds of a step and of a whole iteration."""
    timer, schedule_free = Timer(), rule == "schedule-free"
    with tempfile.TemporaryDirectory() as output:
        args = TrainingArguments(
            output,
            max_steps=steps,
            per_device_train_batch_size=BATCH,
            optim=ORIGINALS[rule],
            lr_scheduler_type="constant" if schedule_free else "linear",
            learning_rate=RATES[rule],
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
            optimizer_cls_and_kwargs=optimizer_for(args, rule, ours),
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return losses, statistics.median(timer.steps), statistics.median(timer.iterations)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rule", choices=RATES, default="adamw")
    parser.add_argument("--steps", type=int, default=20)
    options, dataset = parser.parse_args(), passages()
    theirs, *their_times = finetune(options.rule, False, dataset, options.steps)
    ours, *our_times = finetune(options.rule, True, dataset, options.steps)

    print("step  original fastoptim")
    for step, (a, b) in enumerate(zip(theirs, ours, strict=True), 1):
        print(f"{step:4} {a:9.5f} {b:9.5f}")
    gap = max(abs(a - b) for a, b in zip(theirs, ours, strict=True))
    print(f"largest difference in loss: {gap:.1e}")
    for part, a, b in zip(("optimizer step", "iteration"), their_times, our_times, strict=True):
        print(f"{part}: original {a:.3f} s, fastoptim {b:.3f} s ({a / b:.2f} times as fast)")
    if not gap < 1e-3:
        raise SystemExit("The losses disagree.")
