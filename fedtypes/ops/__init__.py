"""What NumPy lacks, or never hands over to a traced array. All of it works on ordinary arrays too."""

from fedtypes.core.language.control_flow import cond, scan, while_loop
from fedtypes.core.language.trees import clip_by_global_norm
from fedtypes.core.tensor.attention import attention
from fedtypes.core.tensor.convolution import conv1d, conv1d_transpose, conv2d, conv2d_transpose
from fedtypes.core.tensor.creation import arange, asarray, full, ones, zeros
from fedtypes.core.tensor.functions import (
    check,
    divide_no_nan,
    erf,
    gather,
    index_update,
    log_softmax,
    one_hot,
    relu,
    rsqrt,
    scatter_add,
    sigmoid,
    softmax,
    stop_gradient,
)
from fedtypes.core.tensor.pooling import avg_pool2d, max_pool2d
from fedtypes.core.tensor.printing import debug_print
from fedtypes.ops import random

__all__ = [
    "arange",
    "asarray",
    "attention",
    "avg_pool2d",
    "check",
    "clip_by_global_norm",
    "cond",
    "conv1d",
    "conv1d_transpose",
    "conv2d",
    "conv2d_transpose",
    "debug_print",
    "divide_no_nan",
    "erf",
    "full",
    "gather",
    "index_update",
    "log_softmax",
    "max_pool2d",
    "one_hot",
    "ones",
    "random",
    "relu",
    "rsqrt",
    "scan",
    "scatter_add",
    "sigmoid",
    "softmax",
    "stop_gradient",
    "while_loop",
    "zeros",
]
