"""Where a result may differ from eager's by more than torch's tolerance, and why."""

import torch

from tests.conformance.plan import covers, fixed_form

# (reason, tolerance) -> entries. The tolerance is both relative and absolute.
TOLERANCES = {
    ("The gradient multiplies three inverses, which magnifies their rounding.", 1e-4): (
        "linalg.pinv.hermitian@gradient"
    ),
    (
        "Scores reach hundreds and the gradient cancels. Eager's error is as large on average.",
        1e-4,
    ): ("torch.ops.aten._scaled_dot_product_flash_attention_for_cpu@gradient"),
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


def is_eager_wrong(name, check):
    return covers(EAGER_IS_WRONG, name, check)


def wider_tolerance(name, check):
    check = fixed_form(check)
    return max([0, *(t for (_, t), names in TOLERANCES.items() if covers(names, name, check))])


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
