"""GPUs that are not here: XLA's compiler needs only their figures."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import jax
from jax.experimental import topologies

from torch2xla._compat import _jax, _kernels
from torch2xla.compiler.targets import discovery
from torch2xla.errors import Error, OptionError, explain, summary, user_line


@dataclass(frozen=True)
class Card:
    name: str
    capability: int
    memory_bytes: int
    bytes_per_second: int
    cores: int
    units_per_core: int
    clock_ghz: float
    shared_bytes_per_core: int
    l2_bytes: int

    def description(self, cudnn_version: int) -> str:
        """A GpuTargetConfigProto, as text."""
        extension = "ACCELERATED_FEATURES" if self.capability >= 9 else "NONE"
        return f"""
            platform_name: "CUDA" device_description_str: "{self.name}"
            dnn_version_info {{
              major: {cudnn_version // 10000} minor: {cudnn_version % 10000 // 100}
            }}
            gpu_device_info {{
              cuda_compute_capability {{ major: {self.capability} feature_extension: {extension} }}
              device_memory_size: {self.memory_bytes} memory_bandwidth: {self.bytes_per_second}
              core_count: {self.cores} fpus_per_core: {self.units_per_core}
              clock_rate_ghz: {self.clock_ghz} l2_cache_size: {self.l2_bytes}
              shared_memory_per_core: {self.shared_bytes_per_core} shared_memory_per_block: 49152
              shared_memory_per_block_optin: {self.shared_bytes_per_core - 1024}
              registers_per_core_limit: 65536 registers_per_block_limit: 65536
              threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
              block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
            }}
        """


# The figures are those of xla/backends/gpu/target_config/specs, in XLA's source.
CARDS = {
    "a100": Card(
        "NVIDIA A100-SXM4-80GB", 8, 85100068864, 2039040000000, 108, 64, 1.41, 167936, 41943040
    ),
    "h100": Card(
        "NVIDIA H100 80GB HBM3", 9, 84942979072, 3352320000000, 132, 128, 1.98, 233472, 52428800
    ),
    "b200": Card(
        "NVIDIA B200", 10, 191502876672, 7672320000000, 148, 128, 1.965, 233472, 132644864
    ),
}


def card_named(gpu: object) -> Card:
    if not isinstance(gpu, str) or gpu.lower() not in CARDS:
        remedy = f"The cards are {', '.join(CARDS)}."
        raise OptionError(explain(f"Unknown gpu {gpu!r}.", user_line(), remedy))
    return CARDS[gpu.lower()]


@cache
def absent_devices(card: Card, count: int) -> tuple[jax.Device, ...]:
    """Devices that JAX can compile for, and cannot run on."""
    try:
        with discovery.starting_jax():
            _jax.register_cuda_plugin()
        description = card.description(_kernels.cudnn.check_cudnn_version())
        topology = topologies.get_topology_desc(
            "absent", "cuda", target_config=description, topology=f"1x1x{count}"
        )
    except (ImportError, RuntimeError) as error:
        cause = f"Compiling for a GPU needs JAX's CUDA plugin, which did not load: {summary(error)}"
        remedy = f"Run `{discovery.install_command('cuda')}`. It needs no GPU and no driver."
        raise Error(explain(cause, user_line(), remedy)) from None
    return tuple(topology.devices)
