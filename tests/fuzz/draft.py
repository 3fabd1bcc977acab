"""A program in the making. Each line is run in eager at every size before it is kept."""

from dataclasses import dataclass

import torch

from tests.fuzz.program import Input, Program

MAX_RANK = 8
MAX_ELEMENTS = 400_000


class Refused(Exception):
    """The step does not suit the values that it drew."""


def require(condition):
    if not condition:
        raise Refused


@dataclass(eq=False)
class Value:
    name: str
    # What it holds in each call.
    tensors: list[torch.Tensor]

    def __str__(self):
        return self.name

    @property
    def rank(self):
        return self.tensors[0].ndim

    @property
    def memory(self):
        return self.tensors[0].untyped_storage().data_ptr()

    @property
    def dims(self):
        """For each dimension, its length in each call."""
        return list(zip(*(t.shape for t in self.tensors), strict=True))

    def size(self, dim):
        return f"{self}.size({dim})"


class Draft:
    def __init__(self, random, calls, backward):
        self.random, self.calls, self.backward = random, calls, backward
        self.scopes = [{"torch": torch} for _ in range(calls)]
        self.inputs, self.lines, self.values = {}, [], []
        self.unused, self.rounded_memory = [], set()

    def chance(self, probability):
        return self.random.random() < probability

    def one_of(self, *choices):
        return self.random.choice(choices)

    def fixed(self, length):
        return (length,) * self.calls

    def is_exact(self, value):
        """Only values that no arithmetic has rounded may be compared, or a near tie would flip."""
        return value.memory not in self.rounded_memory

    def pick(self, min_rank=1, exact=False):
        """A float tensor, most often the latest, so that steps form chains."""
        found = [v for v in self.values if v.rank >= min_rank and (self.is_exact(v) or not exact)]
        require(found)
        return found[-1] if self.chance(0.7) else self.random.choice(found)

    def dim_of(self, value):
        dim = self.random.randrange(value.rank)
        return dim - value.rank if self.chance(0.3) else dim

    def dims_to_reuse(self, value):
        """Those of its dimensions by which it can grow, without a result of gigabytes."""
        elements = max(t.numel() for t in value.tensors)
        found = [dim for dim in value.dims if elements * max(dim) <= 10 * MAX_ELEMENTS]
        return found or [self.fixed(2)]

    def new_input(self, dims, below=None):
        shapes = [tuple(dim[call] for dim in dims) for call in range(self.calls)]
        require(all(torch.Size(shape).numel() <= MAX_ELEMENTS for shape in shapes))
        given = Input(shapes, below=below and list(below))
        if not below:
            given.requires_grad = self.backward and (not self.inputs or self.chance(0.7))
            given.transposed = len(dims) > 1 and self.chance(0.15)
        name = f"x{len(self.inputs)}"
        self.inputs[name] = given
        for call, scope in enumerate(self.scopes):
            scope[name] = given.make(call, None, torch.float32)
        return Value(name, [scope[name] for scope in self.scopes])

    def _run(self, line):
        try:
            for scope in self.scopes:
                exec(line, scope)
        except (RuntimeError, IndexError, ValueError, ZeroDivisionError) as error:
            raise Refused from error

    def _keep(self, line):
        self.lines.append(line)
        names = compile(line, "", "exec").co_names
        self.unused = [value for value in self.unused if value.name not in names]

    def define(self, expression, rounds=False, is_final=False):
        """`rounds` says that the expression does arithmetic. Its operands may have, too.

        No step reads a final value, whose huge entries would drown the errors of later ones.
        """
        name = f"v{len(self.lines)}"
        self._run(line := f"{name} = {expression}")
        value = Value(name, [scope[name] for scope in self.scopes])
        require(all(t.ndim == value.rank <= MAX_RANK for t in value.tensors))
        require(all(t.numel() <= MAX_ELEMENTS for t in value.tensors))
        # Dynamo traces anew for a size that becomes 0 or 1.
        require(all(min(dim) > 1 or set(dim) == {1} for dim in value.dims))
        if rounds or self._reads_rounded(expression):
            self.rounded_memory.add(value.memory)
        self._keep(line)
        self.unused.append(value)
        if value.tensors[0].is_floating_point() and not is_final:
            self.values.append(value)

    def write(self, target, statement, rounds=False):
        # Eager leaves a write undefined where elements share an address.
        require(all(0 not in t.stride() for t in target.tensors))
        self._run(statement)
        if rounds or self._reads_rounded(statement):
            self.rounded_memory.add(target.memory)
        self._keep(statement)
        self.unused.append(target)

    def _reads_rounded(self, code):
        names = compile(code, "", "exec").co_names
        return any(value.name in names and not self.is_exact(value) for value in self.values)

    def attempt(self, step):
        inputs = dict(self.inputs)
        try:
            step(self)
        except Refused:
            self.inputs = inputs
            return False
        return True

    def finish(self):
        # Returning earlier values too shows which results share memory.
        earlier = self.random.sample(self.values, min(len(self.values), self.one_of(0, 1, 2)))
        outputs = ", ".join(value.name for value in dict.fromkeys([*self.unused, *earlier]))
        body = "".join(f"    {line}\n" for line in [*self.lines, f"return [{outputs}]"])
        return Program(f"def program({', '.join(self.inputs)}):\n{body}", [*self.inputs.values()])
