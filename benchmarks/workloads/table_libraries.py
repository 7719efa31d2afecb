"""Training runs of models that are mostly a table: the example's, and other libraries' own.

Each runs with torch's fused optimizer, or with ours and one call of `defer_gradients`.
"""

import tempfile
from functools import partial
from pydoc_data.topics import topics
from typing import Any

from benchmarks.workloads import Workload
from benchmarks.workloads.training import Run, Training


class _Library(Training):
    def __init__(self, workload: Workload, ours: bool) -> None:
        self.workload, self.ours = workload, ours

    def optimizer_for(self, model: Any, rule: str) -> tuple[Any, dict[str, Any]]:
        """The class, and its keywords."""
        import torch

        import fastoptim.torch

        if not self.ours:
            return getattr(torch.optim, rule), {"fused": True}
        fastoptim.torch.defer_gradients(model, lazy=True)
        return getattr(fastoptim.torch, rule), {}


class Recommender(_Library):
    """The example's run. It ends by reading the whole model, so it pays for the last catch-up."""

    def new_run(self) -> Run:
        from examples import recommender

        model, batches, held_out = recommender.new_run()
        train = partial(recommender.train, model, batches, self.ours)
        return train, lambda: model(*held_out).item()


class ComplEx(_Library):
    """PyKEEN's model with its defaults, for an epoch of random triples. Its loss is the epoch's."""

    ENTITIES, RELATIONS = 100_000, 40

    def new_run(self) -> Run:
        import torch
        from pykeen.models import ComplEx
        from pykeen.training import SLCWATrainingLoop
        from pykeen.triples import CoreTriplesFactory

        torch.manual_seed(0)
        count, batch = self.workload.steps * self.workload.batch, self.workload.batch
        sizes = self.ENTITIES, self.RELATIONS, self.ENTITIES
        ids = torch.stack([torch.randint(size, (count,)) for size in sizes], 1)
        triples = CoreTriplesFactory(ids, self.ENTITIES, self.RELATIONS)
        model, losses = ComplEx(triples_factory=triples, random_seed=0), []

        def train() -> None:
            kind, keywords = self.optimizer_for(model, "Adam")
            loop = SLCWATrainingLoop(
                model=model,
                triples_factory=triples,
                optimizer=kind(model.parameters(), **keywords),
                automatic_memory_optimization=False,
            )
            losses.extend(loop.train(triples, 1, batch, use_tqdm=False, pin_memory=False))
            model.state_dict()  # Every row catches up.

        return train, lambda: losses[-1]


class MiniLM(_Library):
    """Hugging Face's Trainer, which clips by itself, tunes every weight to tell which topic of
    Python's help a passage is from. Its loss is the mean of the steps'."""

    NAME, TOKENS = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", 24

    def new_run(self) -> Run:
        import transformers as hf

        hf.set_seed(0)
        tokenizer, passages = hf.AutoTokenizer.from_pretrained(self.NAME), []
        for label, text in enumerate(topics.values()):
            ids = tokenizer(text, verbose=False)["input_ids"]
            starts = range(0, len(ids) - self.TOKENS, self.TOKENS)
            passages += [{"input_ids": ids[i : i + self.TOKENS], "labels": label} for i in starts]
        classifier = hf.AutoModelForSequenceClassification
        model, losses = classifier.from_pretrained(self.NAME, num_labels=len(topics)), []

        def train() -> None:
            kind, keywords = self.optimizer_for(model, "AdamW")
            with tempfile.TemporaryDirectory() as output:
                args = hf.TrainingArguments(
                    output,
                    max_steps=self.workload.steps,
                    per_device_train_batch_size=self.workload.batch,
                    save_strategy="no",
                    use_cpu=True,
                    disable_tqdm=True,
                )
                optimizer = kind, keywords | {"lr": args.learning_rate}
                trainer = hf.Trainer(
                    model, args, train_dataset=passages, optimizer_cls_and_kwargs=optimizer
                )
                losses.append(trainer.train().training_loss)
            model.state_dict()  # Every row catches up.

        return train, lambda: losses[-1]
