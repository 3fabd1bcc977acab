"""The checks made of each entry, and how many samples each takes."""

from fnmatch import fnmatchcase

_OTHER_DTYPES = ("float64", "float16", "bfloat16", "int64", "int32", "uint8", "bool", "complex64")
DTYPE_NAMES = ("float32", *_OTHER_DTYPES)

# Each symbolic check, and the check at fixed sizes from whose samples it starts.
SYMBOLIC = {"symbolic": "float32", "symbolic_gradient": "gradient"}

# Checks that are not named after a dtype are in float32.
OP_CHECKS = ("float32", "noncontiguous", "gradient", *SYMBOLIC, *_OTHER_DTYPES)
MODULE_CHECKS = ("float32", "noncontiguous", "gradient", *SYMBOLIC, "float64")

MODULE_SAMPLES = dict.fromkeys(OP_CHECKS, 2) | {"symbolic_gradient": 1}
OP_SAMPLES = MODULE_SAMPLES | {"float32": 6, "gradient": 3}

# Samples share a graph, since much of a compilation's cost does not depend on its size.
SAMPLES_PER_GRAPH = 24


def is_module(name):
    return name.startswith("module:")


def fixed_form(check):
    return SYMBOLIC.get(check, check)


def has_gradient(check):
    return fixed_form(check) == "gradient"


def covers(patterns, name, check):
    """The pattern "name" covers every check of an entry, and "name@a,b" those two checks."""
    for pattern in patterns.split():
        entry, _, checks = pattern.partition("@")
        if fnmatchcase(name, entry) and (not checks or check in checks.split(",")):
            return True
    return False
