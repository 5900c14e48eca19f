"""The places in a file that make a federated computation or send something, and those that never ran.

Each is an expression, which gets a mark that notes when it is evaluated. One that only hands a function on,
as to a table of builders or to `functools.partial`, has run once that function is called.
"""

import ast
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import attrs

from fedtypes.core.federated.primitives import AGGREGATIONS
from fedtypes.core.spans import Span

MARK, WATCH = "_@reached", "_@watched"  # No code of the user's can spell these names.
_SENDING = ("broadcast", "collect", "gossip", "secure_select", "select")
# These names are ours under any prefix, since a project may import them through a module of its own.
_DISTINCT = {"federated_computation", *AGGREGATIONS, *(f"federated_{name}" for name in _SENDING)}
_FOREIGN = ("federated_language.", "tensorflow_federated.")
_MAKERS = ("fedtypes.chain_measured_processes", "fedtypes.concatenate_measured_processes", "fedtypes.load")
_ALGORITHMS = re.compile(r"\b(fedtypes|ft)\.algorithms\b")
_CREATE = re.compile(r"(factory|aggregator)\w*\.create$")  # Of a factory that is passed in, by its name.
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_CALL_IT = (
    "call it at the top level of a checked file; or test what it builds with `ft.testing.assert_policy`, "
    "and give it an override with `strict = false`"
)


@attrs.frozen
class Unchecked:
    """Something that the rules could not be applied to, why, and what to do about it."""

    name: str
    reason: str
    hint: str
    span: Span


@attrs.frozen(eq=False)
class Site:
    """One such expression, with the statements around it, outermost first."""

    node: ast.expr
    around: tuple[ast.AST, ...]
    is_called: bool

    @property
    def functions(self) -> list[Any]:
        """The functions that it lies in, and the one that it decorates."""
        return [node for node in self.around if isinstance(node, _FUNCTIONS)]


def find_sites(tree: ast.Module) -> list[Site]:
    names = _Names(tree)
    called = {callee for node in ast.walk(tree) for callee in _callees(node)}
    found = ((node, around) for node, around in _expressions(tree) if names.is_federated(node))
    return [Site(node, around, node in called) for node, around in found]


def _callees(node: ast.AST) -> Sequence[ast.expr]:
    return [node.func] if isinstance(node, ast.Call) else getattr(node, "decorator_list", ())


def _expressions(tree: ast.Module) -> Iterator[tuple[ast.expr, tuple[ast.AST, ...]]]:
    """The names and attributes that are read, found without recursion since a sum may be long."""
    waiting: list[tuple[ast.AST, tuple[ast.AST, ...]]] = [(tree, ())]
    while waiting:
        node, around = waiting.pop()
        if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Load):
            yield node, around
        if not isinstance(node, ast.pattern):
            inner = (*around, node) if isinstance(node, ast.stmt) else around
            waiting += [(child, inner) for child in ast.iter_child_nodes(node)]


class _Names:
    """What the names of a file may stand for, as dotted paths, whatever their scope."""

    def __init__(self, tree: ast.Module) -> None:
        self._paths: dict[str, set[str]] = {}
        self._starred: list[str] = []
        nodes = list(ast.walk(tree))
        for node in nodes:
            if isinstance(node, ast.Import | ast.ImportFrom):
                self._add_import(node)
        imported = (*self._starred, *(path for paths in self._paths.values() for path in paths))
        self._uses_fedtypes = any(path.startswith("fedtypes") for path in imported)
        for node in sorted(
            (n for n in nodes if isinstance(n, ast.Assign | ast.AnnAssign)), key=lambda n: n.lineno
        ):
            paths = {path for path in self._of(node.value) if path.startswith("fedtypes")}
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                if paths and isinstance(target, ast.Name):
                    self._paths.setdefault(target.id, set()).update(paths)

    def _add_import(self, node: ast.Import | ast.ImportFrom) -> None:
        for alias in node.names:
            if isinstance(node, ast.Import):
                top = alias.name.partition(".")[0]
                self._paths.setdefault(alias.asname or top, set()).add(alias.name if alias.asname else top)
            elif alias.name == "*":
                self._starred.append(node.module or "")
            else:
                self._paths.setdefault(alias.asname or alias.name, set()).add(f"{node.module}.{alias.name}")

    def _of(self, node: ast.AST | None) -> set[str]:
        match node:
            case ast.Name(name):
                return self._paths.get(name) or {f"{module}.{name}" for module in self._starred} or {name}
            case ast.Attribute(value, name):
                return {f"{path}.{name}" for path in self._of(value)} or {name}
            case ast.Call(function):
                return {f"{path}()" for path in self._of(function)}
        return set()

    def is_federated(self, node: ast.expr) -> bool:
        paths = self._of(node)
        return any(map(_is_federated, paths)) or (self._uses_fedtypes and any(map(_CREATE.search, paths)))


def _is_federated(path: str) -> bool:
    module, _, name = path.rpartition(".")
    if name.endswith("()") or path.startswith(_FOREIGN):
        return False
    is_builder = name.startswith(("build_", "compose_")) or (name == "create" and ".aggregators." in module)
    return name in _DISTINCT or path in _MAKERS or (is_builder and bool(_ALGORITHMS.search(module)))


def mark(tree: ast.Module, sites: Sequence[Site]) -> None:
    """Makes each site give its position in `sites` to `MARK`, or to `WATCH` with what it hands on."""
    positions: dict[ast.AST, int] = {site.node: position for position, site in enumerate(sites)}

    def marked(node: Any) -> Any:
        if not isinstance(node, ast.expr) or node not in positions:
            return node
        is_called = sites[positions[node]].is_called
        call = ast.Call(
            ast.Name(MARK if is_called else WATCH, ast.Load()), [ast.Constant(positions[node])], []
        )
        for each in ast.walk(call):
            ast.copy_location(each, node)
        if is_called:
            return ast.copy_location(ast.BoolOp(ast.Or(), [call, node]), node)
        call.args.append(node)
        return call

    for parent in list(ast.walk(tree)) if sites else ():
        for field, value in ast.iter_fields(parent):
            setattr(parent, field, list(map(marked, value)) if isinstance(value, list) else marked(value))


def is_main_block(node: ast.AST) -> bool:
    return isinstance(node, ast.If) and "__main__" in {
        getattr(each, "value", "") for each in ast.walk(node.test)
    }


def as_unchecked(
    file: str, sites: Iterable[Site], has_run: Callable[[Site], bool], problem: tuple[str, str] | None = None
) -> list[Unchecked]:
    """One entry for each definition with sites that never ran. `problem` is a reason and a hint for all."""
    ordered = sorted(sites, key=lambda site: (site.node.lineno, site.node.col_offset))
    entered = {function for site in ordered if has_run(site) for function in site.functions}
    found: dict[ast.AST, Unchecked] = {}
    for site in (site for site in ordered if not has_run(site)):
        idle = [function for function in site.functions if function not in entered]
        holder = next(iter(idle or site.functions[-1:]), site.around[-1])
        if problem is not None:
            reason, hint = problem
        elif any(map(is_main_block, site.around)):
            reason, hint = "it is in the main block", "define it above that block, and only run it there"
        elif idle:
            reason, hint = "importing never calls it", _CALL_IT
        else:
            reason, hint = (
                f"importing never {'reaches' if site.is_called else 'calls what is named on'} this line",
                "build each variant at the top level of a checked file",
            )
        found.setdefault(holder, Unchecked(_name(site, holder), reason, hint, Span(file, site.node.lineno)))
    return list(found.values())


def _name(site: Site, holder: ast.AST) -> str:
    above = site.around[: site.around.index(holder) + 1]
    names = [node.name for node in above if isinstance(node, (*_FUNCTIONS, ast.ClassDef))]
    if isinstance(holder, ast.Assign) and isinstance(holder.targets[0], ast.Name):
        names.append(holder.targets[0].id)
    return ".".join(names) or "<module>"
