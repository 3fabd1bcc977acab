"""`generate` as a JAX function: pads the inputs, reads the prompt, loops, and crops the tokens."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax
from torch import Tensor

from torch2xla.converters.dtypes import jax_dtype
from torch2xla.generation.export.search import Search
from torch2xla.generation.export.stages import Stages


class Generation:
    def __init__(
        self, model: Any, search: Search, inputs: Mapping[str, Tensor], stage: Callable[..., Any]
    ) -> None:
        """`stage` makes a JAX function of a torch one, given examples of its arguments."""
        self.search, self.inputs = search, dict(inputs)
        self.stages = stages = Stages(model, search)
        self.samples = bool(search.rules.config.do_sample)
        self.main = stages.model.main_input_name if stages.has_encoder else "input_ids"
        self._start = stage(stages.start, self.inputs, torch.tensor(0))
        fixed, changing, logits = self._start.examples
        self._noise_shape = len(logits), logits.shape[-1]
        noise = torch.empty(self._noise_shape, dtype=torch.float32) if self.samples else None
        self._first = stage(stages.advance, fixed, changing, noise, logits)
        self._later = stage(stages.advance, fixed, changing, noise, None)

    def signature(self) -> list[jax.ShapeDtypeStruct]:
        """The inputs, of any batch and prompt length up to the example's, and then any key."""
        shape, is_text = self.inputs[self.main].shape, self.main == "input_ids"
        sizes = _sizes_up_to({"batch": shape[0]} | ({"prompt_length": shape[1]} if is_text else {}))
        arrays = []
        for name, tensor in self.inputs.items():
            varying = sizes if is_text and name != "decoder_input_ids" else sizes[:1]
            dtype = np.int32 if tensor.dtype == torch.int64 else jax_dtype(tensor.dtype)
            arrays.append(jax.ShapeDtypeStruct((*varying, *tensor.shape[len(varying) :]), dtype))
        return [*arrays, *([jax.eval_shape(jax.random.key, 0)] if self.samples else [])]

    def __call__(self, weights: Sequence[Array], *arrays: Array) -> tuple[Array, Array]:
        """The tokens, and whether every check passed."""
        given = dict(zip(self.inputs, arrays, strict=False))
        batch, length = given[self.main].shape[:2]
        rows = batch * (len(self.search.prompt) // len(self.inputs[self.main]))
        inputs = {name: _edge_padded(x, self.inputs[name]) for name, x in given.items()}
        (fixed, changing, logits), ok = self._start(
            weights, inputs, jnp.asarray(length, jax_dtype(torch.int64))
        )

        def advance(stage: Any, changing: Any, ok: Array, logits: Array | None) -> Any:
            count = changing["state"]["count"]
            noise = self._noise(arrays[-1], count, rows) if self.samples else None
            (changing, goes_on), passed = stage(weights, fixed, changing, noise, logits)
            return changing, ok & passed, goes_on

        changing, ok, _ = lax.while_loop(
            lambda carry: carry[1] & carry[2],
            lambda carry: advance(self._later, carry[0], carry[1], None),
            advance(self._first, changing, ok, logits),
        )
        tokens = self._tokens(fixed["prompt"], changing["state"], length)
        return _resized(tokens, 0, rows).astype(np.int32), ok

    def _noise(self, key: Array, step: Array, rows: Any) -> Array:
        """Exponential, and never zero, since the probabilities are divided by it."""
        least = np.finfo(np.float32).tiny
        uniform = jax.random.uniform(
            jax.random.fold_in(key, step), self._noise_shape, np.float32, minval=least
        )
        # A row of padding then ends when the last real one does.
        return -jnp.log(uniform)[jnp.minimum(jnp.arange(len(uniform)), rows - 1)]

    def _tokens(self, prompt: Array, state: dict[str, Array], length: Any) -> Array:
        """As `generate` returns them, but padded to the length limit."""
        search, stages, pad = self.search, self.stages, self.search.rules.pad
        new = jnp.where(jnp.arange(stages.most_steps) < state["count"], state["chosen"], pad)
        if search.is_whisper:  # which leaves out its prompt and its end token
            return jnp.where(jnp.isin(new, jnp.asarray(search.rules.stops)), pad, new)
        if stages.has_encoder:
            return jnp.concatenate([prompt, new], 1)
        joined = jnp.concatenate([_resized(prompt, 1, length), new], 1)
        return joined if search.counts_new_tokens else _resized(joined, 1, stages.capacity)


def _sizes_up_to(limits: Mapping[str, int]) -> list[Any]:
    """Symbolic sizes, each written as what is left under its limit.

    A serialized function loses a constraint such as `size <= limit` from its signature, and fails
    only in the compiler, as "Error refining shapes". That a variable is positive is checked at the
    call, and that error gives the variable's name.
    """
    names = {f"room_within_{name}_limit_of_{limit}": limit for name, limit in limits.items()}
    constraints = [f"{name} <= {limit}" for name, limit in names.items()]
    rooms = jax.export.symbolic_shape(", ".join(names), constraints=constraints)
    return [limit + 1 - room for limit, room in zip(names.values(), rooms, strict=True)]


def _edge_padded(array: Array, example: Tensor) -> Array:
    """Repeats the last row and the last token, which are sure to be in range."""
    for axis, (size, limit) in enumerate(zip(array.shape, example.shape, strict=True)):
        if not isinstance(size, int):
            array = _resized(array, axis, limit)
    return array.astype(jax_dtype(example.dtype))


def _resized(array: Array, axis: int, size: Any) -> Array:
    """Cut, or lengthened with its last entry, since either size may be symbolic."""
    return jnp.take(array, jnp.arange(size), axis, mode="clip")
