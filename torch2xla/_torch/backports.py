"""Faults of torch before 2.14 that would break a promise of ours, mended as later versions do."""

from __future__ import annotations

import traceback
from typing import Any

import torch
from torch._dynamo import config, utils
from torch._dynamo.convert_frame import CatchErrorsWrapper
from torch.fx import _symbolic_trace

IS_NEEDED = torch.__version__ < "2.14"

_is_tracing_anywhere = _symbolic_trace.is_fx_symbolic_tracing
_whole_config_for_logging = utils._get_dynamo_config_for_logging
_convert = CatchErrorsWrapper.__call__


def _is_tracing_in_this_thread() -> bool:
    """While one thread traces, torch refuses compiled calls in all of them."""
    trace = _symbolic_trace.Tracer.trace.__code__
    return _is_tracing_anywhere() and any(f.f_code is trace for f, _ in traceback.walk_stack(None))


def _convert_again_after_a_mode(self: Any, *args: Any, **kwargs: Any) -> Any:
    """Dynamo skips a frame under a dispatch mode, and would then skip its code for good."""
    result = _convert(self, *args, **kwargs)
    if result.guarded_code is None and torch._C._len_torch_dispatch_stack():
        result.apply_to_code = False
    return result


def _config_for_logging() -> str | None:
    with config.patch(ignore_logging_functions=set()):
        return _whole_config_for_logging()


def apply() -> None:
    if IS_NEEDED:
        _symbolic_trace.is_fx_symbolic_tracing = _is_tracing_in_this_thread
        CatchErrorsWrapper.__call__ = _convert_again_after_a_mode  # type: ignore[method-assign]
        # This shortcut misses requires_grad_() on a parameter, which would then never train.
        config.skip_tensor_guards_with_matching_dict_tags = False
        # train_step puts functions in this set, and Dynamo logs a traceback as it sorts them.
        utils._get_dynamo_config_for_logging = _config_for_logging
        # It has no result, so it would be dropped, and a singular matrix would not raise.
        torch.fx.node.has_side_effect(torch.ops.aten._linalg_check_errors.default)
        # With no GPU, the first thread to trace installs a device guard that dies with the thread.
        if torch.cuda.device_count() == 0:
            torch._C._ensureCUDADeviceGuardSet()
