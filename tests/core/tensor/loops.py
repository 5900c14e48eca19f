"""Loops over `xs: [t,m]` from `state: [m]` with weights `w: [m,m]`, given a `scan` and a `cond` to use."""

import numpy as np


def recurrent(scan, cond, xs, state, w):
    return scan(lambda h, x: (np.tanh(h @ w + x),) * 2, state, xs)


def reversed_with_a_counter(scan, cond, xs, state, w):
    def step(carried, x):
        h, count = carried
        return (np.sin(h * x) + w.sum(0) / count.astype(x.dtype), count + 1), count

    return scan(step, (state, np.int32(1)), xs, reverse=True)


def nested(scan, cond, xs, state, w):
    def step(h, x):
        return scan(lambda inner, row: (np.tanh(inner * row + x), inner @ h), h, w.T)

    return scan(step, state, xs)


def swapped_state(scan, cond, xs, state, w):
    """The second part feels `xs` only after two steps, and the third is never read."""

    def step(carried, x):
        a, b, _ = carried
        return (np.cos(b) + x, a, a), np.sum(b)

    (_, b, _), sums = scan(step, (state, np.ones_like(state), state), xs)
    return b, sums


def passed_through(scan, cond, xs, state, w):
    return scan(lambda carried, x: ((x, carried[1], state), w), (state, state, state), xs)


def gated(scan, cond, xs, state, w):
    def step(h, x):
        a, b = np.split(np.concatenate([x, h]) @ np.tile(w, (2, 2)), 2)
        return np.where(x > 0, np.tanh(a) * h + np.sin(b), h), h[::-1]

    return scan(step, state, xs)[0]


def branching(scan, cond, xs, state, w):
    def step(h, x):
        return cond(np.sum(x) > 0, lambda h: np.tanh(w @ h), lambda h: h * x, h), x

    return cond(np.sum(state) > 0, lambda: scan(step, state, xs)[0], lambda: scan(step, -state, xs)[0])


LOOPS = [recurrent, reversed_with_a_counter, nested, swapped_state, passed_through, gated, branching]
