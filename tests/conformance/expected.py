"""Every exception to "matches eager on XLA within torch's tolerance", each with its reason."""

from fnmatch import fnmatchcase

import torch

# reason -> entries. "name" covers every check of an entry, and "name@a,b" those two checks.
FAILURES = {}

# (reason, tolerance) -> entries. The tolerance is both relative and absolute.
TOLERANCES = {}

# Their values are whatever the memory held, so only shapes and dtypes are compared.
UNINITIALISED = {
    "empty",
    "empty_like",
    "empty_permuted",
    "empty_strided",
    "new_empty",
    "new_empty_strided",
}


def _covers(patterns, name, check):
    for pattern in patterns.split():
        entry, _, checks = pattern.partition("@")
        if fnmatchcase(name, entry) and (not checks or check in checks.split(",")):
            return True
    return False


def failure_reason(name, check):
    return next((why for why, names in FAILURES.items() if _covers(names, name, check)), None)


def wider_tolerance(name, check):
    return max([0, *(t for (_, t), names in TOLERANCES.items() if _covers(names, name, check))])


def _with_values_at_indices(dim_position):
    """Any of several equal elements may be the one whose index is returned."""

    def canonical(out, sample):
        if isinstance(out, torch.Tensor) or sample.args[0].ndim == 0:
            return out
        (values, indices), x = out, sample.args[0].detach()
        dim = (*sample.args[dim_position:], sample.kwargs.get("dim", -1))[0]
        at = indices if indices.ndim == x.ndim else indices.unsqueeze(dim)
        return values, x.gather(dim, at), torch.zeros_like(indices)

    return canonical


# entry -> a function of (output, sample) that removes a choice which torch leaves open.
CANONICAL = {
    **dict.fromkeys(["median", "nanmedian", "mode"], _with_values_at_indices(dim_position=1)),
    **dict.fromkeys(["kthvalue", "topk"], _with_values_at_indices(dim_position=2)),
}
