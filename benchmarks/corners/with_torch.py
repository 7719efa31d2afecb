"""`fastoptim.torch`, beside `torch.optim` with its defaults."""

from copy import deepcopy
from functools import partial

from benchmarks.corners import case, normal
from benchmarks.corners.steps import plain_step, twins


def _both(name, make_params, **options):
    """Our optimizer and torch's, each with its parameters."""
    import torch

    import fastoptim.torch

    params = make_params(torch), make_params(torch)
    pairs = zip((fastoptim.torch, torch.optim), params, strict=True)
    return *(getattr(module, name)(p, **options) for module, p in pairs), *params


def _transposed(torch):
    params = [torch.from_numpy(normal(23, 9, seed=i)).T for i in range(40)]
    for p in params:
        p.grad = p.contiguous().cos()
    return params


@case(
    "torch.{}, 40 transposed 9 x 23",
    *("SGD", "Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW", "Adamax", "Muon", "NAdam"),
    *("RAdam", "RMSprop"),
)
def _(name):
    ours, plain, p, q = _both(name, _transposed, lr=0.03)
    return ours.step, plain.step, p, q


def _many(torch, count):
    params = [torch.from_numpy(row.copy()) for row in normal(count, 11, 13)]
    for p in params:
        p.grad = p.cos()
    return params


@case("torch.SGD, 10,000 tensors, momentum {}", 0, 0.9)
def _(momentum):
    ours, plain, p, q = _both("SGD", partial(_many, count=10_000), momentum=momentum)
    return ours.step, plain.step, p, q


@case("torch.{}, build and first step on 2,000 tensors, beside fused", "Adagrad", "AdamW", "SGD")
def _(name):
    *optimizers, p, q = _both(name, partial(_many, count=2000))
    ours, fused = map(type, optimizers)
    options = {"momentum": 0.9} if name == "SGD" else {}
    return lambda: ours(p, **options).step(), lambda: fused(q, fused=True, **options).step(), p, q


@case("torch.{}, 77 x 91, beside NumPy", "LAMB", "Lion", "ScheduleFreeAdamW")
def _(name):
    import torch

    import fastoptim.torch

    p, q, g = twins(77, 91)
    (tensor := torch.from_numpy(p)).grad = torch.from_numpy(g)
    ours = getattr(fastoptim.torch, name)([tensor], lr=0.1)
    if name == "ScheduleFreeAdamW":
        ours.train()
    return ours.step, plain_step(name.lower(), q, g), p, q


@case("torch.{}, {} sparse rows of 7,000 x 3", ("SparseAdam", 9), ("SGD", 9), ("SGD", 3000))
def _(name, count):
    def table(torch):
        p, ids = torch.from_numpy(normal(7000, 3)), torch.arange(count)[None] ** 2 % 7000
        p.grad = torch.sparse_coo_tensor(ids, p[:count].cos(), p.shape, check_invariants=True)
        return [p]

    ours, plain, p, q = _both(name, table, lr=0.1)
    return ours.step, plain.step, p, q


@case("torch.AdamW, {}", "state_dict", "load_state_dict", "zero_grad")
def _(action):
    *optimizers, p, q = _both("AdamW", _transposed)
    for opt in optimizers:
        opt.step()
    arguments = [optimizers[1].state_dict()] if action == "load_state_dict" else []
    return *(partial(getattr(opt, action), *arguments) for opt in optimizers), p, q


@case("torch.AdamW, load_state_dict, beside loading a copy")
def _():
    ours, plain, p, q = _both("AdamW", _transposed)
    plain.step(), ours.step()
    saved = plain.state_dict()
    return (
        partial(ours.load_state_dict, saved),
        lambda: plain.load_state_dict(deepcopy(saved)),
        p,
        q,
    )


@case("torch.{} under OneCycleLR, 6 tensors", "AdamW", "SGD")
def _(name):
    import torch

    *optimizers, p, q = _both(name, partial(_many, count=6))
    schedulers = [torch.optim.lr_scheduler.OneCycleLR(opt, 0.01, 10**8) for opt in optimizers]

    def iteration(scheduler):
        scheduler.optimizer.step()
        scheduler.step()

    return *(partial(iteration, scheduler) for scheduler in schedulers), p, q


@case("torch.AdamW, {}, 40 tensors", "add_param_group", "deepcopy")
def _(action):
    optimizers = _both("AdamW", _transposed)[:2]

    def by_groups(opt):
        first, *others = opt.param_groups[0]["params"]
        new = type(opt)([first])
        for other in others:
            new.add_param_group({"params": other})
        return new

    def groups_after(opt):
        return len((deepcopy if action == "deepcopy" else by_groups)(opt).param_groups)

    for opt in optimizers:
        opt.step()
    return tuple(partial(groups_after, opt) for opt in optimizers)


@case("torch.{}, 40 tensors", "AdamW.averaged()", "ScheduleFreeAdamW.eval() and train()")
def _(action):
    import torch

    import fastoptim.torch

    p, is_ema = _many(torch, 40), action == "AdamW.averaged()"
    opt = fastoptim.torch.AdamW(p, ema=0.9) if is_ema else fastoptim.torch.ScheduleFreeAdamW(p)
    if not is_ema:
        opt.train()
    opt.step(), opt.step()
    q, state = deepcopy(p), [opt.state[x]["average" if is_ema else "z"].clone() for x in p]

    def ours():
        with opt.averaged():  # For the schedule-free rule, this calls eval() and train().
            pass

    def swap():
        saved = [x.clone() for x in q]
        for values in (state, saved):
            for x, value in zip(q, values, strict=True):
                x.copy_(value)

    def move():
        for weight in (1 - 1 / 0.9, 1 - 0.9):
            for x, z in zip(q, state, strict=True):
                x.lerp_(z, weight)

    return ours, swap if is_ema else move, p, q


@case(
    "torch.{}, search {}, 30 arrays of 7",
    ("LBFGS", None),
    ("LBFGS", "strong_wolfe"),
    ("BFGS", "strong_wolfe"),
)
def _(name, search):
    import torch

    import fastoptim.torch

    scales = torch.linspace(0.5, 2, 210)

    def solve(cls):
        params = [torch.ones(7, requires_grad=True) for _ in range(30)]
        opt = cls(params, line_search_fn=search)

        def closure():
            opt.zero_grad()
            (loss := (scales * (torch.cat(params) - 2) ** 2).sum()).backward()
            return loss

        opt.step(closure)
        return params

    return partial(solve, getattr(fastoptim.torch, name)), partial(solve, torch.optim.LBFGS)


@case(
    "torch.defer_gradients, {} {:,} x {}, batch {}",
    ("Linear", 30, 7, 5),
    ("Linear", 900, 700, 300),
    ("Linear", 300, 4000, 20),
    ("bfloat16 Linear", 1100, 1000, 8),
    ("Embedding", 9000, 12, 4000),
    ("Embedding", 40_000, 40, 50),
    ("Embedding", 2100, 750, 1000),
    ("EmbeddingBag", 40_000, 40, 9000),
    ("lazy sparse Embedding", 200_000, 32, 2000),
    ("lazy sparse EmbeddingBag", 200_000, 32, 1500),
)
def _(layer, m, n, batch):
    import torch

    import fastoptim.torch

    *traits, layer = layer.split()
    dtype = torch.bfloat16 if "bfloat16" in traits else torch.float32
    options = {"sparse": True} if "sparse" in traits else {}
    make = partial(getattr(torch.nn, layer), m, n, dtype=dtype, **options)
    x = torch.arange(batch) ** 2 % m
    x = torch.from_numpy(normal(batch, m)).to(dtype) if layer == "Linear" else x
    x = x.view(-1, 30) if layer == "EmbeddingBag" else x
    models = [(torch.manual_seed(0), make())[1] for _ in range(2)]
    fastoptim.torch.defer_gradients(models[0], lazy="lazy" in traits)

    def iteration(model, opt):
        opt.zero_grad()
        model(x).cos().sum().backward()
        opt.step()

    steps = [partial(iteration, m, fastoptim.torch.SGD(m.parameters())) for m in models]
    return *steps, *(model.weight.double for model in models)
