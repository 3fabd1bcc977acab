"""Convolution in one or two dimensions, forward and backward, with channels last.

Arrays come and go in torch's order. `lowering/layouts.py` removes the transposes between layers.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import torch
from jax import Array, lax
from torch import fx

from torch2xla.converters import Context
from torch2xla.converters.dtypes import TORCH_DTYPES, cast, widen
from torch2xla.converters.results import Results, as_results
from torch2xla.converters.spatial.channels import channels_first, channels_last
from torch2xla.graph.editing import Inserter
from torch2xla.graph.ops import arguments
from torch2xla.graph.spec import spec_of
from torch2xla.kernels.calls import Call, Extent, kernel
from torch2xla.kernels.endings import Ending, Kind, Shape, Step, follow
from torch2xla.kernels.moves import transposed
from torch2xla.kernels.nodes import add_result, are_floats, extents_of, unfilled
from torch2xla.kernels.sums import column_sums

aten = torch.ops.aten

# Fewer channels in a group would leave most lanes empty.
MIN_CHANNELS = 8
# The transpose of a strided convolution takes a call for each offset within a stride.
MAX_PHASES = 8


class Images(NamedTuple):
    """A shape of (batch, channel, *space), and its real part."""

    shape: tuple[int, ...]
    batch: Extent
    sizes: Sequence[Any]

    @classmethod
    def of(cls, shape: tuple[int, ...], extents: dict[int, Extent]) -> Images:
        batch, _, *space = (extents.get(d, Extent.whole(n)) for d, n in enumerate(shape))
        return cls(shape, batch, [extent.real[0] for extent in space])

    @property
    def pixels(self) -> Extent:
        return Extent.joined([self.batch, Extent(self.shape[2:], self.sizes)])


class Window(NamedTuple):
    """Along one axis. Output i reads the inputs at `i * stride + tap * dilation - padding`."""

    taps: int
    stride: int
    dilation: int
    padding: int


class Correlation(NamedTuple):
    """The linear map from `wide` images to `narrow` ones, and its two transposes."""

    wide: Images
    narrow: Images
    windows: Sequence[Window]
    groups: int
    # Whether the weight is stored with its channels last.
    is_weight_last: bool

    @property
    def is_depthwise(self) -> bool:
        return 1 < self.groups == self.wide.shape[1] == self.narrow.shape[1]

    def _call(self, name: str, x: Array) -> Call:
        """With the Patches of patches.h."""
        taps = math.prod(window.taps for window in self.windows)
        call = Call(name, math.prod(self.narrow.shape) * taps * x.shape[1] // self.groups)
        call.add_input(channels_last(x))
        call.add_extent(self.wide.batch)
        axes = zip(x.shape[2:], self.wide.sizes, self.narrow.sizes, self.windows, strict=True)
        for stored, size, count, window in [(1, 1, 1, Window(1, 1, 1, 0)), *axes][-2:]:
            call.add(stored)
            call.add_size(size)
            call.add_size(count)
            call.add(*window)
        call.add(x.shape[1], 1 if self.is_depthwise else self.groups)
        return call

    def forward(self, x: Array, weight: Array, ending: Ending) -> Array:
        rows = channels_last(weight) if self.is_weight_last else weight
        if self.is_depthwise:
            call = self._call("depthwise", x)
            call.add_matrix(rows.reshape(len(rows), -1))
        else:
            call = self._call("convolution", x)
            call.add_matrix(rows.reshape(self.groups, len(rows) // self.groups, -1))
            has_both = weight.shape[1] > 1 and math.prod(weight.shape[2:]) > 1
            call.add(has_both and not self.is_weight_last)
        ending.add_to(call, self.narrow.pixels)
        return ending.result(*call.run())

    def weight_gradient(self, x: Array, y: Array, dtype: torch.dtype, after: Any) -> Array:
        call = self._call("depthwise_gradient" if self.is_depthwise else "convolution_gradient", x)
        channels, taps = y.shape[1], [window.taps for window in self.windows]
        rows = channels_last(y).reshape(-1, channels)
        call.add_matrix(rows, self.narrow.pixels, parts=1 if self.is_depthwise else self.groups)
        if self.is_depthwise:
            Ending((math.prod(taps), channels), dtype).add_to(call)
            call.wait_for(after)
            return transposed(call.run()[0][None], dtype).reshape(channels, 1, *taps)
        Ending((channels, math.prod(taps) * x.shape[1] // self.groups), dtype).add_to(call)
        call.wait_for(after)
        last = call.run()[0].reshape(channels, math.prod(taps), -1)
        if self.is_weight_last:
            return channels_first(last.reshape(channels, *taps, -1))
        return transposed(last, dtype).reshape(channels, -1, *taps)

    def backward(self, y: Array, weight: Array, dtype: torch.dtype) -> Array:
        """The inputs at each offset within a stride meet their own taps, at a stride of one."""
        count, *taps = len(weight) // self.groups, *weight.shape[2:]
        turned = transposed(weight.reshape(self.groups, count, -1), TORCH_DTYPES[weight.dtype])
        turned = channels_first(turned.reshape(-1, *taps, count))
        strides = [window.stride for window in self.windows]
        offsets = itertools.product(*map(range, strides))
        phases = [channels_last(self._phase(y, turned, dtype, offset)) for offset in offsets]
        if len(phases) == 1:
            return channels_first(phases[0])
        for axis in reversed(range(len(strides))):
            count, shape = strides[axis], list(phases[0].shape)
            shape[1 + axis] *= count
            runs = (phases[i : i + count] for i in range(0, len(phases), count))
            phases = [jnp.stack(run, 2 + axis).reshape(shape) for run in runs]
        batch, channels, *space = self.wide.shape
        return channels_first(lax.slice(phases[0], [0] * y.ndim, [batch, *space, channels]))

    def _phase(self, y: Array, weight: Array, dtype: torch.dtype, offsets: Sequence[int]) -> Array:
        shape, sizes, windows = list(self.wide.shape), [], []
        for axis, (offset, window) in enumerate(zip(offsets, self.windows, strict=True), 2):
            taps, stride, dilation, padding = window
            shape[axis] = -(-shape[axis] // stride)
            sizes.append((self.wide.sizes[axis - 2] - offset + stride - 1) // stride)
            met = [k for k in range(taps) if (offset + padding - k * dilation) % stride == 0]
            first, step = met[0] if met else taps, stride // math.gcd(stride, dilation)
            weight = lax.slice_in_dim(weight, first, taps, step, axis)
            before = (first * dilation - offset - padding) // stride
            windows.append(Window(len(met), 1, -step * dilation // stride, before))
        ending = Ending(tuple(shape), dtype, axis=1)
        if not weight.size:
            return jnp.zeros(shape, y.dtype)
        result = Images(ending.shape, self.wide.batch, sizes)
        return Correlation(self.narrow, result, windows, self.groups, True).forward(
            y, weight, ending
        )


@kernel
def convolve(ctx: Context, x: Array, weight: Array, linear: Correlation, ending: Ending) -> Any:
    return [linear.forward(x, weight, ending)]


@kernel
def convolve_transposed(
    ctx: Context, x: Array, weight: Array, bias: Array | None, linear: Correlation
) -> Array:
    y = linear.backward(widen(x), weight, torch.float32)
    y = y if bias is None else y + lax.broadcast_in_dim(widen(bias), y.shape, (1,))
    return cast(y, ctx.out.dtype)


@kernel
def convolve_backward(
    ctx: Context, grad: Array, x: Array, weight: Array, linear: Correlation, *rest: Any
) -> Results:
    is_transposed, wanted, dtype = rest
    grad_x = grad_weight = None
    if wanted[0] and is_transposed:
        grad_x = linear.forward(grad, weight, Ending(x.shape, dtype, axis=1))
    elif wanted[0]:
        grad_x = linear.backward(grad, weight, dtype)
    if wanted[1]:
        wide, narrow = (grad, x) if is_transposed else (x, grad)
        after = None if grad_x is None else channels_last(grad_x)
        grad_weight = linear.weight_gradient(wide, narrow, dtype, after)
    rows, pixels = channels_last(grad), (linear.wide if is_transposed else linear.narrow).pixels
    grad_bias = column_sums(rows, rows, rows=pixels)[0] if wanted[2] else None
    return as_results(ctx, [grad_x, grad_weight, grad_bias])


KERNELS = (convolve, convolve_transposed, convolve_backward)


def _correlation(node: fx.Node, given: Images, made: Images) -> Correlation | None:
    """For the convolution that takes the `given` images, and gives the `made` ones."""
    named = arguments(node)
    weight, groups, rank = spec_of(named["weight"]), named["groups"], len(given.shape) - 2
    steps = [[*named[name]] * rank for name in ("stride", "dilation", "padding")]
    windows = list(map(Window, weight.shape[2:], *steps))
    wide, narrow = (made, given) if named["transposed"] else (given, made)
    linear = Correlation(wide, narrow, windows, groups, weight.dim_order[-1] == 1)
    channels = (
        wide.shape[1] if linear.is_depthwise else min(wide.shape[1], narrow.shape[1]) // groups
    )
    is_transposing = (
        named["transposed"] != ("output_mask" in named) and named.get("output_mask", [1])[0]
    )
    phases = math.prod(window.stride for window in windows) if is_transposing else 1
    is_wide = groups == 1 or channels >= MIN_CHANNELS
    return linear if rank in (1, 2) and is_wide and phases <= MAX_PHASES else None


def _images(node: fx.Node) -> tuple[fx.Node, Images]:
    shape = spec_of(node).shape
    source, extents = unfilled(node, [0, *range(2, len(shape))])
    return source, Images.of(shape, extents)


def choose(node: fx.Node) -> None:
    named = arguments(node)
    weight, bias = named["weight"], named["bias"]
    if not are_floats(node, named["input"], weight, *filter(None, [bias])):
        return
    (x, given), made = _images(named["input"]), Images.of(spec_of(node).shape, extents_of(node))
    if (linear := _correlation(node, given._replace(batch=made.batch), made)) is None:
        return
    if named["transposed"]:
        node.target, node.args, node.kwargs = convolve_transposed, (x, weight, bias, linear), {}
        return
    ending, chain = follow(node, node, [Step(Kind.ADD, Shape.PER_COLUMN, bias)] if bias else [], 1)
    add_result(Inserter(node)(convolve, x, weight, linear, ending, spec=()), chain)


def choose_backward(node: fx.Node) -> None:
    named = arguments(node)
    weight, filled = named["weight"], named["grad_output"]
    if not are_floats(filled, named["input"], weight):
        return
    (x, given), (grad, made) = _images(named["input"]), _images(filled)
    if given.batch == made.batch and (linear := _correlation(node, given, made)):
        rest = named["transposed"], named["output_mask"], spec_of(grad).dtype
        node.target, node.args = convolve_backward, (grad, x, weight, linear, *rest)
        node.kwargs = {}
