"""Reads an exported graph into a program."""

import functools
import inspect
import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
import torch
from torch.export.graph_signature import InputKind
from torch.fx.experimental.proxy_tensor import make_fx
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree as pytree

from fedtypes.learning.frameworks.aten.export import quiet
from fedtypes.learning.frameworks.aten.program import Program, Ref, Step
from fedtypes.learning.frameworks.aten.rules import RULES
from fedtypes.learning.frameworks.aten.rules.base import Rule
from fedtypes.learning.frameworks.source import Unconvertible

# Arguments that rules never get. They are about memory, or else repeat the dtype of the result.
_IDLE_ARGUMENTS = {"device", "dtype", "layout", "memory_format", "non_blocking", "pin_memory"}
# What the export adds to check its own assumptions.
_ASSERTIONS = {
    "_assert_scalar",
    "_assert_tensor_metadata",
    "sym_constrain_range",
    "sym_constrain_range_for_size",
}


def read(exported: Any, tensors: Mapping[str, Any]) -> Program:
    """The program of an export whose weights are `tensors`, by name."""
    # By identity, since the export may know a tied weight by its other name.
    names = {id(tensor): name for name, tensor in tensors.items()}
    stored = {**exported.state_dict, **exported.constants}
    reader, inputs, weights, arguments = _Reader(), [], {}, []
    for spec in exported.graph_signature.input_specs:
        if spec.kind is InputKind.USER_INPUT:
            inputs.append(ref := reader.new_ref())
        elif (name := names.get(id(stored.get(spec.target)))) is not None:
            weights[ref := reader.new_ref()] = name
        else:
            ref = reader.constant(stored.get(spec.target))
        arguments.append(ref)
    reader.without_gradient |= set(inputs)
    reader.without_gradient |= {ref for ref, name in weights.items() if not tensors[name].requires_grad}
    outputs = reader.inline(exported.graph_module, arguments, False)
    return Program(inputs, weights, reader.constants, reader.steps, outputs)


@attrs.define
class _Reader:
    """Collects the steps of a graph and of the graphs inside it.

    Attributes:
        bases: For each view, what it is a view of.
        without_gradient: Values that no gradient passes, as far as is known.
    """

    steps: list[Step] = attrs.field(factory=list)
    constants: dict[Ref, np.ndarray] = attrs.field(factory=dict)
    bases: dict[Ref, Ref] = attrs.field(factory=dict)
    without_gradient: set[Ref] = attrs.field(factory=set)
    _serials: Iterator[int] = attrs.field(factory=itertools.count)

    def new_ref(self) -> Ref:
        return Ref(next(self._serials))

    def constant(self, tensor: Any) -> Ref:
        if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
            raise Unconvertible("it holds a sparse tensor, or an object that is no tensor")
        _to_dtype(tensor.dtype)
        self.constants[ref := self.new_ref()] = tensor.detach().clone().numpy(force=True)
        self.without_gradient.add(ref)
        return ref

    def inline(self, module: Any, arguments: Sequence[Any], no_grad: bool) -> Any:
        """Adds the steps of a `GraphModule`, and gives its outputs."""
        module.graph.eliminate_dead_code(_has_effect)
        values: dict[Any, Any] = {}
        given = iter(arguments)
        for node in module.graph.nodes:
            args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "placeholder":
                values[node] = next(given)
            elif node.op == "get_attr":
                found = operator.attrgetter(node.target)(module)
                values[node] = found if isinstance(found, torch.fx.GraphModule) else self.constant(found)
            elif node.op == "output":
                return args[0]
            else:
                values[node] = self._call(node, args, kwargs, no_grad)
        raise AssertionError("a graph ends with its output")

    def _call(self, node: Any, args: Any, kwargs: Any, no_grad: bool) -> Any:
        op = node.target
        if op is operator.getitem and not isinstance(args[0], Ref):
            return args[0][args[1]]
        if op is torch.ops.higher_order.wrap_with_set_grad_enabled:
            return self.inline(args[1], args[2:], not args[0])
        if op is torch.ops.higher_order.wrap_with_autocast and not args[2]:  # The block turns autocast off.
            return self.inline(args[4], args[5:], no_grad)
        rule = _rule(op)
        if rule is None:
            return self._decomposed(node, args, kwargs, no_grad)
        if isinstance(op, torch._ops.OpOverload):
            args, kwargs = _bind(op, args, kwargs)
        value, parameters = node.meta.get("val"), _parameters(rule)
        dtype = _to_dtype(value.dtype) if isinstance(value, torch.Tensor) else None
        target = args[0] if _is_in_place(op) else kwargs.get("out")
        kwargs = {name: argument for name, argument in kwargs.items() if name != "out"}
        step = Step(
            _name(op),
            rule,
            args,
            {**kwargs, "dtype": dtype} if "dtype" in parameters else kwargs,
            self.new_ref(),
            dtype,
            target,
            is_view=target is None and _is_view(node),
            is_detached=(no_grad and bool(_tensors_in(value))) or _name(op) in ("detach", "detach_"),
            is_random="draws" in parameters,
            layer=_submodule(node),
        )
        return self._add(step)

    def _add(self, step: Step) -> Ref:
        self.steps.append(step)
        if step.target is not None:
            self._check_write(step, step.target)
            return step.target
        if step.is_view:
            self.bases[step.result] = step.args[0]
        if step.is_detached or (step.dtype is not None and step.dtype.kind != "f"):
            self.without_gradient.add(step.result)
        return step.result

    def _check_write(self, step: Step, target: Ref) -> None:
        """Refuses a write that autograd does not see, after which gradients are those of the old values."""
        owner, is_unseen = target, step.is_detached
        while owner in self.bases:
            is_unseen |= owner in self.without_gradient
            owner = self.bases[owner]
        if owner in self.constants:
            raise Unconvertible(f"`{step.name}` changes a tensor attribute that is no buffer")
        if is_unseen and owner not in self.without_gradient:
            raise Unconvertible(f"`{step.name}` changes a tensor in place, unseen by its gradient")

    def _decomposed(self, node: Any, args: Any, kwargs: Any, no_grad: bool) -> Any:
        """Adds the simpler operators of which PyTorch can compose one that has no rule."""
        refusal = Unconvertible(f"fedtypes has no counterpart of `{_name(node.target)}`")
        if not isinstance(node.target, torch._ops.OpOverload):
            raise refusal
        leaves = zip(pytree.tree_leaves((node.args, node.kwargs)), pytree.tree_leaves((args, kwargs)))
        refs = {leaf: ref for leaf, ref in leaves if isinstance(leaf, torch.fx.Node)}
        try:
            graph = _decompose(node, list(refs))
        except Exception as error:  # PyTorch's, of any class.
            raise refusal from error
        if not all(_rule(part.target) for part in graph.graph.nodes if part.op == "call_function"):
            raise refusal
        return self.inline(graph, list(refs.values()), no_grad)


def _decompose(node: Any, operands: list[Any]) -> Any:
    def call(*values: Any) -> Any:
        args, kwargs = torch.fx.node.map_arg(
            (node.args, node.kwargs), dict(zip(operands, values)).__getitem__
        )
        return node.target(*args, **kwargs)

    with quiet():
        return make_fx(call, _decompositions(), "symbolic")(*(operand.meta["val"] for operand in operands))


@functools.cache
def _decompositions() -> dict[Any, Any]:
    return {op: function for op, function in torch._decomp.decomposition_table.items() if not _rule(op)}


def _name(op: Any) -> str:
    """As in `add_` for `aten.add_.Tensor`. Other libraries' operators keep their namespace."""
    if isinstance(op, torch._ops.OpOverload):
        return str(op.overloadpacket).removeprefix("aten.")
    return str(op.__name__)


def _rule(op: Any) -> Rule | None:
    """The rule of an overload, or else of its operator. That of `add` serves `add_` too."""
    name = _name(op)
    if not isinstance(op, torch._ops.OpOverload):
        return RULES.get(f"python.{name}")
    name = name if name.endswith("__") else name.removesuffix("_")
    return RULES.get(f"{name}.{op._overloadname}") or RULES.get(name)


@functools.cache
def _parameters(rule: Rule) -> set[str]:
    try:
        parameters = inspect.signature(rule).parameters.values()
    except ValueError:  # A builtin.
        return set()
    return {p.name for p in parameters if p.kind is p.KEYWORD_ONLY and p.default is p.empty}


def _bind(op: Any, args: Any, kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """All the positional arguments of the operator's schema, and those of its keywords that were given."""
    schema = [argument for argument in op._schema.arguments if not argument.kwarg_only]
    given = {**dict(zip((argument.name for argument in schema), args)), **kwargs}
    positional = [given.pop(a.name, a.default_value) for a in schema if a.name not in _IDLE_ARGUMENTS]
    return tuple(positional), {name: value for name, value in given.items() if name not in _IDLE_ARGUMENTS}


def _has_effect(node: Any) -> bool:
    """Whether a node counts even if nothing uses its result."""
    if node.op != "call_function" or isinstance(node.target, torch._ops.HigherOrderOperator):
        return True
    if not isinstance(node.target, torch._ops.OpOverload) or _name(node.target) in _ASSERTIONS:
        return False
    # The schemas of the two norms do not say that they update their running statistics.
    schema = node.target._schema
    return (
        schema.is_mutable
        or not schema.returns
        or _name(node.target).endswith(("batch_norm", "instance_norm"))
    )


def _is_in_place(op: Any) -> bool:
    if not isinstance(op, torch._ops.OpOverload) or torch.Tag.inplace_view in op.tags:
        return False
    return bool(op._schema.is_mutable) and _name(op).endswith("_")


def _is_view(node: Any) -> bool:
    first = node.args[0] if node.args else None
    if not isinstance(first, torch.fx.Node):
        return False
    results, operands = (
        {StorageWeakRef(tensor.untyped_storage()) for tensor in _tensors_in(each.meta.get("val"))}
        for each in (node, first)
    )
    if node.target is operator.getitem:  # An item of a list is a view only if the list is one.
        return _is_view(first)
    return bool(results & operands)


def _tensors_in(value: Any) -> list[Any]:
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _to_dtype(dtype: Any) -> np.dtype[Any]:
    name = str(dtype).removeprefix("torch.")
    if not name.startswith(("bool", "int", "uint", "float")) or "_" in name:
        raise Unconvertible(f"it computes in {name}, which fedtypes lacks")
    return np.dtype(name)


def _submodule(node: Any) -> str:
    """The path of the submodule that a node came from, less the attribute that holds the exported module."""
    paths: list[str] = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return paths[-1].partition(".")[2] if paths else ""
