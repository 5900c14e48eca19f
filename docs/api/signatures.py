"""Gives the API reference the signatures that exist only at run time, as those of attrs classes do."""

import enum
import inspect
from pathlib import Path

import griffe

import fedtypes

# The listing of the public API gives no signature for a class whose constructor is internal.
LISTING = (Path(__file__).parents[2] / "tests" / "public_api.txt").read_text(encoding="utf-8").splitlines()
NOT_CONSTRUCTED = {line.rpartition(".")[2] for line in LISTING if line.startswith("ft.") and "(" not in line}


def parameter_of(parameter):
    default, kind = parameter.default, griffe.ParameterKind[parameter.kind.name.lower()]
    default = default.value if isinstance(default, enum.Enum) else default
    text = None if default is parameter.empty else getattr(default, "__name__", None) or repr(default)
    return griffe.Parameter(parameter.name, kind=kind, default=text)


def parameters_of(thing):
    return griffe.Parameters(*map(parameter_of, inspect.signature(thing).parameters.values()))


def complete(documented, thing):
    if inspect.ismodule(thing):
        for name in thing.__all__:
            complete(documented[name], getattr(thing, name))
        return
    documented = documented.final_target if documented.is_alias else documented
    if documented.name in NOT_CONSTRUCTED:
        documented.members.pop("__init__", None)
    elif documented.is_class and (hasattr(thing, "__attrs_attrs__") or hasattr(thing, "_fields")):
        documented.set_member("__init__", griffe.Function("__init__", parameters=parameters_of(thing)))
    elif documented.is_function and hasattr(thing, "__signature__"):
        documented.parameters = parameters_of(thing)


class RunTimeSignatures(griffe.Extension):
    def on_package(self, *, pkg, **_):
        complete(pkg, fedtypes)
