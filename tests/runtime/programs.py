"""Writes random NumPy programs, as source text that a failing test can show."""

import collections
import math
import random
import re
import string

import attrs
import numpy as np

import fedtypes as ft
from tests.core.tensor.cases import EVERYTHING, quietly

# In a step, `x`, `y` and `z` stand for earlier values. The other fields are those of `_fields`.
VIEWS = [
    "np.transpose({x}, {order})",
    "{x}.T",
    "{x}[{slices}]",
    "{x}[{slices}]",
    "{x}[..., {small}]",
    "np.expand_dims({x}, {axis})",
    "{x}.reshape(-1, {x}.shape[-1])",
    "{x}.reshape({x}.shape[::-1])",
    "{x}.ravel()",
    "np.broadcast_to({x}, (2, *{x}.shape))",
    "np.repeat({x}, 2, {axis})",
    "np.concatenate([{x}, {y}, {x}], {axis})",
    "np.stack([{x}, {y}], {axis})",
    "np.array_split({x}, 2, {axis})[1]",
    "np.pad({x}, {widths}, constant_values={small})",
    "np.roll({x}, 1, {axis})",
    "np.take({x}, [[1, 0], [-1, 1]], {axis})",
    "ops.index_update({x}, np.s_[{slices}], 2)",
    "ops.index_update({x}, -1, {y})",
    "ops.scatter_add({x}, [0, 1, 0], {x}[1])",
]
LINEAR = [
    "{x} + {y}",
    "{x} - {y} * 2",
    "{x} + {x}[..., :1]",
    "{x} * 2 - {x}.shape[0]",
    "np.maximum({x}, {y})",
    "np.sum({x}, {axes}, keepdims={flag})",
    "np.max({x}, {axes}, keepdims={flag})",
    "{x} - np.min({x}, {axis}, keepdims=True)",
    "np.cumsum({x}, {axis})",
    "ops.max_pool2d({image}, {pair}, {steps}, {padding})",
]
# Each is wrapped in the family's `bound`, which keeps values small.
PRODUCTS = [
    "{x} * {y}",
    "{x} @ {y}",
    "{x} @ {y}.mT + {z}",
    "{x}.mT @ {x} * 2",
    "{x} @ {x}.mT",
    "{x} - {x} @ ({x}.mT @ {x})",
    "ops.relu({x} @ weights({x}, {x}.shape[-1], {width}) + weights({x}, {width}))",
    "weights({x}, {width}, {x}.shape[-2]) @ {x}",
    "np.tensordot({x}, {x}, ([{axis}], [{axis}]))",
    "np.einsum('...i,...i->...', {x}, {y})",
    "ops.conv2d({image}, weights({x}, *{pair}, {image}.shape[-1], {width}), {steps}, {padding})",
]
LOOPS = [
    "ops.scan(lambda s, r: (bound(s + r), s), {x}[0], {x}, reverse={flag})[{bit}]",
    "ops.scan(lambda s, r: ((s[1], bound(s[0] * r)), s[0]), ({x}[0], {x}[-1]), {x})[0][{bit}]",
    "ops.scan(lambda s, _: ((s[1], s[0]), s[1]), ({x}, {y}), length=3)[1]",
    "ops.scan(lambda s, _: ((bound(s[0] + s[1]),) * 2, None), ({x}, {x}), length={small})[0][{bit}]",
    "ops.scan(lambda s, _: (bound(s + s[::-1]), None), {x}, length=2)[0]",
    "ops.scan(lambda s, _: (bound(s - s.T), None), {x}, length=3)[0]",
    "ops.scan(lambda s, _: (bound(s @ (s.mT @ {x})), np.sum(s)), {x}, length=2)[{bit}]",
    "ops.scan(lambda s, _: (ops.index_update(s, 0, s[-1] + s[0]), s[0]), {x}, length=2)[{bit}]",
    "ops.scan(lambda s, r: (bound(s @ weights(s, len(s), len(s)) + r), s), {x}[0], {x})[{bit}]",
    "ops.scan(lambda s, r: ops.scan(lambda t, q: (bound(t - q), t), s, r), {x}[0, 0], {x})[1]",
    "ops.scan(lambda s, _: (bound(np.sum(s * {x}, 0)), None), {x}[0], length=2)[0]",
    "ops.scan(lambda s, _: (np.max(s + {x}, 0), s), {x}[0], length=2)[{bit}]",
    "ops.scan(lambda s, r: (s + bound(r).T @ bound(r), None), bound({x}[0].T @ {x}[0]), {x})[0]",
    "ops.cond({y}.size % 2 == {bit}, lambda: {x}, lambda: {x}[::-1] + {x})",
]
DISCRETE = [
    "{x}.astype({dtype})",
    "{x}.astype({dtype})",
    "np.where({x} > {y}, {x}, {z})",
    "({x} == {y}) | ({x} < 0)",
    "batches({x}, {small} + 1).reduce({x}[0], lambda s, r: bound(s - np.max(s + r, 0)))",
    "batches({x}, 3).reduce(({y}, {y}), lambda s, r: (s[1], bound(s[0] + np.max(r))))[{bit}]",
    "{x} // 2 + {y} % 3",
    "np.sign({x}) * abs({y})",
    "({x} ^ {y}) >> 1",
    "np.argmax({x}, {axis})",
    "np.any({x}, {axes})",
    "np.sort({x}, {axis})",
    "np.argsort({x}, {axis})",
    "ops.one_hot(np.argmin({x}, {axis}), 40)",
    "np.take_along_axis({x}, np.argsort({y}, {axis}), {axis})",
    "ops.cond(np.sum({y}) > 0, lambda: ({x}, {x} + {x}), lambda: ({x}[::-1], {x}))[{bit}]",
    "ops.while_loop(lambda s: s[0] < {y}.ndim, lambda s: (s[0] + 1, s[2], s[1] + s[2]), (0, {x}, {x}))[1]",
]
CURVED = [
    "np.tanh({x}) * ops.sigmoid({y})",
    "np.exp(-{x} * {x})",
    "np.log(1 + np.square({x}))",
    "{x} / np.sqrt(1 + {y} * {y})",
    "ops.softmax({x}, {axis})",
    "ops.log_softmax({x})",
    "{x} - np.mean({x}, {axes}, keepdims=True)",
    "np.var({x}, {axes})",
    "ops.avg_pool2d({image}, {pair}, {steps}, {padding})",
]
SIZES = (1, 2, 3, 3, 5, 8, 13, 16, 17, 37)
PROBE_ROWS = 7  # Unlike any known size, so that the unknown one is not taken for them.
LARGEST = 20_000
_AS_IMAGES = {1: "[None, :, None, None]", 2: "[None, ..., None]", 3: "[None]"}


@attrs.frozen
class Family:
    """Programs whose results two backends must agree on, though they may round differently."""

    steps: list[str]
    dtypes: tuple[str, ...]
    bound: str


# Floats hold small integers, NaN and infinities, so nothing rounds and any op may follow any other.
EXACT = Family(
    VIEWS + LINEAR + PRODUCTS + LOOPS + DISCRETE,
    ("float32",) * 4 + tuple(dtype for dtype in EVERYTHING if dtype != "float16"),
    "np.clip(x, -8, 8).astype(x.dtype) if x.dtype.kind == 'f' else x % 7",
)
# Nothing jumps, so rounding errors stay small.
SMOOTH = Family(VIEWS + LINEAR + 2 * PRODUCTS + LOOPS + 2 * CURVED, ("float32",), "np.tanh(x / 4)")


def weights(like, *shape):
    """Small constants with no pattern that would hide a wrong index."""
    values = np.random.default_rng(0).integers(-2, 3, shape)
    return values.astype(like.dtype)


def batches(x, size):
    return ft.Dataset.from_tensor_slices(x).batch(size)


@attrs.frozen
class Program:
    family: Family
    types: list[ft.TensorType]
    lines: list[str]
    results: list[str]

    @property
    def source(self):
        parameters = ", ".join(string.ascii_lowercase[: len(self.types)])
        body = "".join(f"    {line}\n" for line in [*self.lines, f"return [{', '.join(self.results)}]"])
        return f"def bound(x):\n    return {self.family.bound}\ndef program({parameters}):\n{body}"

    @property
    def function(self):
        names = {"np": np, "ops": ft.ops, "weights": weights, "batches": batches}
        exec(self.source, names)
        return names["program"]

    def arguments(self, rows, seed=0):
        """Arrays whose unknown size is `rows`. With an odd `seed`, exact ones hold NaN and infinities."""
        rng, arrays = np.random.default_rng(seed), []
        for type_ in self.types:
            shape = [rows if size is None else size for size in type_.shape]
            values = rng.normal(size=shape) if self.family is SMOOTH else rng.integers(-3, 4, shape)
            if self.family is EXACT and type_.dtype.kind == "f" and seed % 2:
                values = np.where(
                    rng.random(shape) < 0.03, rng.choice([np.nan, np.inf, -np.inf], shape), values
                )
            arrays.append(np.asarray(abs(values) if type_.dtype.kind == "u" else values).astype(type_.dtype))
        return arrays

    def __str__(self):
        return f"# {', '.join(map(str, self.types))}\n{self.source}"


def _fields(rng, family, values):
    names = list(values)
    x = names[-1] if rng.random() < 0.6 else rng.choice(names)
    alike = [name for name in names if np.shape(values[name])[-1:] == np.shape(values[x])[-1:]]
    rank = np.ndim(values[x])
    slices = [":", ":", "1:", ":-1", "::2", "::-1", "-2::-3", "1:4", "0", "-1", "None"]
    return {
        "x": x,
        "y": rng.choice(alike if rng.random() < 0.7 else names),
        "z": rng.choice(names),
        "image": x + _AS_IMAGES.get(rank, ""),
        "order": rng.sample(range(rank), rank),
        "axis": rng.randrange(max(rank, 1)),
        "axes": tuple(axis for axis in range(rank) if rng.random() < 0.5) or None,
        "slices": ", ".join(rng.choices(slices, k=max(rank, 1))),
        "widths": [(rng.randrange(3), rng.randrange(2)) for _ in range(rank)],
        "pair": (rng.randint(1, 3), rng.randint(1, 4)),
        "steps": (rng.randint(1, 2), rng.randint(1, 3)),
        "padding": repr(rng.choice(["same", "valid"])),
        "dtype": repr(rng.choice(family.dtypes)),
        "width": rng.choice(SIZES),
        "small": rng.randrange(3),
        "bit": rng.randrange(2),
        "flag": rng.random() < 0.5,
    }


def _last_value(program):
    """The program's one result, or None if its steps do not fit together or it grows too large."""
    try:
        computation = ft.numpy_computation(program.function, *program.types)
        if math.prod(n or PROBE_ROWS for n in computation.type_signature.result[0].shape) > LARGEST:
            return None
        with ft.LocalExecutor(backend="numpy"):
            (value,) = quietly(computation, *program.arguments(PROBE_ROWS))
    except (ft.FedtypesError, IndexError):
        return None
    is_exact = program.family is SMOOTH or np.all(np.abs(value.astype(float)) <= 200)
    return value if value.size and value.ndim <= 5 and is_exact else None


def random_program(family, seed, length=6):
    rng = random.Random(seed)
    sizes = [None, *rng.sample(SIZES, 3)]
    shapes = [rng.choices(sizes, k=rng.choice([1, 2, 2, 2, 3, 4])) for _ in range(2)]
    shapes = [shape if math.prod(n or PROBE_ROWS for n in shape) < LARGEST else shape[:2] for shape in shapes]
    dtype = rng.choice(family.dtypes)
    types = [ft.TensorType(dtype, shape) for shape in (*shapes, shapes[0])]
    program = Program(family, types, [], [])
    values = dict(zip(string.ascii_lowercase, program.arguments(PROBE_ROWS)))
    while len(program.lines) < length:
        name, step = string.ascii_lowercase[len(values)], rng.choice(family.steps)
        expression = step.format(**_fields(rng, family, values))
        line = f"{name} = bound({expression})" if step in PRODUCTS else f"{name} = {expression}"
        longer = attrs.evolve(program, lines=[*program.lines, line], results=[name])
        if (value := _last_value(longer)) is not None:
            program, values[name] = longer, value
    # What no step reads is a result, so that none is dead. One more may be both read and returned.
    mentions = collections.Counter(re.findall(r"\w+", " ".join(program.lines)))
    unread = [name for name in list(values)[len(types) :] if mentions[name] == 1]
    return attrs.evolve(program, results=[*unread, rng.choice(list(values))])
