"""A case for everything that traced arrays can do."""

import functools

import numpy as np

from tests.core.tensor import oracles
from tests.core.tensor.cases import FLOATS, INTEGERS, NUMBERS, Case

POSITIVE, INSIDE_ONE = (0.5, 2.0), (-0.9, 0.9)
FLOAT32, FLOAT64 = ("float32",), ("float64",)


def each(shapes, *sources, **options):
    return [Case(source, shapes, **options) for source in sources]


def unary(names, **options):
    return each("n", *(f"np.{name}(x)" for name in names.split()), **options)


def binary(names, **options):
    return each("n n", *(f"np.{name}(x, y)" for name in names.split()), **options)


UFUNCS = [
    *unary(
        "negative positive absolute fabs square cbrt exp exp2 expm1 sin cos arctan sinh cosh tanh arcsinh"
    ),
    *unary("sign floor ceil trunc rint"),
    *unary("sqrt log log2 log10 log1p", smooth=POSITIVE),
    *unary("reciprocal", dtypes=FLOATS, smooth=POSITIVE),
    *unary("tan arcsin arccos arctanh", smooth=INSIDE_ONE),
    *unary("arccosh", smooth=(1.5, 3.0)),
    *unary("logical_not isnan isinf isfinite signbit", smooth=None),
    *unary("invert", dtypes=(*INTEGERS, "bool", "float32"), smooth=None),
    *binary("add subtract multiply maximum minimum fmax fmin arctan2 hypot logaddexp copysign"),
    *binary("divide floor_divide remainder fmod power", smooth=POSITIVE),
    *binary("equal not_equal less less_equal greater greater_equal", smooth=None),
    *binary("logical_and logical_or logical_xor", smooth=None),
    *each("n n", "np.less(x, y, dtype=bool), np.isfinite(x, dtype=bool)", dtypes=FLOAT32, smooth=None),
    *binary(
        "bitwise_and bitwise_or bitwise_xor left_shift right_shift", dtypes=(*INTEGERS, "bool"), smooth=None
    ),
]

ARITHMETIC = [
    *unary("deg2rad radians rad2deg degrees round nan_to_num copy", dtypes=NUMBERS),
    *unary("isposinf isneginf", smooth=None),
    *binary("float_power divmod", smooth=POSITIVE),
    *binary("isclose allclose array_equal", smooth=None),
    *each("n", "np.isclose(x, x, equal_nan=True), np.array_equal(x, x, True), np.isclose(x, 2)", smooth=None),
    *each("nm m", "x + y", "y / (1 + x * x)", "np.where(x > y, x, y)", "np.multiply(x, y, dtype='f8')"),
    *each("n1 1m", "x * y", "np.broadcast_arrays(x, y)"),
    *each("nm -", "x * y, y - x * 1.0", "np.clip(x, y, 2)", "np.full_like(x, 2) * y"),
    *each("n", "x + 1, 2 * x, 3 - x, x / 2, x // 2, x % 3, x * 0.5, x + True, -1.5 * abs(x)"),
    *each("n", "7 / x, 7 // x, 7 % x, divmod(x, 2), divmod(9, x), 2.0**x", smooth=POSITIVE),
    *each("n", "x**2, x**3, x**4, x**5, x**0, x**1, x**2.0, x**-1.0", dtypes=NUMBERS, smooth=POSITIVE),
    *each("n", "x**0.5, x**1.5", special=False, smooth=POSITIVE),
    *each("n", "x & 3, 5 | x, x ^ 1, ~x, x << 2, 64 >> x", dtypes=INTEGERS, smooth=None),
    Case(
        "x < 1000, x > -1, x == 2**40, x != -(2**70), 0.5 <= x, x >= x.shape[0] - 4",
        "n",
        NUMBERS,
        smooth=None,
    ),
    *each("n", "x * np.float32(2), np.int64(2) * x, x + np.ones(1, np.uint8), x * [2], x * [2.5]"),
    *each("n", "x / x.shape[0], x * x.size, x + (x.shape[0] + 1) // 2, x * x.shape[0] ** 0.5"),
    *each("n", "np.clip(x, 1, 3), x.clip(None, 2), x.clip(0.5), np.maximum(0, x), np.minimum(1, x)"),
    *each("n", "np.round(x, 1), x.round(-1), np.around(x * 9, -1)", dtypes=NUMBERS),
    *each("n", "np.nan_to_num(x, nan=1, posinf=2, neginf=3)"),
    *each("n n", "np.where(x, y, 2), np.where(x > 0, 0.5, y)", "np.select([x > 1, x > 0], [y, x], 3)"),
    *each("n", "x.astype(np.float64), x.astype(bool), np.astype(x > 0, np.float32, copy=False)"),
    *each("n", "x.astype(np.int32), x.astype(np.int8), x.astype('f4')", special=False, smooth=None),
]

REDUCTIONS = [
    *(
        case
        for name in ("sum", "prod", "max", "min", "mean", "var", "std", "any", "all")
        for case in each("nmk", f"np.{name}(x), np.{name}(x, 1), np.{name}(x, (2, 0), keepdims=True)")
    ),
    *each("nmk", "np.count_nonzero(x, 1), np.count_nonzero(x, (2, 0), keepdims=True)"),
    Case("np.count_nonzero(x)", "nmk", oracle="np.intp(np.count_nonzero(x))"),  # Older NumPy gives an int.
    *each("nm", "x.sum(0), x.mean(-1), x.prod(axis=()), x.any(0), x.all(), x.sum(1, np.float64, None, True)"),
    *each("nm", "x.max(1, None, True), x.min(0), np.amax(x), np.amin(x)", "np.ptp(x, 1)"),
    *each("nm", "np.argmax(x), x.argmax(0), np.argmin(x, -1), x.argmin(keepdims=True)", smooth=None),
    *each("nm", "np.max(x, 1, initial=0), np.sum(x, 0, initial=1), np.sum(x > 0, 0, bool)"),
    *each("Nm", "np.var(x, 0, ddof=1), x.var(1, None, None, 0, True)", "np.std(x + [[0]], correction=0.5)"),
    *each("nm m?", "np.sum(x, 1, where=y), np.prod(x, where=y), np.max(x, 0, initial=1, where=y)"),
    *each("nm nm?", "np.mean(x, 1, where=y), np.var(x, 0, where=y), np.all(x, 0, where=y)", dtypes=NUMBERS),
    *each("nm", "np.add.reduce(x), np.multiply.reduce(x, 1), np.logical_or.reduce(x, None)"),
    *each("nm", "np.maximum.reduce(x, 1), np.minimum.reduce(x), np.logical_and.reduce(x)"),
    *each("nm", "np.cumsum(x), x.cumsum(0), np.add.accumulate(x, 1)", "np.cumprod(x, 1), x.cumprod(0)"),
    *each("nm", "np.maximum.accumulate(x), np.minimum.accumulate(x, 1), np.multiply.accumulate(x)"),
    *each("nm", "np.nansum(x, 0), np.nanprod(x, 1), np.nanmean(x, 0)", "np.nanmax(x, 0), np.nanmin(x)"),
    *each("nm", "np.nanvar(x, 1), np.nanstd(x, keepdims=True)", dtypes=NUMBERS),
    *each("NM", "np.average(x, 0, returned=True), np.average(x, keepdims=True)"),
    *each("nm n", "np.average(x, 0, y)", dtypes=NUMBERS, smooth=POSITIVE),
    *each("nm nm", "np.average(x, 1, y, True, keepdims=True)", dtypes=NUMBERS, smooth=POSITIVE),
]

ORDERING = [
    *each("nm", "np.sort(x), np.sort(x, 0), np.sort(x, None)"),
    *each("nm", "np.argsort(x, kind='stable'), x.argsort(0, 'stable')", smooth=None),
    Case("np.partition(x, 0), np.take(x, np.argpartition(x, 0))", "N", oracle="np.sort(x), np.sort(x)"),
    *each("nM", "np.median(x, 0)", "np.median(x), np.median(x, 1, keepdims=True)"),
    *each("NMK", "np.median(x, (2, 0), keepdims=True)"),
    *each(
        "NM", "np.quantile(x, 0.3, 0), np.percentile(x, 100, keepdims=True)", dtypes=NUMBERS, special=False
    ),
    *each("NM", "np.quantile(x, [0, 0.6], 1, keepdims=True)", dtypes=FLOAT64, special=False),
    *each("n mk", "np.searchsorted(np.sort(x), y), np.sort(x).searchsorted(y, 'right')", smooth=None),
    *each("nm k", "np.isin(x, y), np.isin(x, [1, 2], invert=True)", smooth=None),
    *each("n 3", "np.interp(x, [-1, 0.5, 1], y), np.interp(x, [0, 1, 3], y, 7, 8)", special=False),
]

SHAPES = [
    *each(
        "nmk", "x.reshape(-1), x.ravel(), x.flatten(), np.reshape(x, (x.shape[1], x.shape[0] * x.shape[2]))"
    ),
    *each("n23", "x.reshape(-1, 3), x.reshape([x.shape[0], 6], order='C')"),
    *each("nmk", "x.T, x.mT, x.transpose(1, 0, 2), x.transpose((2, 0, 1)), x.swapaxes(0, -1)"),
    *each("nmk", "np.moveaxis(x, 0, -1), np.moveaxis(x, (0, 1), (2, 0)), np.linalg.matrix_transpose(x)"),
    *each("N1M", "x.squeeze(), np.squeeze(x, 1), np.expand_dims(x, (0, -1))"),
    *each("n1", "np.broadcast_to(x, (2, x.shape[0], 3)), np.atleast_2d(x[:, 0]), np.atleast_1d(x.sum(), x)"),
    *each("nm", "np.flip(x), np.flip(x, 1), np.flipud(x), np.fliplr(x)"),
    *each(
        "nm",
        "np.zeros_like(x), np.ones_like(x, np.int8), np.full_like(x, 3, shape=(2, x.shape[0]))",
        smooth=None,
    ),
    Case("np.empty_like(x)", "n", oracle="np.zeros_like(x)", smooth=None),
    *each("nm", "np.zeros((), np.result_type(x, 1.0, np.int8)) + np.ndim(x) * np.size(x, 1)", smooth=None),
    *each("nm", "np.ones((), np.int64) * x.nbytes + np.shape(x)[0]", smooth=None),
    *each("nk mk", "np.concatenate([x, y, x]), np.vstack([x, y]), np.append(x, y), np.append(x, y, 0)"),
    *each("nm nk", "np.concatenate((x, y), -1, dtype='f8'), np.hstack([x, y]), np.column_stack([x, y])"),
    *each("n n", "np.stack([x, y]), np.stack([x, y], -1), np.hstack([x, y]), np.column_stack([x, y])"),
    *each("n m", "np.meshgrid(x, y), np.meshgrid(x, y, indexing='ij')"),
    *each("nm", "np.split(x, 2)", "np.split(x, [1, 3], 1), np.split(x, [2, 1])", "np.array_split(x, 3, -1)"),
    *each("46", "np.split(x, 3, 1), np.hsplit(x, 2), np.vsplit(x, [1])", "tuple(x)"),
    *(each("n3", "np.unstack(x, axis=1)") if hasattr(np, "unstack") else []),
    *each("nm", "np.tile(x, 2), np.tile(x, (2, 1, 3))", "np.repeat(x, 2), x.repeat(3, 0), x.repeat(0, 1)"),
    *each("n3", "np.repeat(x, [2, 0, 1], 1), np.repeat(x, x.shape[0], 1)"),
    *each("nm", "np.roll(x, 2), np.roll(x, -1, 0), np.roll(x, (1, 9), (0, 1))"),
    *each("nm", "np.diff(x), np.diff(x, 2, 0)", "np.diff(x, prepend=x, append=np.int8(1))"),
    *each("nm", "np.pad(x, 1), np.pad(x, [(0, 2), (1, 0)], constant_values=3), np.pad(x, (x.shape[0], 0))"),
    *each("nm", "np.pad(x, (1, 2), constant_values=[(1, 2), (3, 4)])"),
    *each("n -", "np.pad(x * 1.0, 2, constant_values=y)", dtypes=FLOATS),
    *(
        Case(f"np.pad(x, [(4, 1), (0, 9)], {mode!r})", "nM")
        for mode in ("edge", "wrap", "reflect", "symmetric")
    ),
    *each("knm", "np.tril(x), np.triu(x, 1), np.tril(x, -2)", "x.diagonal(), np.diagonal(x, -1, 2, 0)"),
    *each("nm", "np.diag(x), np.diag(x, 2), np.trace(x), x.trace(-1)"),
    *each("n", "np.diag(x), np.diag(x, 2), np.diag(x, -1), np.triu(x)"),
]

INDEXING = [
    *each("nm", "x[1:], x[:-1, ::2], x[::-1], x[-2:9, 5:0:-2], x[2:1], x[..., None], x[None, :, -4:-1]"),
    *each("nm", "x[0], x[:, -1], x[1, ..., 1]", "x[: x.shape[0] // 2], x[-x.shape[1] :], x[x.shape[0] - 1]"),
    *each("nM k@n", "x[y], x[y - x.shape[0], 0], x[y, ::-1], x[y[:, None], [0, -1]]"),
    *each("nMk j@M", "x[:, y], x[..., y, :], x[:, y[None], None]"),
    *each("NmK j@N j@K", "x[y, :, z], x[0, :, z], x[y, ..., z], x[y, None, :, z]"),
    *each("Nm -@N", "x[y], x[y, 1:], x[[y, 0]], x[[]]"),
    *each("nM k@M", "np.take(x, y, 1), x.take(y + 9, -1, mode='wrap'), np.take(x, y - 2, 1, mode='clip')"),
    *each("nM nk@M", "np.take_along_axis(x, y, 1), np.take_along_axis(x, y - 1, -1)"),
    *each("Nm 31@N", "np.take_along_axis(x, y, 0)"),
]

LINALG = [
    *each("nk km", "x @ y", "np.dot(x, y), y.T.dot(x.T), np.tensordot(x, y, 1), np.inner(x, y.T)"),
    *each("bnk km", "x @ y, np.dot(x, y)"),
    *each("b1nk ckm", "np.matmul(x, y), np.linalg.matmul(x, y)"),
    *each("k bkm", "x @ y, y.mT @ x, x @ x, np.dot(x, y)"),
    *each("nm nm", "np.vdot(x, y), np.vecdot(x, y), np.linalg.vecdot(x, y, axis=0), np.tensordot(x, y)"),
    *each("nmk kjn", "np.tensordot(x, y, ([0, 2], [2, 0])), np.linalg.tensordot(x, y, axes=0)"),
    *each("n m", "np.outer(x, y), np.linalg.outer(y, x)"),
    *each("bnk bkm", "np.einsum('bij,bjk->kbi', x, y), np.einsum('...ij,...jk', x, y)", special=False),
    *each("nm mk", "np.einsum('ij,jk->', x, y), np.einsum('ij,jk->j', x, y)", dtypes=FLOAT64, special=False),
    *each("nnm", "np.einsum('iij->ji', x), np.einsum('ii...', x), np.einsum('ijk->j', x)", special=False),
    *each("nm m1 n", "np.einsum('ij,jk,i->k', x, y, z)", dtypes=FLOAT64, special=False),
    *each("nm n1", "np.einsum('ij,ij->i', x, y)", dtypes=FLOAT64, special=False),
    *each("nmk", "np.linalg.norm(x), np.linalg.norm(x, axis=1), np.linalg.matrix_norm(x, keepdims=True)"),
    *each("nM", "[np.linalg.norm(x, p, 1) for p in (0, 1, 2, 3, np.inf, -np.inf, -1)]", dtypes=NUMBERS),
    *each("NM", "[np.linalg.norm(x, p) for p in ('fro', 1, -1, np.inf, -np.inf)]"),
    *each("NM", "np.linalg.vector_norm(x), np.linalg.vector_norm(x, axis=0, ord=1, keepdims=True)"),
]


def _images():
    for sizes, steps, padding in [
        ((3, 3), (1, 1), "same"),
        ((2, 3), (2, 1), "same"),
        ((4, 4), (3, 2), "same"),
        ((1, 1), (2, 3), "valid"),
        ((2, 2), (2, 2), "valid"),
        ((3, 2), (1, 3), "valid"),
    ]:
        images, options = "nhwc" if padding == "same" else "n57c", {"steps": steps, "padding": padding}
        yield Case(
            f"ops.conv2d(x, y, {steps}, {padding!r})",
            f"{images} {sizes[0]}{sizes[1]}cf",
            (*FLOATS, "int32"),
            functools.partial(oracles.conv2d, **options),
            special=False,
        )
        for name, reduce in [("max", np.max), ("avg", np.mean)]:
            oracle = functools.partial(oracles.pool2d, reduce, sizes=sizes, **options)
            yield Case(f"ops.{name}_pool2d(x, {sizes}, {steps}, {padding!r})", images, NUMBERS, oracle)


def _update(index, shapes):
    def oracle(x, y, z=None):
        return oracles.assigned(x, eval(f"np.s_[{index}]"), y)

    return Case(f"ops.index_update(x, np.s_[{index}], y)", shapes, FLOATS, oracle)


def _step(state, x):
    return np.tanh(state * x) + x, state * 2


OPS = [
    Case("ops.relu(x)", "nm", NUMBERS, "np.where(x < 0, 0, x)"),
    Case("ops.sigmoid(x * 20)", "nm", FLOATS, "1 / (1 + np.exp(-x * 20))"),
    Case("ops.softmax(x)", "nm", FLOATS, "np.exp(x) / np.exp(x).sum(-1, keepdims=True)", special=False),
    Case("ops.log_softmax(x, 0)", "nm", FLOATS, "x - np.log(np.exp(x).sum(0))", special=False),
    Case("ops.erf(x)", "n", FLOATS, oracles.erf),
    Case("ops.rsqrt(x)", "n", FLOATS, "1 / np.sqrt(x)", smooth=POSITIVE),
    Case("ops.attention(x, y, z)", "nm3 nk3 nk2", FLOAT64, oracles.attention, special=False),
    Case(
        "ops.attention(x, x, y, z)",
        "nm3 nm2 m",
        FLOAT64,
        lambda x, y, z: oracles.attention(x, x, y, z),
        special=False,
    ),
    *(
        Case(
            f"ops.conv1d(x, y, {step}, 'same', dilation={gap}, groups={groups})",
            f"nm4 3{4 // groups}4",
            (*FLOATS, "int32"),
            functools.partial(oracles.grouped_conv1d, step=step, gap=gap, groups=groups),
            special=False,
        )
        for step, gap, groups in [(2, 2, 2), (1, 1, 4)]
    ),
    Case(
        "ops.conv2d_transpose(x, y, 2)",
        "nhwc 22fc",
        FLOATS,
        lambda x, y: oracles.conv2d_transpose(x, y, 2),
        special=False,
    ),
    Case("ops.one_hot(x, 7)", "nm@K", oracle="np.eye(7, dtype='f4')[x]", smooth=None),
    Case("ops.stop_gradient(x)", "n", oracle="x", smooth=None),
    Case("ops.divide_no_nan(x, y)", "nm m", oracle="np.where(y == 0, 0, x / y)", smooth=POSITIVE),
    Case(
        "ops.divide_no_nan(x, x.shape[1]), ops.divide_no_nan(x, 0)",
        "nm",
        FLOATS,
        "x / x.shape[1], np.zeros_like(x)",
    ),
    Case("ops.gather(x, y), ops.gather(x.T, y, 1)", "Nm jk@N", oracle="x[y], x.T[:, y]"),
    Case("ops.scatter_add(x, y, z)", "Nm k@N km", FLOAT32, oracles.added_at),
    Case("ops.scatter_add(x, y, 1)", "N jk@N", NUMBERS, lambda x, y: oracles.added_at(x, y, 1)),
    _update("z", "Nm km k@N"),
    _update("-1", "nm 1m"),
    _update("1::2, ::-1", "nm m"),
    _update(":, z", "nM k k@M"),
    _update("z", "nm - n?"),
    Case(
        "ops.zeros(x.shape), ops.ones(x.size, bool)",
        "nm",
        FLOAT32,
        "np.zeros_like(x), np.ones(x.size, bool)",
        smooth=None,
    ),
    Case("ops.full((2, *y.shape), x)", "- n", oracle="np.full((2, *y.shape), x)"),
    Case("ops.asarray([[x, y], [y, x]])", "n n", oracle="np.array([[x, y], [y, x]])"),
    Case(
        "ops.arange(x.shape[0]), ops.arange(x.shape[0], -2, -2), ops.arange(1, x.size, 3, 'f4')",
        "n",
        FLOAT32,
        "np.arange(0, x.size, 1, 'i4'), np.arange(x.size, -2, -2, 'i4'), np.arange(1, x.size, 3, 'f4')",
        smooth=None,
    ),
    *(
        Case(
            f"ops.scan(lambda state, x: (np.tanh(state * x) + x, state * 2), y, x, reverse={reverse})",
            "nm m",
            FLOAT32,
            lambda x, y, reverse=reverse: oracles.scan(_step, y, x, reverse),
        )
        for reverse in (False, True)
    ),
    Case("ops.cond(z, lambda a: a * y, np.sin, x)", "n n -?", FLOAT32, "x * y if z else np.sin(x)"),
    *_images(),
]

NUMPY = [*UFUNCS, *ARITHMETIC, *REDUCTIONS, *ORDERING, *SHAPES, *INDEXING, *LINALG]
CASES = [*NUMPY, *OPS]
