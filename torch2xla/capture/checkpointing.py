"""Makes activation checkpointing keep random draws instead of drawing them again.

torch would replay them from a saved generator state. That state means nothing to XLA, so the
backward pass would see other dropout masks than the forward pass did.
"""

from __future__ import annotations

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from torch2xla.graph.ops import is_getitem, is_random

aten = torch.ops.aten

RECOMPUTED = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)


def save_random_draws(joint: fx.GraphModule) -> None:
    """Edits a joint forward and backward graph, before it is partitioned."""
    for node in list(joint.graph.nodes):
        if not is_random(node) or node.meta.get("recompute") not in RECOMPUTED:
            continue
        if node.target is aten.native_dropout.default:
            _recompute_from_mask(node)
        for saved in (node, *filter(is_getitem, node.users)):
            saved.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    joint.recompile()


def _recompute_from_mask(dropout: fx.Node) -> None:
    """Leaves only the mask to be kept, at one byte for each element."""
    results = {user.args[1]: user for user in dropout.users}
    x, p, train = dropout.args
    if results.keys() != {0, 1} or train is False or not isinstance(p, float) or p >= 1:
        return
    out, mask = results[0], results[1]
    with dropout.graph.inserting_after(mask):
        masked = dropout.graph.call_function(
            aten.native_dropout_backward.default, (x, mask, 1 / (1 - p))
        )
    masked.meta = dict(out.meta)
    out.replace_all_uses_with(masked)
    dropout.graph.erase_node(out)
