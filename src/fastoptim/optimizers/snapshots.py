"""Taking a snapshot of an optimizer, and loading one. The caller holds the step lock."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fastoptim import _checks
from fastoptim._checkpoint.npy import storable
from fastoptim._state import old_formats
from fastoptim.optimizers import records, restore, run_settings
from fastoptim.optimizers.restore import Unmatched

if TYPE_CHECKING:
    from fastoptim.optimizers.base import Optimizer


def taken(opt: "Optimizer") -> dict[str, Any]:
    """The arrays in it are the optimizer's own."""
    return {
        "version": old_formats.VERSION,
        "optimizer": opt._kind(),
        "step_count": opt.step_count,
        "skipped_steps": opt.skipped_steps,
        **_settings_after(opt, opt.step_count),
        "state": {record.name: records.entry(record) for record in opt._tree_step.records},
    }


def _settings_after(opt: "Optimizer", steps: int) -> dict[str, Any]:
    profiles = {record.name: record.profile for record in opt._tree_step.records}
    return run_settings.described(opt._hyperparameters, opt._rates, profiles, steps)


def prepare_load(
    opt: "Optimizer", saved: Any, source: restore.Source, has_weights: bool, strict: bool
) -> Callable[[], Unmatched]:
    """Checks a snapshot, and returns the function that copies it in."""
    (saved, version), tree_step = restore.checked(saved, opt._tree_step), opt._tree_step
    kind, rates, setup = saved["optimizer"], opt._rates, None
    same_class, updated = kind == opt._kind(), restore.updated(saved["state"])
    if _checks.flag("strict", strict):
        if not same_class:
            raise ValueError(f"it was saved by {kind} but this optimizer is {opt._kind()}")
        names = dict.fromkeys(tree_step.tree.names)
        restore.require_keys(saved["state"], names, "parameter", "the state")
        run_settings.require_same(saved, _settings_after(opt, saved["step_count"]))
        rates = rates.restored(saved)
    else:
        updated = updated if same_class else set()
        updated |= {record.name for record in tree_step.records if record.count}
    # A frozen parameter has its rule's state only if the run has updated it.
    if any(r.frozen and (r.name in updated) != r.has_rule_state for r in tree_step.records):
        setup = opt._new_setup(opt.params, opt.groups, updated=updated)
        tree_step = setup.tree_step
    saved = old_formats.with_present_entries(saved, version, tree_step.records)
    their_spec = opt._spec if same_class else opt._spec_of(kind)
    configs = (setup.hyperparameters if setup else opt._hyperparameters).configs
    weights = [*map(storable, tree_step.weights())] if has_weights else None
    plan = restore.Restore(source, strict, their_spec, same_class)
    plan.match(saved, tree_step, configs, weights)

    def commit() -> Unmatched:
        plan.apply()
        if setup:
            opt._replace_setup(setup)
        opt._set_rates(rates)
        opt._check_before_step = True
        if same_class and plan.same_parameters:
            opt._engine.step_count = saved["step_count"]
            opt._engine.skipped_steps = saved["skipped_steps"]
        return plan.unmatched

    return commit
