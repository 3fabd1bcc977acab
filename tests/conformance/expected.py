"""Every check that does not pass on XLA alone, each with its reason."""

from tests.conformance.plan import covers

# reason -> entries. "name" covers every check of an entry, and "name@a,b" those two checks.
# A symbolic check is excused wherever its form at fixed sizes is listed.
FAILURES = {
    "It gives a Python value that depends on data, so Dynamo ends the graph.": (
        "item allclose equal corrcoef cov nn.functional.gaussian_nll_loss "
        "module:nn.GaussianNLLLoss module:nn.BatchNorm1d@float32 "
        "module:nn.BatchNorm3d@noncontiguous"
    ),
    "torch reads the mask's values, to see whether it is causal.": (
        "module:nn.Transformer module:nn.TransformerEncoder"
    ),
    "The size of its result depends on data.": (
        "masked_select nonzero argwhere unique unique_consecutive bincount "
        "nn.functional.one_hot@int64 "
        "repeat_interleave@float32,noncontiguous,int64,bool,complex64"
    ),
    "It indexes with a boolean mask, or its gradient does.": (
        "__getitem__@float32,float64,int32 index_put@gradient"
    ),
    "torch's gradient calls `unique`.": "index_fill@gradient",
    "torch treats its sizes as depending on data.": (
        "nn.functional.ctc_loss module:nn.CTCLoss linalg.lstsq*"
    ),
    "XLA has no such factorisation.": "linalg.ldl_*",
    "XLA takes another branch of the complex logarithm.": "logcumsumexp@complex64",
    "It has no converter.": "hash_tensor",
    "A size is given as a tensor.": (
        "narrow@float32,gradient,float64,float16,bfloat16,uint8 "
        "tensor_split@float32,noncontiguous,gradient,float64,float16,bfloat16,int32,uint8,bool"
    ),
    "XLA has no sparse tensors.": "sparse.sampled_addmm sparse.mm.reduce to_sparse",
    "XLA has no complex32.": "view_as_complex@float16 complex@float16 polar@float16 chalf",
    "It reads memory outside its input.": (
        "as_strided@noncontiguous "
        "as_strided.partial_views@float32,noncontiguous,gradient,bfloat16,int64,int32,uint8,bool"
    ),
    "Dynamo cannot trace its Python code.": (
        "nn.functional.linear_cross_entropy.chunked* module:nn.LinearCrossEntropyLoss "
        "resize_ resize_as_"
    ),
    "Eager runs none of its samples on a CPU.": "view_as_complex@noncontiguous jiterator_*",
}


def failure_reason(name, check):
    return next((why for why, names in FAILURES.items() if covers(names, name, check)), None)
