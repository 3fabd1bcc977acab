"""Other builds of the kernels, which a program reaches through a callback and replay.cc."""

import math
import os
import subprocess

import jax
import numpy as np
from jax.lax import bitcast_convert_type as bitcast

from torch2xla.kernels import library

# GCC 12 warns of its own intrinsics.
WARNINGS = ("-Wall", "-Wextra", "-Werror", "-Wno-maybe-uninitialized")
_AVX2 = ("-mavx2", "-mfma", "-mf16c")
_SANITIZE = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all")
# The compiler with its flags, and what runs its programs.
BUILDS = {
    "native": ((os.environ.get("CXX", "c++"), "-march=native"), ()),
    "sanitized": (("g++", "-march=native", *_SANITIZE), ()),
    "avx2": (("g++", *_AVX2, *_SANITIZE), ()),
    "clang": (("clang++", "-march=native", "-mno-amx-int8", "-Wno-unknown-warning-option"), ()),
    "neon": (("aarch64-linux-gnu-g++", "-march=armv8.2-a+dotprod", "-static"), ("qemu-aarch64",)),
}


class Build:
    # Each call is made with both, and has to give the same bytes.
    THREADS = (1, 5)

    def __init__(self, name, folder):
        (compiler, runner), program = BUILDS[name], str(folder / name)
        source = str(library.SOURCES / "tools/replay.cc")
        flags = (*library.FLAGS, *WARNINGS, "-pthread", f"-I{library.SOURCES}")
        subprocess.run([*compiler, *flags, source, "-o", program], check=True)
        self._command = [*runner, program]
        lanes, *others = np.frombuffer(self._ask(_numbers(0)), np.int64).tolist()
        self.features = library.Features(lanes, *map(bool, others))

    def _ask(self, request):
        done = subprocess.run(self._command, input=request, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout

    def run(self, call):
        """Stands in for Call.run."""
        sizes = [math.prod(x.shape) * x.dtype.itemsize for x in call.outputs]

        def replay(*raw):
            request = _numbers(len(call.numbers), *call.numbers, len(raw))
            request += b"".join(_numbers(x.nbytes) + np.asarray(x).tobytes() for x in raw)
            request += _numbers(
                len(sizes), *(n for size in sizes for n in (size, len(call.aliases)))
            )
            first, second = (self._ask(_numbers(count) + request) for count in self.THREADS)
            assert first == second, "the result depends on the number of threads"
            return np.split(np.frombuffer(first, np.uint8), np.cumsum(sizes)[:-1])

        # Outside 64-bit mode, a callback would narrow int64.
        inputs = (bitcast(x, np.int32) if x.dtype == np.int64 else x for x in call.inputs)
        shapes = [jax.ShapeDtypeStruct((size,), np.uint8) for size in sizes]
        pairs = zip(jax.pure_callback(replay, shapes, *inputs), call.outputs, strict=True)
        return [bitcast(raw.reshape(*x.shape, -1), x.dtype) for raw, x in pairs]


def _numbers(*numbers):
    return np.array(numbers, np.int64).tobytes()
