"""Each family of rules gives eager's results at several sizes, from one program for each pass."""

import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.helpers import compile_strict, on_xla
from torch2xla import FallbackWarning

# (batch, length) of x, which is (batch, length, 4). All of them have the bucket (8, 16).
SIZES = [(3, 11), (5, 16), (7, 9)]
# torch 2.11 traces strided pooling once for odd sizes and once for even ones.
ODD_SIZES = [(3, 11), (5, 15), (7, 9)]
# The length is the product of the last two, so junk lies between its real entries.
SPLIT_SIZES = [(3, 4, 5), (5, 3, 7), (7, 6, 5)]
RARE = ("solvers", "pairs", "bags")
W, TABLE, KERNEL = torch.randn(4, 4), torch.randn(12, 4), torch.randn(4, 4, 3, 3) / 4


def ids(x, limit):
    return (x[..., 0].detach() * 997).long().abs() % limit


def image(x):
    """Its height is the batch, and its width the length."""
    return torch.stack([x, x.cos()]).permute(0, 3, 1, 2)


def attend(x, **kwargs):
    heads = x.unflatten(2, (2, 2)).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads.sin(), heads.cos(), **kwargs)


def written(x):
    y = x * 1
    y[:, -1] = x[:, 0]
    y[1:, 2:-2:2] += 1
    y[:, -3:, 0] = x[:, :3, 1]
    return y


def solved(x):
    matrix = x @ x.mT / 9 + torch.eye(x.shape[1])
    factors, pivots = torch.linalg.lu_factor(matrix.flip(1))
    return (
        *(torch.linalg.solve(matrix, x), torch.linalg.inv(matrix), matrix.logdet()),
        *(torch.linalg.lu_solve(factors, pivots, x), torch.linalg.cholesky(matrix)),
        torch.linalg.svdvals(x.mT @ x),
    )


def unpooled(x):
    return F.max_unpool2d(*F.max_pool2d(image(x).mT, (2, 1), return_indices=True), (2, 1))


def patched(x):
    settings = {"kernel_size": (3, 2), "padding": (1, 2), "stride": (1, 2), "dilation": (1, 2)}
    columns = F.unfold(image(x), **settings).sin()
    tall = F.unfold(x.mT[..., None], (3, 1), padding=(1, 0))
    pooled = F.adaptive_max_pool2d(image(x), 1), *F.adaptive_max_pool2d(image(x), (2, 5), True)
    return columns, F.fold(columns, x.shape[:2], **settings), tall, *pooled


def bagged(x):
    flat, table = ids(x, 12).flatten(), TABLE * x.mean()
    offsets = torch.arange(len(x)) * 5
    bags = (F.embedding_bag(flat, table, offsets, mode=mode) for mode in ("mean", "max"))
    weighted = F.embedding_bag(ids(x, 12), table, mode="sum", per_sample_weights=x[..., 1])
    return *bags, weighted


def paired(x):
    rows, edges = x.flatten(0, 1), x[0, :, 0].detach().abs().cumsum(0)
    values = x[..., 1].detach().clamp(min=-1).log() * -4
    certain = torch.eye(x.shape[1])[-1].expand(len(x), -1)
    return (
        F.cross_entropy(rows @ rows.cos().T, torch.arange(len(rows))),
        *(F.bilinear(x, x.cos(), KERNEL.flatten(2)[..., :4]), torch.cdist(x, x[:, 1:].cos(), 3)),
        *(torch.searchsorted(edges, values), torch.bucketize(values, edges, right=True)),
        *(torch.multinomial(certain, 1), x.masked_scatter(x > 0, x.transpose(0, 1).cos())),
    )


FAMILIES = {
    "patches": patched,
    "bags": bagged,
    "pairs": paired,
    "solvers": solved,
    "selections": lambda x: (
        *(*x.median(1), x.where(x > 0, torch.nan).flatten(0, 1).nanmedian(0)[0], unpooled(x)),
        *(x.detach().median(), ids(x, 5).median(), x.detach().take(ids(x, 60) - 30)),
    ),
    "views": lambda x: (
        (x.flatten(0, 1) @ W).view_as(x) + x,
        x.transpose(0, 2).flatten().cumsum(0),
        x.reshape(x.shape[1], x.shape[0], 4) * 2,
        x.repeat(2, 3, 1).flatten(1)[:, 5:] * 2,
        x[:, None].expand(-1, 3, -1, -1).flatten(0, 1).sin(),
    ),
    "reductions": lambda x: (
        *(x.sum(1), x.mean((0, 1)), x.amax(1), x.amin(), (x / 9 + 1).prod(0), x.var(1), x.std()),
        *(*x.max(1), x.argmin(), x.logsumexp(1), x.norm(dim=1), (x > -9).all(), (x > 9).any(0)),
        *(x.softmax(1), x.flatten(0, 1).log_softmax(0), x.mT @ x),
    ),
    "positions": lambda x: (
        *(x[:, -1] * 2, x[-2:, 1:-1:2] * 2, x.flip(0, 1), x.roll(3, 1), x.roll(-2), written(x)),
        *(torch.cat([x, x[:, :2], x.sin()], 1), F.pad(x, (0, 0, 2, 1, -1, 1), value=3.0)),
        *(F.pad(x.mT, (2, 3), mode) for mode in ("reflect", "replicate", "circular")),
        *(x.mT.tril(1), x.unfold(1, 3, 2) * 2, x.split([2, x.shape[1] - 2], 1)[1] * 2),
    ),
    "orders": lambda x: (
        *(*x.sort(1), *x.flatten().sort(descending=True), *x.topk(3, 1), x.cumsum(1)),
        *(*x.topk(2, 0, largest=False), *x.kthvalue(2, 1), *x.cummax(0)),
    ),
    "indices": lambda x: (
        F.embedding(ids(x, 12), TABLE * x.mean()),
        x[torch.arange(len(x)), -ids(x, 9)[:, 0]],
        x.gather(1, ids(x, x.shape[1])[..., None]),
        x.index_select(1, ids(x, 9)[0]),
        (TABLE * 1).index_add(0, ids(x, 12).flatten(), x.flatten(0, 1)),
        x.scatter_add(1, ids(x, 9)[..., None].expand_as(x), x.sin()),
        x.index_put((torch.arange(len(x)), ids(x, 9)[:, 0]), x[:, 0]),
        x.masked_fill(x > 1, 2),
    ),
    "numbers": lambda x: (
        *(x / x.shape[1], x * (1 / len(x)), x[:, : int(x.shape[1] / 2)] + x.shape[1] ** 0.5),
        torch.arange(x.shape[1] - 1, -1, -1) // (ids(x, 5) + 1),
        torch.full((len(x),), x.shape[1]),
    ),
    "attention": lambda x: (
        *(attend(x), attend(x, is_causal=True), attend(x, attn_mask=(x > -1)[:, None, None, :, 0])),
        attend(x, attn_mask=(x @ x.mT)[:, None].detach()),
    ),
    "normalisations": lambda x: (
        *(F.layer_norm(x, (4,), x[0, 0], x[1, 1]), F.layer_norm(x, x.shape[1:])),
        F.batch_norm(x.mT, None, None, x[0, 0], x[1, 1], training=True),
        *(F.group_norm(image(x), 2, x[0, 0], x[1, 1]), F.instance_norm(x.mT)),
    ),
    "windows": lambda x: (
        F.conv2d(image(x), KERNEL * x.mean(), stride=2, padding=1),
        F.conv_transpose2d(image(x), KERNEL, padding=1),
        *F.max_pool2d(image(x), 3, 2, 1, return_indices=True),
        F.avg_pool2d(image(x), 3, 1, 1, count_include_pad=False),
        F.adaptive_avg_pool2d(image(x), (2, 5)),
    ),
    "resizing": lambda x: (
        F.interpolate(image(x), scale_factor=1.5),
        F.interpolate(image(x), size=(5, 7), mode="bilinear"),
    ),
    "losses": lambda x: (
        F.cross_entropy(x.flatten(0, 1), ids(x, 4).flatten(), ignore_index=1, label_smoothing=0.1),
        *(F.mse_loss(x, x.cos()), F.huber_loss(x, x.flip(1), reduction="sum")),
        F.binary_cross_entropy(x.sigmoid(), x.detach().cos().abs()),
    ),
}


def outcome(fn, x):
    x = x.clone().requires_grad_()
    results = fn(x)
    generator = torch.Generator().manual_seed(0)
    tracked = [r for r in results if r.requires_grad]
    tangents = [torch.randn(r.shape, dtype=r.dtype, generator=generator) for r in tracked]
    return results, torch.autograd.grad(tracked, x, tangents)


def assert_one_program(fn, all_sizes=SIZES):
    def marked(x):
        torch._dynamo.maybe_mark_dynamic(x, list(range(x.ndim - 1)))
        return compiled(x)

    compiled = compile_strict(fn)
    with on_xla() as grown, warnings.catch_warnings(action="error", category=FallbackWarning):
        for sizes in all_sizes:
            x = torch.randn(*sizes, 4)
            expected = outcome(fn, x)
            actual = outcome(marked, x)
            torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    assert grown.xla_compiles == 2


@pytest.mark.parametrize(
    "family", [pytest.param(f, marks=pytest.mark.slow if f in RARE else []) for f in FAMILIES]
)
def test_forward_and_backward(family):
    guards_parity = torch.__version__ < "2.14" and family in ("selections", "windows")
    assert_one_program(FAMILIES[family], ODD_SIZES if guards_parity else SIZES)


@pytest.mark.parametrize(
    "family",
    [pytest.param(f, marks=[] if f == "attention" else pytest.mark.slow) for f in FAMILIES],
)
def test_a_length_that_a_view_merged(family):
    assert_one_program(lambda x: FAMILIES[family](x.flatten(1, 2)), SPLIT_SIZES)


def test_a_recurrent_layer_stops_at_the_true_length():
    """Through the op that `nn.LSTM` is traced as, since Dynamo fixes the module's length."""
    weights = [w.detach() for w in nn.LSTM(4, 3).parameters()]

    def both_directions(x):
        state, scaled = [x[:, 0, :3], x[:, 1, :3]], [w * x.mean().cos() for w in weights]
        layer = partial(torch.ops.torch2xla.rnn_layer, "lstm", x.transpose(0, 1), state, scaled)
        return *layer(True, False), *layer(True, True)

    assert_one_program(both_directions)
