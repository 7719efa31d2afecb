"""Noticing that a copied optimizer holds arrays which nobody else can reach.

joblib stores an array anew at each reference to it, and pickle turns views of one buffer into
separate arrays. Either way the copy would train weights that its model never reads.
"""

import gc
import sys
from typing import Any

from fastoptim._core.tree import Tree, subject


def refuse_orphans(owner: object, tree: Tree, attribute: str) -> None:
    """Raises if some parameter can be reached only through that attribute of `owner`."""
    ids = map(id, tree.leaves(getattr(owner, attribute), "parameter"))
    names = dict(zip(ids, tree.names, strict=True))
    objects: list[Any] = [getattr(owner, attribute)]
    while objects := _held_once(objects):
        if orphans := [names[key] for key in map(id, objects) if key in names]:
            raise RuntimeError(
                f"this optimizer is a copy, and it alone holds {subject('parameter', orphans[0])}, "
                "so updates would be lost. Assign your model's arrays to `opt.params`, or take the "
                "arrays from there; nothing was updated"
            )
        objects = gc.get_referents(*objects)


def _held_once(objects: list[Any]) -> list[Any]:
    """Those with one reference beside the list's."""
    # One such object shows what count this interpreter reports for them.
    holder = [object()]
    objects.append(holder[0])
    *counts, once = map(sys.getrefcount, objects)
    return [item for item, count in zip(objects, counts, strict=False) if count <= once]
