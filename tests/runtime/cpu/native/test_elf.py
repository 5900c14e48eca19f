"""Object files that fedtypes links itself compute what they say, and it leaves all others to LLVM."""

import ctypes
import math
import platform
import sys
from pathlib import Path

import attrs
import pytest

from fedtypes.runtime.cpu.native import compiler, elf, loader

pytestmark = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="LLVM links on other systems"
)

CONSTANTS_AND_CALLS = """
@odd = private constant [3 x i8] c"abc"
@table = private constant [3 x double] [double 3.0, double 5.0, double 7.0], align 64
declare double @hypot(double, double)
define internal double @halve(double %x) noinline {
  %half = fmul double %x, 0.5
  ret double %half
}
define double @kernel(i64 %i) {
  %letter_at = getelementptr i8, ptr @odd, i64 %i
  %letter = load i8, ptr %letter_at
  %x = uitofp i8 %letter to double
  %y_at = getelementptr double, ptr @table, i64 %i
  %y = load double, ptr %y_at
  %length = call double @hypot(double %x, double %y)
  %half = call double @halve(double %length)
  ret double %half
}
"""
ALIGNED = """
@first = private constant [3 x i8] c"abc", section ".rodata.first"
@second = private constant [3 x i8] c"def", section ".rodata.second", align 256
@both = private constant [2 x ptr] [ptr @first, ptr getelementptr (i8, ptr @second, i64 1)]
define i64 @kernel(i64 %i) {
  %at = getelementptr ptr, ptr @both, i64 %i
  %address = load i64, ptr %at
  ret i64 %address
}
"""
COUNTER = """
@count = internal global i64 0
define i64 @kernel(i64 %step) {
  %before = atomicrmw add ptr @count, i64 %step monotonic
  ret i64 %before
}
"""
UNKNOWN_CALL = """
declare void @no_library_has_this()
define void @kernel() {
  call void @no_library_has_this()
  ret void
}
"""


@attrs.frozen
class Text:
    text: str

    def source(self):
        return self.text


def linked(source):
    return elf.link(compiler.compile_function(source, "kernel", "renamed"), "renamed")


def function_at(address, result=ctypes.c_int64):
    return ctypes.CFUNCTYPE(result, ctypes.c_int64)(address)


def test_a_kernel_finds_its_constants_its_own_functions_and_the_c_library():
    kernel = function_at(linked(CONSTANTS_AND_CALLS), ctypes.c_double)
    expected = [math.hypot(x, y) / 2 for x, y in zip(b"abc", (3, 5, 7))]
    assert [kernel(i) for i in range(3)] == pytest.approx(expected, rel=1e-15)


def test_constants_keep_their_alignment_and_may_point_into_each_other():
    first, inside_second = map(function_at(linked(ALIGNED)), range(2))
    assert (ctypes.string_at(first, 3), ctypes.string_at(inside_second, 2)) == (b"abc", b"ef")
    assert inside_second % 256 == 1


def test_code_cannot_be_written_to():
    address = linked(ALIGNED)
    rows = (line.replace("-", " ", 1).split() for line in Path("/proc/self/maps").read_text().splitlines())
    assert [mode for start, stop, mode, *_ in rows if int(start, 16) <= address < int(stop, 16)] == ["r-xp"]


@pytest.mark.parametrize("source", [COUNTER, UNKNOWN_CALL], ids=["variable", "unknown function"])
def test_what_kernels_never_need_is_declined(source):
    assert linked(source) is None


def test_llvm_links_what_is_declined():
    count = function_at(loader.load([Text(COUNTER)])[0])
    assert [count(2), count(3), count(0)] == [0, 2, 5]
