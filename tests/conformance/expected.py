"""Every exception to "matches eager on XLA within torch's tolerance", each with its reason."""

from fnmatch import fnmatchcase

import torch

# reason -> entries. "name" covers every check of an entry, and "name@a,b" those two checks.
FAILURES = {
    "It gives a Python value that depends on data, so Dynamo ends the graph.": (
        "item allclose equal corrcoef cov nn.functional.gaussian_nll_loss "
        "module:nn.GaussianNLLLoss module:nn.BatchNorm1d@float32"
    ),
    "torch reads the mask's values, to see whether it is causal.": (
        "module:nn.Transformer module:nn.TransformerEncoder"
    ),
    "The size of its result depends on data.": (
        "masked_select nonzero argwhere unique unique_consecutive bincount "
        "repeat_interleave@float32,int64,bool,complex64"
    ),
    "It indexes with a boolean mask, or its gradient does.": (
        "__getitem__@float32,float64 index_put@gradient"
    ),
    "torch's gradient calls `unique`.": "index_fill@gradient",
    "torch treats its sizes as depending on data.": (
        "nn.functional.ctc_loss module:nn.CTCLoss linalg.lstsq*"
    ),
    "XLA has no such factorisation.": "linalg.ldl_*",
    "It has no converter.": "hash_tensor",
    "A size is given as a tensor.": (
        "narrow@float32,gradient,float64,float16,bfloat16,uint8 "
        "tensor_split@float32,noncontiguous,gradient,float64,float16,bfloat16,int32"
    ),
    "XLA has no sparse tensors.": "sparse.sampled_addmm sparse.mm.reduce to_sparse",
    "XLA has no complex32.": "view_as_complex@float16 complex@float16 polar@float16 chalf",
    "It reads memory outside its input.": (
        "as_strided@noncontiguous "
        "as_strided.partial_views@float32,noncontiguous,gradient,int64,int32,uint8,bool"
    ),
    "Dynamo cannot trace its Python code.": (
        "nn.functional.linear_cross_entropy.chunked* module:nn.LinearCrossEntropyLoss "
        "resize_ resize_as_"
    ),
    "Eager runs none of its samples on a CPU.": "view_as_complex@noncontiguous jiterator_*",
}

# (reason, tolerance) -> entries. The tolerance is both relative and absolute.
TOLERANCES = {
    ("The gradient multiplies three inverses, which magnifies their rounding.", 1e-4): (
        "linalg.pinv.hermitian@gradient"
    ),
}

# Eager's CPU kernel gives NaN for these, so its float64 result is the reference.
EAGER_IS_WRONG = "matrix_exp@float16,bfloat16"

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


def is_eager_wrong(name, check):
    return _covers(EAGER_IS_WRONG, name, check)


def wider_tolerance(name, check):
    return max([0, *(t for (_, t), names in TOLERANCES.items() if _covers(names, name, check))])


def _with_values_at_indices(dim_position):
    """Any of several equal elements may be the one whose index is returned."""

    def canonical(out, sample):
        if isinstance(out, torch.Tensor) or sample.args[0].ndim == 0:
            return out
        (values, indices), x = out, sample.args[0].detach()
        dim = (*sample.args[dim_position:], sample.kwargs.get("dim", -1))[0]
        at = indices if indices.ndim == x.ndim else indices.unsqueeze(dim)
        return values, x.gather(dim, at), torch.zeros_like(indices)

    return canonical


def _singular_vectors_multiplied_out(is_adjoint):
    """Each pair of singular vectors has a free phase, and those past the rank a free basis."""

    def canonical(out, sample):
        if isinstance(out, torch.Tensor):
            return out
        u, s, v = (part.detach() for part in out)
        rank, vh = s.shape[-1], v if is_adjoint else v.mH
        return s, (u[..., :rank] * s[..., None, :]) @ vh[..., :rank, :], u.mH @ u, vh @ vh.mH

    return canonical


def _eigenvectors_multiplied_out(out, sample):
    values, vectors = (part.detach() for part in out)
    rebuilt = torch.linalg.solve(vectors, vectors * values[..., None, :], left=False)
    return _in_order(values, sample), rebuilt, torch.linalg.vector_norm(vectors, dim=-2)


def _in_order(values, sample):
    if not values.is_complex():
        return values
    return values.gather(-1, (values.real + 0.01 * values.imag).argsort(-1))


# entry -> a function of (output, sample) that removes a choice which torch leaves open.
CANONICAL = {
    **dict.fromkeys(["median", "nanmedian", "mode"], _with_values_at_indices(dim_position=1)),
    **dict.fromkeys(["kthvalue", "topk"], _with_values_at_indices(dim_position=2)),
    **dict.fromkeys(["svd", "svd_lowrank", "pca_lowrank"], _singular_vectors_multiplied_out(False)),
    "linalg.svd": _singular_vectors_multiplied_out(True),
    **dict.fromkeys(["linalg.eig", "linalg.eigh"], _eigenvectors_multiplied_out),
    "linalg.eigvals": _in_order,
}
