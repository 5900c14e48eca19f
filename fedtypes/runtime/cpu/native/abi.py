"""The layouts in memory on which Python and the scalar kernels agree. Every word is an int64."""

from fedtypes.runtime.reduction_tree import MAX_BLOCKS

# An instruction is four words: its code, and three of registers or addresses in the code.
ADD, MUL, FLOORDIV, MIN, MAX = range(5)  # destination, left, right
LOAD = 5  # destination, pointer, the index of the word
JUMP_UNLESS_LESS = 6  # address, left, right
CALL = 7  # destination, kernel, the number of operands, which follow
CALL_SHARED = 8  # The same, for a kernel that a thread group splits.
HOST = 9  # Returns to Python.

# The first registers: the program counter, the clock's function and result, and the addresses of the
# profile's counters and of the thread group's slots, each of which is 0 if there is none.
PC, CLOCK, CLOCK_OUT, TIMES, GROUP = range(5)
# Forked threads each run the code with a copy of the registers, in which PART and MICROBATCH are set.
INTERPRETER, CODE, COPIES, COPY_BYTES, PART, MICROBATCH, FIRST_FREE = range(5, 12)
PAUSED, STOPPED, OVERFLOWED = range(3)  # Why the interpreter returned.
SLICE_NS = 50_000_000  # It pauses this often, so that Python can see Ctrl-C.

# A sequence's descriptor. For a table there follow, for each column: its pointer, the bytes in a row, the
# rank of a row and its sizes. An element is, for each column, a pointer and the sizes.
# A table's ROWS and OFFSETS point at its row indices and batch boundaries, or are 0 if those are regular.
# Any other sequence is LISTED: that points at the WIDTH words of each element.
# A sequence too long to describe at once has a TOKEN, with which Python puts its next page there.
# One that differs from epoch to epoch has a number in VARIES, with which Python describes another epoch.
TOKEN, VARIES, HAS_MORE, LENGTH, SCRATCH, LISTED, WIDTH = range(7)
ROWS, OFFSETS, BATCH, ROW_COUNT, COLUMN_COUNT, COLUMNS = range(7, 13)
ALIGNMENT = 64

# The schedule that all devices of a stage share, followed by four arrays with a word for each block.
# After an error, no block that starts beyond the client LAST_WANTED is begun.
NEXT_TURN, BLOCKS, BLOCK_SIZE, START, STOP, LAST_WANTED, RESULT = range(7)
# Those arrays: the accumulators that wait for a sibling, whether each accumulator is in use, the order in
# which blocks are claimed, and each accumulator's address.
PARKED, TAKEN, ORDER, ADDRESSES = (8 + i * MAX_BLOCKS for i in range(4))
SCHEDULE_WORDS = ADDRESSES + MAX_BLOCKS

# A device's cursor: the FIRST client of its block, its OWN accumulator and the OTHER one to merge with it,
# its place in the reduction tree, and the table that has a row of words for each client that it has fetched.
FIRST, OWN, OTHER, NODE, LEVEL, TABLE, TABLE_START, TABLE_STOP, CURSOR_WORDS = range(9)

# A thread group's task slots: one cache line that says what to run, and one for each worker's state.
GROUP_SIZE, TASK_PARTS, TASK_KERNEL, TASK_REGISTERS, TASK_OPERANDS = range(5)
LINE = 16  # The words in a cache line, where those are longest.
IDLE, POSTED, CLAIMED, DISMISSED = range(4)
