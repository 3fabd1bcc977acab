"""Runs the zoo or random programs under `wrap`, and prints what a second process has to repeat."""

import copy
import hashlib
import json
import logging
import warnings
from logging.handlers import BufferingHandler

import torch

import torch2xla
from tests.fuzz.generate import generate
from tests.fuzz.observe import observe
from tests.fuzz.program import make_arguments


def zoo(name):
    from tests.models.test_zoo import assert_same, infer, train, without_randomness
    from tests.models.zoo import ZOO

    model, sizes = ZOO[name]()
    reference = copy.deepcopy(without_randomness(model))
    fast = torch2xla.wrap(model)
    for run, inputs in ((infer, sizes[0]), (infer, sizes[1]), (train, sizes[0])):
        results = run(fast, inputs)
        assert_same(results, run(reference, inputs))
        yield from results.values()


def random_program(seed):
    program = generate(seed)
    fast = torch2xla.wrap(program.function())
    for call in range(len(program.inputs[0].shapes)):
        seen = observe(fast, make_arguments(program.inputs, call), program.order)
        yield from (*seen.values.values(), seen.facts)


def main(kind, cases):
    warnings.simplefilter("ignore")
    log, said = logging.getLogger("torch2xla.capture"), BufferingHandler(10**6)
    log.setLevel(logging.INFO)
    log.addHandler(said)
    found = {}
    for case in cases:
        torch.compiler.reset()
        torch.manual_seed(0)
        said.flush()
        before = torch2xla.stats()
        try:
            results = [x.tolist() if isinstance(x, torch.Tensor) else x for x in kind(case)]
        except Exception as error:
            if kind is zoo:
                raise
            results = type(error)  # as for some programs under any backend
        after = torch2xla.stats()
        found[case] = {
            "results": hashlib.sha256(repr(results).encode()).hexdigest(),
            "xla_calls": after.xla_calls - before.xla_calls,
            "compiles": after.xla_compiles - before.xla_compiles,
            "traces": [record.getMessage() for record in said.buffer],
        }
    print(json.dumps(found))
