import logging
from collections import OrderedDict

import jax
import torch
from torch import nn

from tests.helpers import compile_strict, on_xla


def test_a_profile_shows_module_paths(tmp_path):
    block = nn.Sequential(OrderedDict(projection=nn.Linear(8, 8)))
    compiled = compile_strict(nn.Sequential(OrderedDict(encoder=block)))
    with torch.no_grad(), on_xla(), jax.profiler.trace(tmp_path / "profile"):
        compiled(torch.randn(4, 8))
    (profile,) = (tmp_path / "profile").rglob("*.xplane.pb")
    assert b"encoder.projection/" in profile.read_bytes()


def test_the_log_says_what_compiles_why_and_for_how_long(caplog):
    compiled = compile_strict(lambda x: x + 1, dynamic=True)
    with caplog.at_level(logging.INFO, logger="torch2xla"), on_xla():
        compiled(torch.ones(2))
        compiled(torch.ones(30))
    for part in ("its first call", "a new shape", "Compiled for cpu in"):
        assert part in caplog.text
