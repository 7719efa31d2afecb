"""The adapter inside the libraries of docs/frameworks.md."""

import copy
import re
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


def recipe(word, **names):
    return run_recipe("docs/frameworks.md", word, **names)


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


def set_up_by_fabric(optimizer):
    """Left to detect its environment, Lightning would start MPI in this process."""
    return Fabric(accelerator="cpu", plugins=LightningEnvironment()).setup_optimizers(optimizer)


@pytest.mark.parametrize("wrap", [LightningOptimizer, set_up_by_fabric])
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
    class Ours(recipe("LightningModule")["Module"]):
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


@pytest.mark.parametrize(("optim", "name"), [("adamw_torch", "AdamW"), ("adafactor", "Adafactor")])
def test_the_trainer_recipes_train_as_the_trainers_own_choice_does(optim, name, tmp_path):
    config = transformers.GPT2Config(
        vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0
    )
    ids = torch.randint(16, (8, 8), generator=torch.Generator().manual_seed(0))
    data = [{"input_ids": row, "labels": row} for row in ids]
    args = transformers.TrainingArguments(
        str(tmp_path),
        optim=optim,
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
    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(config).double()
    theirs = transformers.Trainer(copy.deepcopy(model), args, train_dataset=data)
    # The keys' bias has a gradient of zero but for rounding, which Adafactor would magnify.
    for each in (model, theirs.model):
        bias = each.transformer.h[0].attn.c_attn.bias
        bias.register_hook(lambda grad: grad.index_fill(0, torch.arange(8, 16), 0))
    theirs.train()
    ours = recipe(f"optimizer_cls_and_kwargs=({name}", model=model, args=args, data=data)["trainer"]
    ours.train()
    assert type(ours.optimizer.optimizer) is getattr(ft, name)
    torch.testing.assert_close(model.state_dict(), theirs.model.state_dict())

    example = runpy.run_path(str(ROOT / "examples" / "finetune_gpt2.py"))
    assert example["optimizer_for"](args, name.lower()) == ours.optimizer_cls_and_kwargs


@pytest.mark.parametrize("scale", [1, 1e-9, 1e-22])
@pytest.mark.parametrize("rows", [slice(None), slice(2)], ids=["all rows", "two rows"])
def test_adafactor_follows_transformers_however_small_the_gradients(scale, rows):
    ours, theirs = (parameters([(8, 6), (40,), (3, 4, 5)], torch.float32) for _ in range(2))
    for optimizer in (
        ft.Adafactor(ours, 0.01, eps=(1e-15, 0), scale_parameter=False),
        transformers.Adafactor(theirs, 0.01, scale_parameter=False, relative_step=False),
    ):
        for step in range(5):
            give_gradients(optimizer, step)
            for p in params_of(optimizer):
                p.grad[rows] *= scale
            optimizer.step()
    torch.testing.assert_close(ours, theirs)


def agent_weights(agent):
    return agent.learn(64).policy.state_dict()


@pytest.mark.filterwarnings("ignore::UserWarning")  # of an idle GPU
def test_the_stable_baselines_recipe_trains_as_ppo_does_and_needs_its_eps():
    settings = {"n_steps": 32, "batch_size": 16, "n_epochs": 2, "device": "cpu"}
    made = recipe("stable_baselines3", settings=settings)
    ours = agent_weights(made["agent"])
    theirs, without_eps = (
        agent_weights(made["PPO"]("MlpPolicy", "CartPole-v1", seed=0, **settings, **policy))
        for policy in ({}, {"policy_kwargs": {"optimizer_class": ft.Adam}})
    )
    assert type(made["agent"].policy.optimizer) is ft.Adam
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-6)
    assert any((without_eps[name] - theirs[name]).abs().max() > 1e-4 for name in theirs)


def test_the_stable_baselines_table_has_each_algorithms_settings():
    import stable_baselines3

    page = (ROOT / "docs" / "frameworks.md").read_text()
    rows = re.findall(r"^\| `(.*)` \| `(\w+)` \| `(\{.*\})` \|$", page, re.MULTILINE)
    assert len(rows) == 3
    for algorithms, name, keywords in rows:
        for algorithm in algorithms.split("`, `"):
            task = "CartPole-v1" if algorithm == "DQN" else "Pendulum-v1"
            policy = getattr(stable_baselines3, algorithm)("MlpPolicy", task, device="cpu").policy
            theirs = getattr(policy, "actor", policy).optimizer
            ours = getattr(ft, name)(parameters(), theirs.defaults["lr"], **eval(keywords))
            assert isinstance(ours, type(theirs))
            assert ours.defaults == theirs.defaults


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
def test_the_pykeen_recipe_trains_as_its_adam_does(tmp_path, monkeypatch):
    monkeypatch.setenv("PYSTOW_HOME", str(tmp_path))  # The import makes folders there.
    from pykeen.models import ComplEx
    from pykeen.triples import CoreTriplesFactory

    ids = torch.randint(9, (40, 3), generator=torch.Generator().manual_seed(0))
    triples, weights = CoreTriplesFactory.create(ids, 9, 9), []
    for is_ours in (False, True):
        model = ComplEx(triples_factory=triples, embedding_dim=4, random_seed=0)
        loop = recipe("pykeen", model=model, triples=triples)["loop"]
        if not is_ours:
            loop = type(loop)(
                model=model,
                triples_factory=triples,
                optimizer="Adam",
                optimizer_kwargs={"lr": 0.01},
            )
        loop.train(triples, num_epochs=2, batch_size=16, use_tqdm=False, pin_memory=False)
        assert (type(loop.optimizer) is ft.Adam) == is_ours
        weights.append(model.state_dict())
    torch.testing.assert_close(*weights)


def test_the_skorch_recipe_trains_as_torch_does():
    torch.manual_seed(0)
    x, model = torch.randn(40, 3), torch.nn.Linear(3, 1)
    ours, theirs = (recipe("skorch", model=copy.deepcopy(model))["net"] for _ in range(2))
    for net in (ours, theirs.set_params(optimizer=torch.optim.AdamW)):
        net.set_params(verbose=0, max_epochs=3).fit(x, x[:, :1])
    assert type(ours.optimizer_) is ft.AdamW
    assert not torch.equal(ours.module_.weight, model.weight)
    torch.testing.assert_close(ours.module_.state_dict(), theirs.module_.state_dict())


def test_the_pyro_recipe_trains_as_its_adam_does():
    import pyro
    from pyro.distributions import Normal

    def model():
        mean = pyro.sample("mean", Normal(0.0, 1.0))
        pyro.sample("x", Normal(mean, 1.0), obs=torch.tensor(3.0))

    results = []
    for optimizer in (pyro.optim.Adam({"lr": 0.01}), recipe("PyroOptim")["optimizer"]):
        pyro.set_rng_seed(0)
        pyro.clear_param_store()
        guide = pyro.infer.autoguide.AutoNormal(model)
        inference = pyro.infer.SVI(model, guide, optimizer, pyro.infer.Trace_ELBO())
        results.append([inference.step() for _ in range(10)])
    assert {type(each) for each in optimizer.optim_objs.values()} == {ft.Adam}
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-5)
