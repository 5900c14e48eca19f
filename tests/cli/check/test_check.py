import os
import subprocess
import sys
from pathlib import Path

import pytest

import fedtypes as ft
from fedtypes.cli import main
from tests.cli.check.projects import marked, write

pytestmark = pytest.mark.quotes_source

MEAN = """
@ft.federated_computation("{float32[4]}@CLIENTS")
def mean(values):
    return ft.federated_mean(values)
"""
BROKEN = """
@ft.federated_computation("{int32}@CLIENTS")
def broken(values):
    return ft.federated_mean(values)  # wrong
"""


def test_a_clean_file(check, report):
    write("algo.py", MEAN + "print('chatter')")
    no_rules = "no rules in force: no pyproject.toml has a [tool.fedtypes]"
    assert check("algo.py") == (0, f"{no_rules}\n1 computation well typed, no findings\nchatter\n")
    assert report("algo.py")["computations"] == [
        {
            "file": "algo.py",
            "name": "mean",
            "signature": "({float32[4]}@CLIENTS -> float32[4]@SERVER)",
            "traffic": {"download": 0, "upload": 16, "per_neighbor": 0, "round_trips": 1},
        }
    ]


def test_the_text_of_a_finding(check):
    write("algo.py", BROKEN)
    status, text = check("algo.py")
    assert status == 1
    assert text.splitlines()[1:4] == ["algo.py:6", BROKEN.splitlines()[3], " " * 11 + "^" * 25]
    assert "in the definition of `broken`" in text and "Traceback" not in text


def test_github_annotations_are_one_escaped_line_each(check):
    write("a,b.py", BROKEN)
    annotation, _rules, _summary = check("a,b.py", "--format", "github")[1].splitlines()
    assert annotation.startswith("::error file=a%2Cb.py,line=6,col=12,title=FT005::`federated_mean` needs")
    assert "%0Ahint: " in annotation


def test_every_fault_is_reported_and_no_consequence(report):
    write("parts.py", BROKEN + "bad_type = ft.parse_type('flaot32')  # wrong")
    write(
        "algo.py",
        """
        import no_such_module  # wrong
        from parts import bad_type, broken

        initialize = ft.federated_computation(lambda: ft.federated_value(0, ft.SERVER))
        keep = ft.federated_computation(lambda state: state, "float32@SERVER")
        drifting = ft.IterativeProcess(initialize, keep)  # wrong
        if True:
            also_drifting = ft.IterativeProcess(initialize, keep)  # wrong
            typo = undefined_name  # wrong

        calls_broken = ft.federated_computation(lambda x: broken(x), "{int32}@CLIENTS")
        maps_broken = ft.federated_computation(lambda x: ft.federated_map(broken, x), "{int32}@CLIENTS")
        holds_broken = ft.IterativeProcess(initialize, calls_broken)
        print(holds_broken.next.type_signature, f"{drifting}", np.zeros(typo * 2), no_such_module.x)
        uses_bad_type = ft.numpy_computation(lambda x: x, {"x": bad_type})
        dataset = ft.Dataset.from_tensor_slices({"x": typo})

        @ft.numpy_computation(bad_type)
        def takes_bad_type(x):
            return x

        def build():
            @ft.numpy_computation("float32[2]")
            def first(x):
                return x @ np.ones(3)  # wrong

            @ft.numpy_computation("int33")  # wrong
            def second(x):
                return x

            @ft.numpy_computation(np.int32)
            def third(x):
                return x.nonsense  # wrong

            return ft.IterativeProcess(first, second)

        built = build()

        @ft.numpy_computation
        def helper(x):
            return 1 if x else 0  # wrong

        one = ft.numpy_computation(lambda x: helper(x), np.int32)
        two = ft.numpy_computation(lambda x: helper(x), np.int32)
        last = ft.numpy_computation(lambda x: x + 1, np.int32)
        """,
    )
    found = report(".")
    assert sorted(found["places"]) == marked("algo.py", "parts.py")
    assert found["names"] == ["initialize", "keep", "last"]


def test_definitions_raise_again_after_a_check(check):
    write("algo.py", BROKEN)
    check("algo.py")
    with pytest.raises(TypeError):
        ft.federated_computation(lambda x: ft.federated_mean(x), "{int32}@CLIENTS")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("def f(:  # wrong", "SyntaxError"),
        ("raise GeneratorExit  # wrong", "GeneratorExit"),
        ("raise SystemExit(0)  # wrong", "SystemExit"),
        ("from nowhere import *  # wrong\nfrom_there()", "nowhere"),
    ],
)
def test_a_file_that_cannot_be_imported_is_one_finding(report, text, message):
    write("bad.py", text)
    write("good.py", MEAN + "import bad")
    found = report(".")
    assert found["places"] == marked("bad.py") and found["names"] == ["mean"]
    assert message in found["findings"][0]["message"]


def test_processes_are_found_by_what_they_hold(report):
    write(
        "algo.py",
        MEAN
        + """
import attrs, collections

@attrs.frozen
class Asynchronous:
    receive: object

class Wrapper:
    def __init__(self):
        self._step, self.me = mean, self
    step = property(lambda self: self._step)

class Namespace:
    inner = mean

slotted, wrapper = Asynchronous(mean), Wrapper()
by_name = {"adam": [collections.namedtuple("Pair", "next other")(mean, 1)]}
apply = ft.numpy_computation(lambda f: f(1), "(int32 -> int32)")
polymorphic = ft.numpy_computation(lambda x: x)
if __name__ == "__main__":
    raise SystemExit
""",
    )
    expected = [
        "mean",
        "Namespace.inner",
        "slotted.receive",
        "wrapper.step",
        "by_name[adam][0].next",
        "apply",
    ]
    assert report("algo.py")["names"] == expected


def test_folders_packages_and_modules(report):
    write("one/model.py", "from utils import SIZE\nassert SIZE == 1" + MEAN)
    write("one/utils.py", "SIZE = 1")
    write("two/model.py", "from utils import SIZE\nassert SIZE == 2" + BROKEN)
    write("two/utils.py", "SIZE = 2")
    write("two/random.py", MEAN)
    write("two/v1.2.py", MEAN)
    write("pkg/__init__.py")
    write("pkg/base.py", MEAN)
    Path("pkg/algo.py").write_text(
        '"""Doc."""\nfrom __future__ import annotations\nfrom .base import mean\nx: Nope'
    )
    for skipped in (".hidden/a.py", "env/lib/a.py", "setup.py", "pkg/__main__.py"):
        write(skipped, BROKEN)
    write("env/pyvenv.cfg")
    found = report(".")
    assert found["places"] == marked("two/model.py") and len(found["names"]) == 5
    assert [each["file"] for each in report("pkg.algo", "pkg/algo.py")["computations"]] == [
        str(Path("pkg/algo.py"))
    ]


def test_an_installed_module(report, monkeypatch):
    write("elsewhere/installed/algo.py", MEAN)
    monkeypatch.syspath_prepend("elsewhere")
    assert report("installed.algo")["names"] == report("installed")["names"] == ["mean"]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["missing.py"], "no Python file, folder or module"),
        (["no.such.module"], "no Python file, folder or module"),
        (["notes.txt"], "no Python file, folder or module"),
        (["empty.py"], "nothing to check"),
        (["algo.py", "--update"], "needs a file"),
        (["algo.py", "--lock", "missing.lock"], "write it with `--update`"),
        (["algo.py", "--lock", "notes.txt"], "not valid TOML"),
        (["algo.py", "--lock", "future.lock", "--update"], "its version is 3"),
        (["algo.py", "--lock", "damaged.lock"], "is damaged"),
        (["algo.py", "--lock", "notes.txt/api.lock", "--update"], "cannot write"),
    ],
)
def test_misuse(check, args, message):
    write("algo.py", MEAN)
    write("empty.py")
    write("notes.txt", "<<<<<<< HEAD")
    write("future.lock", "version = 3")
    write("damaged.lock", 'version = 1\n["algo.py"]\nmean = "(int32 ->"')
    status, text = check(*args)
    assert status == 2 and message in text and __file__ not in text


def test_a_missing_path_is_misuse():
    with pytest.raises(SystemExit, match="2"):
        main(["check"])


LOCK = """\
# The signatures that `fedtypes check --lock` holds the code to. `--update` writes this file.
version = 1

["src/algo.py"]
"step" = "(float32[3] -> <a=float32[?]>)"
"""


def step(parameter="float32[3]", returns="<a=float32[?]>", name="step"):
    return f"{name} = ft.numpy_computation(lambda x: [x], {parameter!r}, returns={returns!r})\n"


def test_update_writes_the_stored_format(check, monkeypatch):
    write("src/algo.py", step() + step(name="_private"))
    assert check("src", "--lock", "api.lock", "--update")[0] == 0
    assert Path("api.lock").read_text().splitlines()[1:] == [
        "version = 2",
        "",
        '["src/algo.py"."step"]',
        'signature = "(float32[3] -> <a=float32[?]>)"',
    ]
    monkeypatch.chdir("src")
    assert check("algo", "--lock", "../api.lock")[0] == 0


@pytest.mark.parametrize(
    ("source", "message", "detail"),
    [
        (step("float32[?]"), "compatible change", "parameter: was float32[3], now float32[?]"),
        (step(returns="<a=float32[3]>"), "compatible change", "result.a: was float32[?], now float32[3]"),
        (step() + step(name="more"), "compatible change: `src/algo.py:more` is new", "now: (float32[3]"),
        (step("float32[4]"), "breaking change", "parameter: was float32[3], now float32[4]"),
        (step(returns="<b=float32[?]>"), "breaking change", "result: was <a=float32[?]>, now <b=float32[?]>"),
        ("", "breaking change: `src/algo.py:step` is gone", "api.lock:5"),
    ],
)
def test_changes_are_compatible_or_breaking(check, source, message, detail):
    write("api.lock", LOCK)
    write("src/algo.py", source)
    status, text = check("src", "--lock", "api.lock")
    assert status == 1 and message in text and detail in text and "1 finding" in text
    assert Path("api.lock").read_text() == LOCK
    status, text = check("src", "--lock", "api.lock", "--update")
    assert status == 0 and message in text
    assert "change" not in check("src", "--lock", "api.lock")[1]


def test_a_broken_file_neither_changes_nor_contradicts_the_lock(check):
    write("api.lock", LOCK)
    write("src/algo.py", step(returns="int32"))
    for extra in ([], ["--update"]):
        status, text = check("src", "--lock", "api.lock", *extra)
        assert status == 1 and "FT302" not in text and Path("api.lock").read_text() == LOCK


def test_files_that_are_not_checked_stay_locked_while_they_exist(check):
    write("api.lock", LOCK)
    write("src/algo.py", step())
    write("other.py", MEAN)
    assert check("other.py", "--lock", "api.lock", "--update")[0] == check(".", "--lock", "api.lock")[0] == 0
    os.remove("src/algo.py")
    assert "`src/algo.py:step` is gone" in check("other.py", "--lock", "api.lock")[1]


RULED = """
@ft.federated_computation("float32[100]@SERVER")
def send(model):
    return ft.federated_broadcast(model)  # wrong

@ft.federated_computation("{int32}@CLIENTS")
def secure(counts):
    return ft.federated_secure_sum(counts, 10)

@ft.federated_computation("{int32}@CLIENTS")
def plain(counts):
    return ft.federated_sum(counts)  # wrong
alias = plain
"""


def test_rules_come_from_the_nearest_pyproject(report):
    write("app/src/algo.py", RULED)
    assert not report("app")["findings"]
    write("app/pyproject.toml", "[tool.fedtypes]\nmax-download = 399\nsecure-aggregation-only = true")
    found = report("app")
    assert found["places"] == marked("app/src/algo.py")
    assert [each["code"] for each in found["findings"]] == ["FT303", "FT304"]


def test_overrides_and_exclude(report):
    write("algo.py", RULED)
    write("scratch/old.py", BROKEN)
    write(
        "pyproject.toml",
        """
        [tool.fedtypes]
        max-download = 0
        secure-aggregation-only = true
        exclude = ["scratch/"]
        [tool.fedtypes.overrides."*:send"]
        max-download = false
        """,
    )
    assert report(".")["places"] == marked("algo.py")[1:]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("max-uplaod = 1", "did you mean 'max-upload'"),
        ("max-upload = 'lots'", "number of bytes"),
        ("exclude = 'scratch'", "list of patterns"),
        ("overrides = 3", "a table for each pattern"),
        ("overrides.'*'.no-colect = true", "did you mean 'no-collect'"),
        ("max-upload =", "not valid TOML"),
    ],
)
def test_a_bad_rule_is_misuse(check, table, message):
    write("algo.py", MEAN)
    write("pyproject.toml", f"[tool.fedtypes]\n{table}")
    status, text = check("algo.py")
    assert status == 2 and message in text and "pyproject.toml" in text


def test_a_graph_of_100_000_nodes(report):
    write(
        "big.py",
        """
        @ft.numpy_computation(np.float32)
        def chain(x):
            for _ in range(100_000):
                x = -x
            return x

        @ft.federated_computation("{float32}@CLIENTS")
        def whole(x):
            return ft.federated_sum(ft.federated_map(chain, x))
        """,
    )
    write("pyproject.toml", "[tool.fedtypes]\nmax-upload = 4\nno-collect = true")
    found = report("big.py")
    assert found["names"] == ["chain", "whole"] and not found["findings"]


def test_the_command_never_imports_the_compiler():
    write(
        "cnn.py",
        """
        import atexit, sys
        from fedtypes.learning import layers, losses, optimizers

        stack = [layers.Conv2D(32, 5), layers.MaxPool2D(), layers.Flatten(), layers.Dense(10)]
        loss = losses.SparseCategoricalCrossentropy(from_logits=True)
        model = ft.learning.from_layers(stack, ft.to_type("<x=float32[?,28,28,1],y=int32[?]>"), loss=loss)
        process = ft.algorithms.build_weighted_fed_avg(model, optimizers.build_sgdm(0.1))
        state = process.initialize()
        atexit.register(lambda: print("compiler:", {"jax", "numba", "llvmlite"} & set(sys.modules)))
        """,
    )
    environment = os.environ | {"PYTHONPATH": str(Path(ft.__file__).parents[1])}
    command = [sys.executable, "-m", "fedtypes", "check", "cnn.py"]
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "compiler: set()" in done.stdout


def test_a_star_import_does_not_move_a_finding_to_another_file(report):
    write("shapes.py", "SIZE = 'int32'")
    write("algo.py", "from shapes import *\nprocess = ft.IterativeProcess(SIZE, SIZE)  # wrong")
    (finding,) = report(".")["findings"]
    assert finding["details"] == ["note: in the definition of `process` at algo.py:4"]


def test_one_folder_imports_from_another_without_being_installed(report):
    write("src/project/__init__.py", MEAN)
    write("checks/uses.py", "from project import mean")
    assert report("checks", "src")["findings"] == []


def test_every_statement_of_a_class_is_checked(report):
    write(
        "algo.py",
        """
        import dataclasses, enum, typing

        class Steps:
            @staticmethod
            @ft.federated_computation("{int32}@CLIENTS")
            def mean(values):
                return ft.federated_mean(values)  # wrong

            follows = ft.IterativeProcess(mean, mean)
            total = ft.federated_computation(lambda x: ft.federated_sum(x), "{bool}@CLIENTS")  # wrong
            sound = ft.numpy_computation(lambda: 1)

        @dataclasses.dataclass
        class State:
            "Its fields."
            size: int = 2

        class Pair(typing.NamedTuple):
            first: int = 1

        class Kind(enum.Enum):
            ONE = enum.auto()

        assert (State(3).size, State.__doc__, Pair(), list(Kind)) == (3, "Its fields.", (1,), [Kind.ONE])
        """,
    )
    found = report("algo.py")
    assert (found["places"], found["names"]) == (marked("algo.py"), ["Steps.sound"])


def test_a_file_that_skips_itself_is_no_finding(report):
    write("algo.py", MEAN)
    write("optional.py", "import pytest\npytest.importorskip('not_installed')\nimport not_installed")
    assert report(".")["findings"] == []


def test_an_error_inside_an_installed_package_points_at_the_users_line(report):
    write("algo.py", "import pytest\npytest.approx({1})  # wrong")
    assert report("algo.py")["places"] == marked("algo.py")
