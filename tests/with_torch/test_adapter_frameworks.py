"""The adapter inside Lightning and the Hugging Face Trainer."""

import runpy

import lightning
import pytest
import torch
import transformers
from adapter_pair import (
    Pair,
    assert_same_bits,
    every_case,
    give_gradients,
    parameters,
    params_of,
    run,
    snapshot,
)
from doc_pages import run_recipe
from lightning.fabric import Fabric
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.pytorch.core.optimizer import LightningOptimizer
from observing import ROOT
from torch.utils.data import DataLoader

import fastoptim.torch as ft


@every_case
@pytest.mark.parametrize("extras", [{}, {"clip_norm": 0.1, "state_dtype": "bfloat16"}])
def test_groups_that_torch_made_can_be_assigned(name, options, extras):
    ours, theirs = Pair(name, options, **extras)
    expected = snapshot(run(Pair(name, options, **extras).ours, 2))
    ours.state.clear()
    ours.param_groups = theirs.param_groups
    assert_same_bits(snapshot(run(ours, 2)), expected)
    ours.add_param_group({"params": parameters()})
    ours.load_state_dict(run(ours, 1).state_dict())


@pytest.mark.parametrize(
    "wrap", [LightningOptimizer, lambda o: Fabric(accelerator="cpu").setup_optimizers(o)]
)
@pytest.mark.filterwarnings("ignore::UserWarning")  # of an idle GPU
def test_lightnings_wrappers_see_the_optimizer_as_it_is(wrap):
    optimizer = ft.AdamW(parameters(), nonfinite="skip")
    wrapper, saved = wrap(optimizer), run(ft.AdamW(parameters(), lr=0.5), 2).state_dict()
    for skipped in (1, 2):
        give_gradients(optimizer, 0)
        params_of(optimizer)[0].grad[0] = torch.inf
        optimizer.step()
        assert wrapper.skipped_steps == skipped
        assert wrapper.grad_norm == optimizer.grad_norm
        wrapper.load_state_dict(saved)
        assert_same_bits(snapshot(optimizer)[1], saved["state"])
    run(optimizer, 1)
    assert wrapper.param_groups[0]["lr"] == 0.5
    assert wrapper.state_dict()["state"][0]["step"] == 3


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")  # Lightning's advice
def test_the_lightning_recipe_trains_as_torch_does(tmp_path):
    class Ours(run_recipe("docs/torch.md", "LightningModule")["Module"]):
        def __init__(self):
            super().__init__()
            self.weight = parameters([(3, 4)])[0]

        def training_step(self, x):
            return (self.weight @ x).square().sum()

    class Theirs(Ours):
        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=1e-2)

    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    quiet |= {"accelerator": "cpu", "plugins": LightningEnvironment(), "default_root_dir": tmp_path}
    modules, batches = (Ours(), Theirs()), DataLoader(parameters([(5, 4)])[0].detach(), None)
    for module, limit in zip(modules, (None, 1.0), strict=True):
        lightning.Trainer(max_epochs=2, gradient_clip_val=limit, **quiet).fit(module, batches)
    torch.testing.assert_close(*(module.weight for module in modules))


def test_the_trainer_recipe_passes_the_trainers_arguments_on(tmp_path):
    recipe = runpy.run_path(str(ROOT / "examples" / "finetune_gpt2.py"))["optimizer_for"]
    config = transformers.GPT2Config(
        vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0
    )
    ids = torch.randint(16, (8, 8), generator=torch.Generator().manual_seed(0))
    args = transformers.TrainingArguments(
        str(tmp_path),
        max_steps=4,
        learning_rate=0.02,
        adam_beta1=0.7,
        adam_beta2=0.8,
        adam_epsilon=1e-3,
        weight_decay=0.3,
        save_strategy="no",
        report_to="none",
        use_cpu=True,
        disable_tqdm=True,
    )
    weights = []
    for choice in (None, recipe(args)):
        torch.manual_seed(0)
        trainer = transformers.Trainer(
            transformers.GPT2LMHeadModel(config),
            args,
            train_dataset=[{"input_ids": row, "labels": row} for row in ids],
            optimizer_cls_and_kwargs=choice,
        )
        trainer.train()
        weights.append(trainer.model.state_dict())
    assert type(trainer.optimizer.optimizer) is ft.AdamW
    torch.testing.assert_close(*weights)
