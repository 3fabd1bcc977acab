"""Functions and their inputs. Each tries several settings, to share one compile."""

import math

import torch
import torch.nn.functional as F
from torch import linalg

from tests.converters.layers.parity import randn

CASES = {}


def case(*args, grad=True):
    def register(fn):
        CASES[fn.__name__] = fn, args, grad
        return fn

    return register


def with_specials(x):
    """Ties, NaN, and whole windows of -inf."""
    x = x.round()
    x[0, 0] = -math.inf
    x.view(-1)[x.numel() // 2 :: 7] = math.nan
    return x


@case(with_specials(randn(2, 2, 9, 20)))
def max_pool(x):
    return [
        F.max_pool2d(x, 3, 2, 1, return_indices=True),
        F.max_pool2d(x, (2, 3), 2, 1, (3, 2), ceil_mode=True, return_indices=True),
        F.max_pool2d(x[0], (1, 18), 1, (0, 2), return_indices=True),
        F.max_pool3d(x, 2, 1, 1, return_indices=True),
        F.max_pool1d(x[1], 3, return_indices=True),
    ]


@case(with_specials(randn(2, 2, 80, 80)), grad=False)
def max_pool_keeps_nan_in_large_windows(x):
    return F.max_pool2d(x, 80), F.adaptive_max_pool1d(x.flatten(2), 1), F.max_pool2d(x, 3, 2, 1)


@case(with_specials(randn(2, 3, 6, 7)))
def adaptive_max_pool(x):
    sizes = [(3, 7), (4, 1), (7, 3)]
    return [F.adaptive_max_pool2d(x, s, True) for s in sizes], F.adaptive_max_pool3d(x, 2, True)


@case(randn(2, 3, 7, 8, 9), randn(2, 3, 3).sigmoid())
def fractional_max_pool(x, samples):
    samples = samples.detach()
    return [
        F.fractional_max_pool2d(x[:, :, 0], (2, 3), (5, 4), None, True, samples[..., :2]),
        F.fractional_max_pool3d(x, 2, (3, 4, 5), None, True, samples),
    ]


@case(randn(2, 3, 6, 7))
def max_unpool(x):
    return F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2, output_size=(6, 7))


@case(randn(2, 3, 7, 21))
def average_pool(x):
    return [
        F.avg_pool2d(x, 2),
        F.avg_pool2d(x, 2, 2, 1, ceil_mode=True),
        F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
        F.avg_pool2d(x, (2, 18), (3, 1), divisor_override=5),
        F.avg_pool3d(x, (2, 3, 17), ceil_mode=True),
    ]


@case(randn(2, 3, 6, 41))
def adaptive_average_pool(x):
    sizes = [(3, 1), (4, 2), (7, 9)]
    return [F.adaptive_avg_pool2d(x, s) for s in sizes], F.adaptive_avg_pool3d(x, (2, 2, 5))


@case(randn(2, 3, 5, 6))
def padding(x):
    modes = ("constant", "reflect", "replicate")
    pads = [(2, 1, 0, 3), (4, -3, -1, 2), (1, 1, 2, 0, 1, 2)]
    return [F.pad(x, pad, mode) for mode in modes for pad in pads]


@case(randn(4, 5, 2), torch.tensor([[1, 4], [-100, 0], [2, 2], [3, -100]]))
def negative_log_likelihood(x, target):
    weight = torch.arange(1.0, 6.0)
    return [
        F.cross_entropy(x[..., 0], target[:, 0]),
        F.nll_loss(x, target, weight),
        F.nll_loss(x[..., 1], target[:, 1], weight, reduction="none"),
        F.nll_loss(x[0, :, 0], target[0, 0], weight, reduction="none"),
        F.nll_loss(x, torch.full_like(target, -100)),
    ]


@case(randn(4, 5), randn(5, 4).T.sigmoid())
def regression_losses(x, y):
    losses = (F.mse_loss, F.smooth_l1_loss, F.huber_loss, F.binary_cross_entropy_with_logits)
    return [
        *(loss(x, y, reduction=r) for loss in losses for r in ("none", "mean")),
        F.smooth_l1_loss(x, y, beta=0.0),
        F.binary_cross_entropy(x.sigmoid(), y, y[0].detach(), reduction="sum"),
    ]


@case(randn(2, 4), torch.tensor([[3, 0, -1, 1], [2, 2, 1, 0]]))
def margin_losses(x, target):
    return F.multi_margin_loss(x, target[:, 0], p=2), F.multilabel_margin_loss(x, target)


@case(randn(1, 2, 5, 9))
def interpolate(x):
    sizes = [{"scale_factor": 2}, {"scale_factor": (1.1, 0.6)}, {"size": (8, 4)}]
    modes = ("nearest", "nearest-exact", "bilinear", "bicubic")
    return [F.interpolate(x, mode=mode, **size) for mode in modes for size in sizes]


@case(randn(1, 2, 5, 40))
def interpolate_antialiased(x):
    sizes = [{"scale_factor": (1.7, 0.3)}, {"size": (5, 3), "align_corners": True}]
    modes = ("bilinear", "bicubic")
    return [F.interpolate(x, mode=m, antialias=True, **size) for m in modes for size in sizes]


@case((randn(1, 3, 9, 14) * 90).to(torch.uint8), grad=False)
def interpolate_bytes(x):
    modes = [(mode, antialias) for mode in ("bilinear", "bicubic") for antialias in (False, True)]
    return [F.interpolate(x, (13, 5), mode=m, antialias=a) for m, a in modes]


@case(randn(2, 2, 4, 5), randn(2, 3, 3, 2) * 1.5)
def grid_sample(x, grid):
    return [
        F.grid_sample(x, grid, "bilinear", "zeros", False),
        F.grid_sample(x, grid, "bilinear", "reflection", True),
        F.grid_sample(x, grid, "nearest", "border", True),
        F.grid_sample(x, grid, "bicubic", "reflection", False),
    ]


@case(randn(2, 2, 3, 4, 5), randn(2, 2, 3, 2, 3))
def grid_sample_volume(x, grid):
    return F.grid_sample(x, grid, "bilinear", "border", False)


@case(randn(2, 2, 6, 7))
def unfold_and_fold(x):
    columns = F.unfold(x, (2, 3), (2, 1), 1, (1, 2))
    return columns, F.fold(columns, (6, 7), (2, 3), (2, 1), 1, (1, 2)), F.unfold(x, 2, stride=2)


@case(randn(6, 3), randn(7), torch.tensor([1, 1, 5, 2, 0, 1, 2]), torch.tensor([0, 3, 3, 4]))
def embedding_bag(weight, scales, indices, offsets):
    closed = F.pad(offsets, (0, 1), value=7)
    return [
        F.embedding_bag(indices, weight, offsets, mode="sum", per_sample_weights=scales),
        F.embedding_bag(indices, weight, closed, padding_idx=2, include_last_offset=True),
        F.embedding_bag(indices, weight, offsets, mode="max", padding_idx=2),
        # Eager 2.11 divides by the counts of the wrong rows.
        F.embedding_bag(indices, weight, offsets, scale_grad_by_freq=torch.__version__ >= "2.14"),
    ]


@case(randn(2, 4, 3), randn(5, 3))
def distances(a, b):
    powers = (0.0, 1.0, 2.0, 2.5, math.inf)
    return [torch.cdist(a, b, p) for p in powers], [F.pdist(b, p) for p in powers[1:3]]


@case(randn(2, 3, 4, 5))
def fourier(x):
    spectrum = torch.fft.fftn(x, norm="ortho")
    return spectrum, torch.fft.rfft(x, dim=1), torch.fft.irfft2(spectrum, (4, 7), (2, 0), "forward")


@case(randn(2, 4, 4, dtype=torch.complex128), randn(4, 3, dtype=torch.complex128))
def solvers(a, b):
    return [
        linalg.solve(a, b),
        linalg.solve(a, b.T, left=False),
        linalg.inv(a),
        linalg.slogdet(a),
        linalg.det(a),
        torch.cholesky_solve(b, linalg.cholesky(a @ a.mH, upper=True), upper=True),
    ]


@case(randn(2, 4, 3, dtype=torch.float64))
def factorisations(a):
    (q, r), (values, vectors) = linalg.qr(a), linalg.eigh(a.mT @ a)
    return linalg.lu(a), q.abs(), r.abs(), values, vectors.abs(), linalg.svdvals(a), linalg.pinv(a)


@case(randn(2, 3, 3, dtype=torch.float64))
def matrix_exponential(a):
    return linalg.matrix_exp(a * torch.tensor([1e-3, 6.0])[:, None, None])


@case(randn(4, 3), randn(4, 2), randn(5, 3, 2))
def products(a, b, weight):
    return F.bilinear(a, b, weight), linalg.cross(a, a.flip(0)), a.trace()


@case(randn(4, 3, 2), randn(4, 1, 1), randn(1, 1, 2))
def weight_norm(v, first, last):
    return torch._weight_norm(v, first, 0), torch._weight_norm(v, last, 2)
