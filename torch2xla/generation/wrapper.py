"""The wrapper of a model that has `generate`.

transformers still checks the arguments and runs the search. We replace its cache for the length
of the search, and know a call of the model that comes from the search by that cache.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from torch.compiler import is_dynamo_compiling
from transformers import GenerationMixin
from transformers.generation import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput

from torch2xla._compat import _torch, _transformers
from torch2xla._compat._torch import dynamo
from torch2xla._compat._transformers import RUN_ENCODER, SAMPLE, is_stock
from torch2xla.errors import FallbackWarning, explain, user_line
from torch2xla.generation import encoder, loop
from torch2xla.generation.cache import FixedCache, has_recurrent_state, why_not_fixed
from torch2xla.generation.decoder import Decoder
from torch2xla.generation.programs import Programs
from torch2xla.generation.steps import CACHE
from torch2xla.generation.support import why_not_static


def _over_fixed_cache(name: str, search: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """One of transformers' searches, or our own `search` in its place, run over a FixedCache."""
    stock = getattr(GenerationMixin, name)

    @functools.wraps(stock)  # generate reads the signature
    def method(self: Any, input_ids: Any, **kwargs: Any) -> Any:
        model, config, real = self._orig_mod, kwargs["generation_config"], kwargs.get(CACHE)
        if _runs_eagerly() or not _can_fix_cache(model, name, kwargs):
            return getattr(type(model), name)(self, input_ids, **kwargs)
        cache = kwargs[CACHE] = FixedCache(real, config.max_length - input_ids.shape[1])
        cache.decoder = Decoder(model, programs := _programs(self))
        if name != _transformers.ASSISTED_SEARCH:
            programs.history.note(model, input_ids, kwargs, not _loops(input_ids, **kwargs))
        output = (search or stock)(self, input_ids, **kwargs)
        cache.write_back()
        if isinstance(output, dict) and output.get(CACHE) is cache:
            output[CACHE] = real
        return output

    return method


def _loops(
    input_ids: Any,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    synced_gpus: bool = False,
    streamer: Any = None,
    **model_kwargs: Any,
) -> bool:
    rules = (logits_processor, stopping_criteria, generation_config)
    decoder = model_kwargs[CACHE].decoder
    return streamer is None and not synced_gpus and loop.can_loop(decoder, input_ids, *rules)


def _sample(
    self: Any,
    input_ids: Any,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    synced_gpus: bool = False,
    streamer: Any = None,
    **model_kwargs: Any,
) -> Any:
    rules = (logits_processor, stopping_criteria, generation_config)
    cache = model_kwargs[CACHE]
    if not _loops(input_ids, *rules, synced_gpus, streamer, **model_kwargs):
        return getattr(GenerationMixin, SAMPLE)(
            self, input_ids, *rules, synced_gpus, streamer, **model_kwargs
        )
    sequences = loop.sample(self, input_ids, *rules, model_kwargs)
    if not generation_config.return_dict_in_generate:
        return sequences
    kind = GenerateDecoderOnlyOutput if cache.cross is None else GenerateEncoderDecoderOutput
    return kind(sequences=sequences, **{CACHE: cache})


class Generating:
    """What the wrapper of such a model has before all that other wrappers have."""

    __slots__ = ()
    _orig_mod: Any
    _xla_call: Callable[..., Any]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return self._orig_mod(*args, **kwargs)
        if type(cache := kwargs.get(CACHE)) is FixedCache:
            return cache.decoder(cache, kwargs)
        return self._xla_call(self._orig_mod, args, kwargs)

    def get_compiled_call(self, compile_config: Any = None) -> Callable[..., Any]:
        """On a GPU, transformers would otherwise put Inductor on top."""
        return self.__call__


def _run_encoder(self: Any, *args: Any, **kwargs: Any) -> Any:
    model = self._orig_mod
    prepare = getattr(type(model), RUN_ENCODER)
    if _runs_eagerly() or hasattr(model, "hf_device_map") or not encoder.can_pad(model):
        return prepare(self, *args, **kwargs)
    if not is_stock(model, RUN_ENCODER):
        return prepare(self, *args, **kwargs)
    return prepare(encoder.PaddedEncoder(self, _programs(self)), *args, **kwargs)


setattr(Generating, RUN_ENCODER, _run_encoder)
for _name in (SAMPLE, _transformers.BEAM_SEARCH, _transformers.ASSISTED_SEARCH):
    setattr(Generating, _name, _over_fixed_cache(_name, _sample if _name == SAMPLE else None))


def _programs(wrapper: Any) -> Programs:
    compiler = wrapper._xla_compiler

    def make() -> Programs:
        programs = Programs(compiler.settings)
        compiler.rehearsals.append(programs.warm_up)
        return programs

    return compiler.kept((Programs, type(wrapper._orig_mod)), make)


def _runs_eagerly() -> bool:
    return _torch.observing_mode_active() or dynamo.stance() == "force_eager"


def _can_fix_cache(model: Any, search: str, kwargs: dict[str, Any]) -> bool:
    reason = why_not_static(model) or _why_not_this_call(model, search, kwargs)
    if reason is not None:
        cause = f"generate cannot use a static cache, since {reason}."
        remedy = "The results are the same, but slower: each step has a cache of a new shape."
        warnings.warn(explain(cause, user_line(), remedy), FallbackWarning, stacklevel=2)
    return reason is None


def _why_not_this_call(model: Any, search: str, kwargs: dict[str, Any]) -> str | None:
    cache, config = kwargs.get(CACHE), kwargs["generation_config"]
    if cache is None or not config.use_cache:
        return "use_cache is off"
    if not is_stock(model, search) or _transformers.reorders_its_own_cache(model):
        return f"{type(model).__name__} has a search of its own"
    if config.max_length is None:
        return "there is no length limit"
    if any(getattr(kwargs.get(name), "ndim", 2) != 2 for name in _MASKS):
        return "its attention mask is not two-dimensional"
    if model.config.is_encoder_decoder != hasattr(cache, "cross_attention_cache"):
        return "its cache does not match its cross-attention"
    if getattr(model.config, "add_cross_attention", False):
        return "it is a decoder with cross-attention"
    if model.config.is_encoder_decoder and not isinstance(kwargs["encoder_outputs"], Mapping):
        return "encoder_outputs is not a ModelOutput"
    if config.output_attentions and any(cache.is_sliding):
        return "the attentions of a sliding window were asked for"
    if search == _transformers.ASSISTED_SEARCH and has_recurrent_state(cache):
        return "assisted decoding has to take its recurrent state back"
    return why_not_fixed(cache)


_MASKS = ("attention_mask", "decoder_attention_mask")
