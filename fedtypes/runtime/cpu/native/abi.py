"""The layouts in memory on which Python and the scalar kernels agree. Every word is an int64."""

from fedtypes.runtime.reduction_tree import MAX_BLOCKS

# An instruction is four words: its code, and three of registers or addresses in the code.
ADD, MUL, FLOORDIV, MIN, MAX = range(5)  # destination, left, right
LOAD = 5  # destination, pointer, the index of the word
JUMP_UNLESS_LESS = 6  # address, left, right
CALL = 7  # destination, kernel, the number of operands, which follow
CALL_SHARED = 8  # The same, for a kernel that a thread group splits.
HOST = 9  # Returns to Python.

# The first registers.
PC, CLOCK, CLOCK_OUT, TIMES, GROUP = range(5)
# Forked threads each run the code with a copy of the registers, in which PART and MICROBATCH are set.
INTERPRETER, CODE, COPIES, COPY_BYTES, PART, MICROBATCH, FIRST_FREE = range(5, 12)
PAUSED, STOPPED, OVERFLOWED = range(3)  # Why the interpreter returned.
SLICE_NS = 50_000_000  # It pauses this often, so that Python can see Ctrl-C.

# A sequence's descriptor. For a table there follow, for each column: its pointer, the bytes in a row, the
# rank of a row and its sizes. An element is, for each column, a pointer and the sizes.
# A sequence too long to describe at once has a TOKEN, with which Python puts its next page there.
# One that differs from epoch to epoch has a number in VARIES, with which Python describes another epoch.
TOKEN, VARIES, HAS_MORE, LENGTH, SCRATCH, LISTED, WIDTH = range(7)
ROWS, OFFSETS, BATCH, ROW_COUNT, COLUMN_COUNT, COLUMNS = range(7, 13)
ALIGNMENT = 64

# The schedule that all devices of a stage share, followed by four arrays with a word for each block.
NEXT_TURN, BLOCKS, BLOCK_SIZE, START, STOP, LAST_WANTED, RESULT = range(7)
PARKED, TAKEN, ORDER, ADDRESSES = (8 + i * MAX_BLOCKS for i in range(4))
SCHEDULE_WORDS = ADDRESSES + MAX_BLOCKS

# A device's own place in that schedule, and in the rows of words that describe its clients.
FIRST, COUNT, OWN, OTHER, NODE, LEVEL, TABLE, TABLE_START, TABLE_STOP, CURSOR_WORDS = range(10)

# A thread group's task slots: one cache line that says what to run, and one for each worker's state.
GROUP_SIZE, TASK_PARTS, TASK_KERNEL, TASK_REGISTERS, TASK_OPERANDS = range(5)
LINE = 16
IDLE, POSTED, CLAIMED, DISMISSED = range(4)
