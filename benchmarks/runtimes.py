"""ONNX Runtime and OpenVINO, on the model as torch exports it, with torch's number of threads."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch

Run = Callable[[], torch.Tensor]


def is_installed(runtime: str) -> bool:
    return all(map(find_spec, (runtime, "onnxscript")))


def onnxruntime(model: torch.nn.Module, inputs: dict[str, torch.Tensor]) -> Run:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads would otherwise spin on into the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = ort.InferenceSession(_exported(model, inputs), options, ["CPUExecutionProvider"])
    arrays = {x.name: inputs[x.name].numpy() for x in session.get_inputs()}
    return lambda: torch.from_numpy(session.run(None, arrays)[0])


def openvino(model: torch.nn.Module, inputs: dict[str, torch.Tensor]) -> Run:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino as ov

    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_HYPER_THREADING": torch.get_num_threads() == os.cpu_count(),
        "ENABLE_CPU_PINNING": False,
        "INFERENCE_PRECISION_HINT": "f32",  # or it picks bfloat16 where the processor has it
    }
    core = ov.Core()
    compiled = core.compile_model(core.read_model(_exported(model, inputs)), "CPU", settings)
    arrays = {x.any_name: inputs[x.any_name].numpy() for x in compiled.inputs}
    request = compiled.create_infer_request()
    return lambda: torch.from_numpy(request.infer(arrays, share_inputs=True)[0])


@torch.no_grad()
def _exported(model: torch.nn.Module, inputs: dict[str, torch.Tensor]) -> bytes:
    program: Any = torch.onnx.export(model, (), kwargs=inputs, dynamo=True, verbose=False)
    return program.model_proto.SerializeToString()


RUNTIMES = {"onnxruntime": onnxruntime, "openvino": openvino}
