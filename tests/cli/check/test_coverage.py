"""Whatever is traced is held to the rules, and whatever is not is named."""

import contextlib
import random
import textwrap
from pathlib import Path

import pytest

import fedtypes as ft
from tests.cli.check.projects import PLAIN, SECURE, SECURE_ONLY, marked, write

pytestmark = pytest.mark.quotes_source

MODEL = """
from fedtypes.algorithms import aggregators
from fedtypes.learning import layers, losses, optimizers
batch = dict.fromkeys("xy", "float32[?,1]")
model = ft.learning.from_layers([layers.Dense(1)], batch, losses.MeanSquaredError())
sgd, secure = optimizers.build_sgdm(0.1), aggregators.SecureSumFactory(10.0)
"""


@pytest.fixture(autouse=True)
def rules(project):
    write("pyproject.toml", SECURE_ONLY)
    write("clean.py", f"clean = {SECURE}")


def codes(findings):
    return [each["code"] for each in findings]


# Each wraps the expression `{}`, or the statements `{}`.
CONTAINERS = [
    "[{}]",
    "{{(1, 2): {}}}",
    "{{enum.Enum('Mode', 'FAST').FAST: {}}}",
    "types.MappingProxyType({{'a': {}}})",
    "types.SimpleNamespace(_step={})",
    "collections.deque([{}])",
    "functools.partial(print, {})",
    "(lambda: {})",
    "(lambda: {})()",
    "({} for _ in range(2))",
    "[{} for _ in range(2)][-1]",
    "({} if len('a') > 1 else None)",
    "bool({})",
    "futures.ThreadPoolExecutor(1).submit(lambda: {}).result()",
]
BLOCKS = [
    "def build():\n{}",
    "def build():\n{}\nbuild()",
    "async def later():\n{}",
    "class Holder:\n{}",
    "for _ in range(2):\n{}",
    "if __name__ == '__main__':\n{}",
    "try:\n    import not_installed\n{}\nexcept ImportError:\n    pass",
    "if True:\n{}\nimport pytest\npytest.importorskip('not_installed')",
    "import pytest\npytest.importorskip('not_installed')\nif True:\n{}",
]
LAYOUTS = ["a.py", "_a.py", "setup.py", "conftest.py", "build/a.py", "src/plain/dist/a.py", "tests/test_a.py"]
LAYOUTS += [
    f"app/{name}.py"
    for name in ("setup", "__main__", "conftest", "build/a", "dist/__init__", "node_modules/a")
]
IMPORTS = """
import collections, enum, functools, types
from concurrent import futures
from fedtypes import federated_computation as define, federated_sum as add_up
from fedtypes.algorithms import aggregators
"""
PAIRS = [
    (PLAIN, SECURE),
    ("define(add_up, '{int32}@CLIENTS')", SECURE),
    ("define(lambda x: add_up(x))", SECURE),
    ("define(lambda f, x: add_up(ft.federated_map(f, x)), '(int32 -> int32)', '{int32}@CLIENTS')", SECURE),
    ("aggregators.SumFactory().create('int32')", "aggregators.SecureSumFactory(9).create('int32')"),
]


@pytest.mark.parametrize("seed", range(120))
def test_a_strict_check_finds_a_leak_wherever_it_is_hidden(check, seed):
    rng = random.Random(seed)
    text = "<here>"
    for _ in range(rng.randrange(4)):
        text = rng.choice(CONTAINERS).format(text)
    text = f"{rng.choice(['kept', '_kept', '__kept__'])} = {text}"
    for _ in range(rng.randrange(3)):
        text = rng.choice(BLOCKS).format(textwrap.indent(text, "    "))
    file, (leak, twin) = rng.choice(LAYOUTS), rng.choice(PAIRS)
    write("app/__init__.py")
    write(file, IMPORTS + text.replace("<here>", leak))
    status, output = check(".", "--strict")
    assert status == 1 and f"{Path(file)}:" in output and "FT301" not in output, text
    # It is the leak that fails, and not the way in which it is kept.
    write(file, IMPORTS + text.replace("<here>", twin))
    assert check(".")[0] == 0, text


def test_what_is_traced_is_judged_without_strict_and_has_a_name_for_overrides(report):
    write(
        "rounds.py",
        """
        class Trainer:
            def __init__(self):
                def leak(x):
                    return ft.federated_sum(x)  # wrong
                self._round = ft.federated_computation(leak, "{int32}@CLIENTS")
        trainer = Trainer()
        """,
    )
    found = report(".")
    assert found["places"] == marked("rounds.py") and found["names"] == ["clean", "trainer.leak"]
    write("pyproject.toml", SECURE_ONLY + 'overrides."rounds.py:trainer".secure-aggregation-only = false')
    assert not report(".")["findings"]


def test_a_loaded_computation_and_an_imported_module_are_judged(report):
    ft.save(eval(PLAIN), "plain.ftc")
    write("loads.py", "ft.load('plain.ftc')")
    write("library.py", f"total = {PLAIN}")
    write("imports.py", "import library")
    assert codes(report("loads.py")["findings"]) == codes(report("imports.py")["findings"]) == ["FT304"]
    write("pyproject.toml", SECURE_ONLY + 'overrides."library.py:total".secure-aggregation-only = false')
    assert not report("imports.py", "clean.py")["findings"]


def test_an_exempt_computation_is_judged_where_it_is_imported_and_that_file_is_named(report):
    write("pyproject.toml", SECURE_ONLY + 'overrides."debug.py:*".secure-aggregation-only = false')
    write("debug.py", f"total = {PLAIN}")
    write("production.py", "from debug import total")
    (finding,) = report(".")["findings"]
    assert finding["details"][-1] == "note: in `production.py:total`"


STEPS = """
INTS = "{int32}@CLIENTS"
encode = ft.federated_computation(lambda x: ft.federated_map(lambda v: v % 8, x), INTS)
apply = ft.federated_computation(lambda f, x: ft.federated_map(f, x), "(int32 -> int32)", INTS)
_add = ft.federated_computation(ft.federated_sum, INTS)

@ft.federated_computation(INTS)
def total(x):
    return ft.federated_secure_sum(apply(np.abs, encode(x)), 8), _add(ft.federated_value(1, ft.CLIENTS))
"""


@pytest.mark.parametrize(
    ("more", "count"), [("", 0), ("encode([1])", 1), ("_add([1])", 1), ("add = _add", 1)]
)
def test_a_step_is_judged_within_its_callers_unless_it_can_run_alone(report, more, count):
    write("rounds.py", STEPS + more)
    assert codes(report(".", "--strict")["findings"]) == ["FT304"] * count


def test_the_parts_of_secure_builders_are_no_findings_however_they_are_kept(report):
    write(
        "rounds.py",
        MODEL
        + """
mean = aggregators.clipping_factory(1.0, aggregators.MeanFactory(secure, secure))
options = {"model_aggregator": mean, "metrics_aggregator": secure}
ft.algorithms.build_weighted_fed_avg(model, sgd, local_weights=["dense/bias"], **options)
ft.algorithms.build_weighted_fed_prox(model, 0.1, sgd, **options)
ft.algorithms.build_weighted_mime_lite(model, sgd, **options)
ft.algorithms.build_weighted_fed_avg_with_optimizer_schedule(model, 0.1, **options)
ft.algorithms.build_fed_sgd(model, **options)
ft.algorithms.build_fed_eval(model, metrics_aggregator=secure)
ft.algorithms.build_fed_kmeans(2, [3], sum_aggregator=secure, metrics_aggregator=secure)
""",
    )
    assert report(".", "--strict")["findings"] == []


@pytest.mark.parametrize(
    "kept",
    [
        "build = {'eval': ft.algorithms.build_fed_eval}['eval']",
        "build = functools.partial(ft.algorithms.build_fed_eval)",
        "def build(*args, builder=ft.algorithms.build_fed_eval, **options): return builder(*args, **options)",
    ],
)
def test_a_builder_that_is_only_handed_on_is_unchecked_until_it_is_called(report, kept):
    text = f"import functools{MODEL}{kept}  # wrong\n"
    write("rounds.py", text + "def main(): return build(model)")
    assert report(".", "--strict")["places"] == marked("rounds.py")
    same = "assert [ft.algorithms.build_fed_eval][0] is ft.algorithms.build_fed_eval\n"
    write("rounds.py", text + same + "build(model, metrics_aggregator=secure)")
    assert report(".", "--strict")["findings"] == []


UNTRACED = f"""
from fedtypes.algorithms import aggregators, build_fed_sgd
sums = aggregators.SumFactory()

def build(size):
    @ft.federated_computation("{{int32}}@CLIENTS")  # wrong
    def leak(x):
        return ft.federated_sum(x)
    return leak

@ft.federated_computation  # wrong
def polymorphic(x):
    return ft.federated_sum(x)

class Trainer:
    def fit(self, model):
        return build_fed_sgd(model)  # wrong

def aggregator():
    return sums.create("int32")  # wrong

@ft.federated_computation("{{int32}}@CLIENTS")
def either(x, is_secure=True):
    if is_secure:
        return ft.federated_secure_sum(x, 9)
    return ft.federated_sum(x)  # wrong

def local():
    return ft.numpy_computation(lambda x: x, "int32"), optimizers.build_sgdm(1.0), Model.create()

if __name__ == "__main__":
    total = {PLAIN}  # wrong
"""


def test_what_was_never_traced_is_listed_by_line_and_fails_only_a_strict_check(check, report):
    write("rounds.py", UNTRACED)
    found = report(".")
    listed = sorted((each["line"], each["name"]) for each in found["unchecked"])
    names = ["build", "polymorphic", "Trainer.fit", "aggregator", "either", "total"]
    assert listed == [(line, name) for (_, line), name in zip(marked("rounds.py"), names, strict=True)]
    status, text = check(".")
    assert status == 0 and text.endswith("2 computations well typed, 6 unchecked, no findings\n")
    assert "::warning file=rounds.py" in check(".", "--format", "github")[1]
    assert sorted(report(".", "--strict")["places"]) == marked("rounds.py")
    write("pyproject.toml", SECURE_ONLY + 'strict = true\noverrides."rounds.py:Trainer".strict = false')
    assert len(report(".")["findings"]) == len(report(".", "--strict")["findings"]) == 5


@pytest.mark.parametrize(
    "text",
    [
        "def build(factory):\n    return factory.create('int32')",
        "IS_SECURE = True\n"
        "add = lambda x: ft.federated_secure_sum(x, 9) if IS_SECURE else ft.federated_sum(x)\n"
        "total = ft.federated_computation(add, '{int32}@CLIENTS')\n"
        "IS_SECURE = False",
    ],
)
def test_a_factory_that_is_passed_in_and_a_branch_that_only_a_second_trace_takes_are_unchecked(report, text):
    write("rounds.py", text)
    assert len(report(".")["unchecked"]) == 1


def test_the_flag_is_not_undone_by_a_table(check):
    write("pyproject.toml", SECURE_ONLY + "strict = false")
    write("rounds.py", f"build = lambda: {PLAIN}")
    assert (check(".")[0], check(".", "--strict")[0]) == (0, 1)


def test_build_output_is_left_out_and_named_and_a_linked_subpackage_is_not(report):
    write("build/lib/app/rounds.py", f"total = {PLAIN}")
    found = report(".", "--strict")
    assert not found["findings"] and found["notes"] == ["left out: build"]
    write("app/__init__.py")
    with contextlib.suppress(OSError):  # Windows may refuse, and Wine does nothing.
        Path("app/linked").symlink_to(Path("build/lib/app").resolve())
        Path("app/loop").symlink_to(Path("app").resolve())
    if not Path("app/loop").is_symlink():
        pytest.skip("this system makes no links")
    assert codes(report(".")["findings"]) == ["FT304"]


def test_an_unverified_aggregate_is_unchecked_under_no_collect(report):
    write("pyproject.toml", "[tool.fedtypes]\nno-collect = true")
    write(
        "rounds.py",
        """
        @ft.federated_computation("{int32}@CLIENTS")
        def digits(x):
            return ft.federated_aggregate(x, 0, lambda s, v: 10 * s + v, np.add, lambda s: s)  # wrong
        """,
    )
    assert "unverified" in report(".")["unchecked"][0]["reason"] and not report(".")["findings"]
    assert report(".", "--strict")["places"] == marked("rounds.py")


@pytest.mark.parametrize("noise", ["np.random.normal()", "next(counter)", "TABLE['draw']()"])
def test_a_frozen_draw_is_one_finding_even_if_tracing_cannot_see_it(report, noise):
    write(
        "rounds.py",
        f"""
        import itertools
        counter, TABLE = itertools.count(), {{"draw": np.random.default_rng(0).normal}}
        noisy = ft.numpy_computation(lambda x: x + {noise}, "float32")  # wrong
        scaled = []
        for factor in (1.0, 2.0):
            scaled.append(ft.numpy_computation(lambda x: x * factor, "float32"))
        """,
    )
    found = report(".")
    assert (codes(found["findings"]), found["places"]) == (["FT420"], marked("rounds.py"))


def test_a_frozen_draw_is_found_in_a_loss_that_only_a_builder_traces(report):
    write(
        "rounds.py",
        """
        from fedtypes.learning import layers
        rng = np.random.default_rng(0)
        def loss(y, p):
            return (p - y + np.float32(rng.normal()))[:, 0] ** 2  # wrong
        model = ft.learning.from_layers([layers.Dense(1)], dict.fromkeys("xy", "float32[?,1]"), loss)
        evaluate = ft.algorithms.build_centralized_evaluation(model)
        """,
    )
    assert report(".")["places"] == marked("rounds.py")


def test_a_warning_is_shown_and_fails_a_strict_check(report):
    write("a_script.py", "import warnings\nwarnings.filterwarnings('ignore')")
    write("loss.py", "error = ft.numpy_computation(lambda p, y: p - y, 'float32[?,1]', 'float32[?]')")
    assert codes(report(".")["warnings"]) == codes(report(".", "--strict")["findings"]) == ["FT422"]
    assert not report(".")["findings"]
