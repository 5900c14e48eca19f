"""The public API is a promise. To accept a change to it: `.venv/bin/python tests/test_public_api.py`."""

import argparse
import difflib
import dis
import enum
import importlib
import inspect
from pathlib import Path

import attrs

import fedtypes as ft
from fedtypes.core.porting import AbsentAttribute
from fedtypes.simulation.experiments.config import catalogue, sections

SNAPSHOT = Path(__file__).with_name("public_api.txt")
PROTOCOLS = {"__call__", "__contains__", "__enter__", "__getattr__", "__getitem__", "__iter__", "__len__"}
# Users get these from the library's functions, so their constructors are no part of the promise.
NOT_CONSTRUCTED = {
    "AtClients",
    "AtServer",
    "ClientData",
    "Computation",
    "Dataset",
    "DifferentiallyPrivateFactory",
    "EvaluationProcess",
    "ForwardPass",
    "FrameworkModel",
    "HistogramProcess",
    "Profile",
    "ResultTable",
    "Run",
    "TrieHHProcess",
}


def exports(module=ft, path="ft"):
    """Each public thing with its path, through every `__all__`."""
    for name in sorted(module.__all__):
        thing = getattr(module, name)
        if inspect.ismodule(thing):
            yield from exports(thing, f"{path}.{name}")
        else:
            yield f"{path}.{name}", thing


class Shown(str):
    __repr__ = str.__str__


def default_of(parameter):
    value = parameter.default
    if value is parameter.empty or isinstance(value, bool | int | float | str | tuple | None):
        return value
    return Shown(getattr(value, "__name__", "..."))


def signature(function):
    """Without annotations, whose text differs between releases of Python and NumPy."""
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty, default=default_of(p)) for p in parameters]
    return str(inspect.Signature(bare))


def declared_names(cls):
    """What its body defines or annotates, and what its `__init__` assigns."""
    init = inspect.unwrap(vars(cls).get("__init__"))
    steps = dis.get_instructions(init) if inspect.isfunction(init) else ()
    assigned = [step.argval for step in steps if step.opname == "STORE_ATTR"]
    present = [name for name, value in vars(cls).items() if not isinstance(value, AbsentAttribute)]
    return [*present, *inspect.get_annotations(cls), *assigned]


def members(cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("fedtypes.")]
    for name in sorted({name for base in ours for name in declared_names(base)}):
        if not name.startswith("_") or name in PROTOCOLS:
            member = getattr(cls, name, None)
            yield name + (signature(member) if inspect.isroutine(member) and callable(member) else "")


def describe_class(path, cls, paths):
    """Leaves out the members that its nearest public base class has too."""
    has_constructor = inspect.isfunction(cls.__init__) or issubclass(cls, tuple)
    is_hidden = cls.__name__ in NOT_CONSTRUCTED or issubclass(cls, enum.Enum)
    yield path + (signature(cls) if has_constructor and not is_hidden else "")
    base = next((base for base in cls.__mro__[1:] if base in paths), object)
    if base in paths:
        yield f"    is a {paths[base]}"
    inherited = set(members(base))
    yield from (f"    .{member}" for member in members(cls) if member not in inherited)


def describe_library():
    paths = {thing: path for path, thing in exports() if inspect.isclass(thing)}
    for path, thing in exports():
        if inspect.isclass(thing):
            yield from describe_class(path, thing, paths)
        else:
            yield path + (signature(thing) if callable(thing) else "")


def describe_commands():
    for command in ("check", "plot", "run", "show", "table"):
        parser = argparse.ArgumentParser(add_help=False)
        importlib.import_module(f"fedtypes.cli.{command}").add_arguments(parser)
        yield f"fedtypes {command}"
        yield from (f"    {' '.join(action.option_strings) or action.dest}" for action in parser._actions)


def describe_configs():
    """A part's other keys are the keywords of what makes it, which the library's listing has."""
    for section, cls in {"": sections.Config, **sections._PLAIN_SECTIONS}.items():
        yield f"config [{section}]"
        for field in attrs.fields(cls):
            yield f"    {field.name}" + ("" if field.default is attrs.NOTHING else f" = {field.default!r}")
    for key, kinds in catalogue._KINDS_BY_KEY.items():
        yield f"config kinds for {key}"
        yield from (f"    {kind}" for kind in sorted(kinds))


def describe():
    return [*describe_library(), *describe_commands(), *describe_configs()]


def test_the_api_is_as_promised():
    promised = SNAPSHOT.read_text(encoding="utf-8").splitlines()
    changes = list(difflib.unified_diff(promised, describe(), "promised", "found", lineterm=""))
    assert not changes, "\n".join([__doc__, *changes])


def test_each_thing_has_one_path():
    paths = {}
    for path, thing in exports():
        paths.setdefault(id(thing), []).append(path)
    twice = [[path.rpartition(".")[2] for path in each] for each in paths.values() if len(each) > 1]
    assert twice == [["AveragePooling2D", "AvgPool2D"], ["MaxPool2D", "MaxPooling2D"]]  # As in Keras.


def test_each_function_and_class_has_a_docstring():
    assert [path for path, thing in exports() if callable(thing) and not thing.__doc__] == []


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{line}\n" for line in describe()), encoding="utf-8")
