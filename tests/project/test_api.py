"""The public surface. A change here breaks users."""

import dataclasses
import inspect
import warnings
from types import SimpleNamespace

import pytest

import torch2xla
from torch2xla import errors
from torch2xla._support import versions
from torch2xla.options import Options

SIGNATURES = {
    "wrap": "(model, fullgraph=False, dynamic=None, **options)",
    "warm_up": "(fast)",
    "unwrap": "(model)",
    "train_step": "(model, optimizer, loss_fn, accumulate=1, max_grad_norm=None, **options)",
    "Trainer": "(model=None, args=None, *others, xla=None, **named)",
    "sync": "(model_or_optimizer)",
    "to_jax": "(model, args, kwargs=None)",
    "to_flax": "(model, args, kwargs=None)",
    "export": "(model, args, kwargs=None, dynamic_shapes=None, platforms=None, embed_weights=True)",
    "export_generate": "(model, inputs, platforms=None, embed_weights=True, **settings)",
    "from_jax": "(jax_fn)",
    "from_flax": "(nnx_module)",
    "register_converter": "(op)",
    "explain": "(model_or_fn, args, kwargs=None, **options)",
    "plan": "(target, args, kwargs=None, gpu='h100', count=1, **options)",
    "stats": "()",
}


def test_the_public_names():
    assert (
        sorted(torch2xla.__all__)
        == dir(torch2xla)
        == sorted([*SIGNATURES, "Error", "FallbackWarning"])
    )
    assert not hasattr(torch2xla, "compile")


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_signature(name):
    function = getattr(torch2xla, name)
    parameters = inspect.signature(function).parameters.values()
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    assert str(bare) == SIGNATURES[name] and function.__doc__


def test_the_options_and_their_defaults():
    assert dataclasses.asdict(Options()) == dict(
        strict=False,
        new_shapes="auto",
        device=None,
        freeze=False,
        mesh=None,
        shardings=None,
        cache_dir=None,
        verify=False,
        xla_options={},
        kernels=True,
        buckets=None,
        background=False,
        mode=None,
    )


def test_the_counters():
    names = ["xla_compiles", "cache_hits", "xla_calls", "torch_calls", "fallback_ops"]
    assert list(vars(torch2xla.stats())) == [*names, "compile_seconds", "traces"]


def test_every_error_has_one_base():
    kinds = [kind for name, kind in vars(errors).items() if name.endswith("Error")]
    assert len(kinds) > 1 and all(issubclass(kind, torch2xla.Error) for kind in kinds)


@pytest.mark.parametrize(
    ("installed", "named"),
    [
        ({"torch": "2.11.0+cpu", "jax": "0.10.0"}, []),
        ({"torch": "{}.{}.9".format(*versions.NEWEST_TESTED["torch"])}, []),
        ({"torch": "2.100.0a0+git1", "jax": "0.10.2"}, ["torch"]),
        ({"torch": "3.0.0", "jax": "1.0.0.dev1"}, ["torch", "jax"]),
    ],
)
def test_an_untested_version_gets_one_warning(installed, named, monkeypatch):
    def distributions(name):
        return [SimpleNamespace(version=installed[name])] if name in installed else []

    monkeypatch.setattr(versions.metadata, "distributions", distributions)
    with warnings.catch_warnings(record=True, action="always") as caught:
        versions.warn_if_untested()
    assert len(caught) == bool(named)
    assert all(f"{name} {installed[name]}" in str(caught[0].message) for name in named)
