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


# entry -> a function of (output, sample) that removes a choice which torch leaves open.
CANONICAL = {}
