"""The benchmark's models lower for accelerators, forward and backward. Nothing is run."""

import jax
import pytest
import torch
from torch import nn

from benchmarks.workloads import GPU_WORKLOADS, WORKLOADS
from torch2xla._compat._torch.training import one_time_logging_skipped
from torch2xla.capture.aot import to_aten
from torch2xla.compiler.building import Builder
from torch2xla.compiler.cache.outlines import Outline
from torch2xla.compiler.executable import SEED, Job, _Tracer
from torch2xla.compiler.lowering.support import Support
from torch2xla.compiler.passes.partition import partition
from torch2xla.compiler.signature import stored
from torch2xla.converters import Target
from torch2xla.graph.ops import outputs
from torch2xla.graph.spec import map_specs, spec_of
from torch2xla.options import Contract, Options

ALL = {**WORKLOADS, **GPU_WORKLOADS}
QUICK = ("gpt-train",)


def shallow_model(workload):
    """With unfilled weights, and the first of each run of like layers."""
    with torch.device("meta"):
        model = workload.make_model().to(workload.dtype)
    for parent in list(model.modules()):
        for name, layers in parent.named_children():
            is_stack = name in ("layers", "layer", "h") and "MobileNet" not in type(model).__name__
            is_one_block = name == "layer" and isinstance(layers, nn.Sequential)  # in a ResNet
            if is_stack and not is_one_block and isinstance(layers, (nn.ModuleList, nn.Sequential)):
                del layers[1:]
    return model.to_empty(device="cpu").train(workload.kind == "train")


def lower(graph, platform):
    target = Target(platform)
    split = partition(graph, Support({}, target, {}))
    assert not split.fallbacks
    [segment] = split.segments
    builder = Builder(Outline(segment.graph), (), Options(), Contract(), None)
    signature = builder.signature(())
    tracer = _Tracer(builder._function((), target), Job(signature, target, builder.options))
    with jax.enable_x64(True):
        traced = jax.jit(tracer.main).trace(*map(stored, signature.inputs), SEED)
        return traced.lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in ALL]
)
def test_forward_and_backward_lower(name):
    workload, programs = ALL[name], []

    def build(outline):
        graph = outline.graph
        programs.extend(lower(graph, platform) for platform in ("cuda", "tpu"))
        specs = [node and spec_of(node) for node in outputs(graph)]
        return lambda inputs: list(map_specs(lambda spec: spec.empty(), specs))

    model = shallow_model(workload)
    inputs = {key: workload._placed(x, "cpu") for key, x in workload.make_inputs().items()}
    if workload.kind == "generate":
        inputs["use_cache"] = False
    compiled = torch.compile(
        lambda: model(**inputs)[0],
        backend=lambda module, examples: (
            to_aten(module, examples, build, Options(cache_dir=False)).run
        ),
        fullgraph=True,
    )
    with one_time_logging_skipped():
        result = compiled()
    trained = [param for param in model.parameters() if param.requires_grad]
    torch.autograd.grad(result, trained, torch.empty_like(result), allow_unused=True)
    assert len(programs) == 4
    assert all(
        "stablehlo.dot_general" in text or "stablehlo.convolution" in text for text in programs
    )
