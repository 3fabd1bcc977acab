"""What is known of a model's code: whether it can see the padding, and whether it has effects.

transformers writes a model that declares a static cache for padded inputs and masked slots, and a
trace shows whether that was all the code that ran. Any other code has to pass proof.py.
"""

from __future__ import annotations

import inspect
import os
import sys
import sysconfig
from dataclasses import dataclass, field
from enum import Enum
from importlib.util import find_spec
from itertools import chain
from types import CodeType, FunctionType
from typing import Any

from torch import nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from torch2xla._compat._torch import dynamo


class Axis(Enum):
    """What `generate` pads."""

    ROWS = "the batch"
    TOKENS = "the prompt"
    SLOTS = "the cache"
    SOURCE = "the encoder's text"


@dataclass(eq=False)
class Evidence:
    # The names of torch's layers that transformers is not known to use.
    foreign: tuple[str, ...]
    needs_proof: bool
    # The axes that cannot be padded, each with the reason.
    shown: dict[Axis, str] = field(default_factory=dict)
    has_effects: bool = False


class Unproved(Exception):
    """A step has not run, and the Evidence now says how to ask for one that can."""


def _folders(*packages: str) -> tuple[str, ...]:
    specs = filter(None, map(find_spec, packages))
    return tuple(os.path.dirname(spec.origin) + os.sep for spec in specs if spec.origin)


TORCH = _folders("torch")
TRANSFORMERS_AND_OURS = (*_folders("transformers", "torch2xla"), "<torch2xla")
_HELPERS = ("huggingface_hub", "kernels", "safetensors", "peft")
# What transformers' models call. PEFT's LoRA layers count too: they treat each token by itself,
# and the variants that do not bring hooks along.
_LIBRARIES = (*TORCH, *TRANSFORMERS_AND_OURS, *_folders(*_HELPERS))
_OWN_CLASSES = ("transformers.", "peft.tuners.lora.", "peft.tuners._buffer_dict")
_PYTHON = (os.path.join(sysconfig.get_path("stdlib"), ""), "<frozen")

# The layers of torch that transformers builds its language models from.
_LAYERS = {
    *(nn.Module, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict, nn.Sequential),
    *(nn.Identity, nn.Linear, nn.Embedding, nn.LayerNorm, nn.RMSNorm, nn.Dropout, nn.Conv1d),
    *(nn.ReLU, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid, nn.Softplus),
}


def is_library_code(code: Any) -> bool:
    if type(code) is not CodeType:
        return False
    file = code.co_filename
    return (
        file.startswith(_LIBRARIES)
        or (file.startswith(_PYTHON) and "-packages" not in file)
        or (file == "<string>" and code.co_name.startswith("__"))  # a dataclass's methods
    )


def is_transformers_file(file: str) -> bool:
    """Or one of ours. torch's guards leave out the start of a path."""
    folders = TRANSFORMERS_AND_OURS[:-1]
    whole = (f + file.rpartition(os.path.basename(f[:-1]) + os.sep)[2] for f in folders)
    return "<torch2xla" in file or any(w.endswith(file) and os.path.isfile(w) for w in whole)


def foreign_parts(model: nn.Module) -> tuple[tuple[str, Any], ...]:
    """Each hook, replaced forward or class that transformers did not put there, by module."""
    found = [("", _identity(hook)) for hook in dynamo.global_forward_hooks()]
    for name, module in model.named_modules():
        kind = type(module)
        is_usual = kind in _LAYERS or kind.__module__.startswith(_OWN_CLASSES)
        if not (is_usual or _is_built_by_transformers(model, name, kind)):
            found.append((name, kind))
        if "forward" in module.__dict__:
            found.append((name, _identity(module.forward)))
        for hook in dynamo.forward_hooks(module):
            found.append((name, _identity(hook)))
    return tuple(part for part in found if not is_library_code(part[1]))


def _is_built_by_transformers(model: nn.Module, name: str, kind: type) -> bool:
    """Whether it is a layer of torch that a constructor above it names, as in an image encoder."""
    path = name.split(".")
    owners = (type(model.get_submodule(".".join(path[:i]))) for i in range(len(path)))
    makers = (inspect.unwrap(c.__init__) for c in owners if c.__module__.startswith(_OWN_CLASSES))
    is_torch = kind.__module__.startswith("torch.nn.modules.")
    return is_torch and any(kind.__name__ in maker.__code__.co_names for maker in makers)


def has_patches(model: nn.Module) -> bool:
    """Looks where a function could have been replaced, for when no trace lists all that ran."""
    kinds = set(map(type, model.modules()))
    owners = (*model.modules(), *kinds, *(sys.modules.get(k.__module__, k) for k in kinds))
    values = chain(ALL_ATTENTION_FUNCTIONS.values(), *(vars(owner).values() for owner in owners))
    functions = (f for v in values if type(v) is FunctionType for f in (v, inspect.unwrap(v)))
    return not all(is_library_code(f.__code__) for f in functions if type(f) is FunctionType)


def has_users_hooks(model: nn.Module) -> bool:
    hooks = chain(dynamo.global_forward_hooks(), *map(dynamo.forward_hooks, model.modules()))
    return not all(map(is_library_code, map(_identity, hooks)))


def _identity(function: Any) -> Any:
    """The same for a hook that is made anew for each call."""
    return getattr(function, "__code__", type(function))
