"""How much work a graph is at given sizes, in floating-point operations or their like."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable

from torch import fx

from torch2xla.graph.ops import is_getitem, viewed
from torch2xla.graph.spec import Size, spec_of, tensor_specs

# Writing one element takes about as long as this many operations of a matrix product.
_PER_ELEMENT = 20
# What compiling costs, in the operations that two CPU cores would do in that time.
COMPILE_WORK, COMPILE_WORK_PER_OP = 1e10, 5e8
_ACCELERATOR_SPEEDUP = 100
# Padding adds selections to a program, and copies to a call.
_PADDING_SHARE, PADDING_WORK = 0.05, 5e6
_HAS_KERNEL = re.compile(r"\.(add|_int_)?mm\.|pack_mm|convolution|for_cpu|layer_norm")
_FACTORISES = re.compile(r"cholesky|solve|linalg_(inv|lu|det|slogdet|matrix_exp)")


def with_padding(work: float) -> float:
    return work * (1 + _PADDING_SHARE) + PADDING_WORK


class Work:
    def __init__(self, graph: fx.Graph) -> None:
        self._terms: Counter[tuple[Size, ...]] = Counter()
        # Those of the terms whose padding the native kernels skip.
        self._skipped: Counter[tuple[Size, ...]] = Counter()
        self.op_count = 0
        for node in graph.nodes:
            results = list(tensor_specs(spec_of(node)))
            if node.op != "call_function" or is_getitem(node) or not results:
                continue
            self.op_count += 1
            if not viewed(node):
                terms = self._terms_of(node, results[0].shape)
                self._terms += terms
                if _HAS_KERNEL.search(str(node.target)) and results[0].dtype.itemsize <= 4:
                    self._skipped += terms

    @staticmethod
    def _terms_of(node: fx.Node, shape: tuple[Size, ...]) -> Counter[tuple[Size, ...]]:
        name, terms = str(node.target), Counter({shape: _PER_ELEMENT})
        shapes = [spec.shape for spec in tensor_specs(fx.node.map_arg(node.args, spec_of))]
        if "mm." in name and shapes[-1]:
            terms[*shape, *shapes[-1][-2:-1]] += 2
        elif "convolution_backward" in name:
            terms[*shapes[0], *shapes[2][1:]] += 4
        elif "convolution" in name:
            terms[*shape, *shapes[1][1:]] += 2
        elif "scaled_dot_product" in name:
            terms[*shape, shapes[2][2]] += 4
        elif _FACTORISES.search(name):
            terms[*shapes[0], shapes[0][-1]] += 2
        return terms

    def of_compiling(self, is_cpu: bool) -> float:
        work = COMPILE_WORK + COMPILE_WORK_PER_OP * self.op_count
        return work if is_cpu else work * _ACCELERATOR_SPEEDUP

    def at(self, sizes: Callable[[Size], int]) -> float:
        return _total(self._terms, sizes)

    def skipped_at(self, sizes: Callable[[Size], int]) -> float:
        """The part that, with native kernels, is done at a call's true sizes in any bucket."""
        return _total(self._skipped, sizes)


def _total(terms: Counter[tuple[Size, ...]], sizes: Callable[[Size], int]) -> float:
    return float(sum(n * math.prod(map(sizes, term)) for term, n in terms.items()))
