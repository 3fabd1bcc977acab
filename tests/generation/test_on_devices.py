"""What `generate` does for an accelerator, and for the transformers that comes with one."""

import subprocess
import sys

import jax
import pytest

import torch2xla
from tests.generation.test_generate import assert_generates_as_eager
from tests.module.tiny_models import prompts, tiny

pytestmark = pytest.mark.slow

# Gives the method the name that it has in transformers 5.17.
OLD_NAME = """
import inspect, textwrap, torch
from transformers.generation import utils

new, old = (f"_prepare_{text}encoder_decoder_kwargs_for_generation" for text in ("text_", ""))
mixin = utils.GenerationMixin
if hasattr(mixin, new):
    for name, method in list(vars(mixin).items()):
        if inspect.isfunction(method) and new in (source := inspect.getsource(method)):
            delattr(mixin, name)
            name, scope = name.replace(new, old), {}
            exec(textwrap.dedent(source).replace(new, old), vars(utils), scope)
            scope[name].__qualname__ = f"GenerationMixin.{name}"
            setattr(mixin, name, scope[name])
assert hasattr(mixin, old) and not hasattr(mixin, new)

from tests.generation.test_generate import assert_generates_as_eager, prompts, tiny, wrap

fast = wrap(tiny("t5"))
grown = [assert_generates_as_eager(fast, **prompts(n), max_new_tokens=3) for n in (5, 7, 9)]
assert [bool(g.xla_compiles) for g in grown] == [True, False, False], grown
"""


def test_the_encoder_is_padded_under_its_hooks_old_name(request):
    subprocess.run([sys.executable, "-c", OLD_NAME], cwd=request.config.rootpath, check=True)


def test_sampling_a_large_vocabulary_takes_many_tokens_a_call():
    model = tiny("llama", vocab_size=128256)
    fast = torch2xla.wrap(model, device=jax.devices("cpu")[1], strict=True, cache_dir=False)
    settings = {"do_sample": True, "max_new_tokens": 17, "eos_token_id": None}
    assert assert_generates_as_eager(fast, **prompts(*[5] * 8), **settings).xla_calls == 2
