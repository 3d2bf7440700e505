"""The one table of CPU costs. Times are in vector multiply-adds, unless a line names another unit.

They are round figures for recent x86 and ARM cores. They rank the analytic choices, and tuning does the rest.
"""

# Moving one vector.
L2_LOAD = 2.5  # A load from L1 costs 1.
SHUFFLED_LOAD = 1.5  # For each vector that a strided load covers.
LANE_MOVE = 2  # For each lane of a gather or a scatter.
STORE = 2
TRANSPOSED_STORE = 8
COPY = 3  # Into a panel or a staged operand.
TRANSPOSED_COPY = 6
SCALARS_FROM = {"L1": 1, "L2": 3, "L3": 6}  # The smaller operand of a GEMV, which each column reads again.
WEIGHTS_FROM = {"L2": 0, "L3": 5, "memory": 10}  # For each cache line.
WINOGRAD_TRANSFORM, WINOGRAD_SPILL, WINOGRAD_WEIGHTS = 6, 10, 8  # The second is added beyond L2.
BALANCING, FAST_TERM = 8, 4  # For each vector of a row, and again for each of a scheme's sums.

# Overheads.
LOAD_ISSUE = 0.1  # What a load still costs when it hides behind arithmetic.
LOOP_STEP = 0.5
TILE_ROW = 4  # Finding a row's addresses.
BALANCED_ROW = 120  # Finding a row's scale.
PAIRED_PRODUCT = 0.72  # Two multiply-adds do the work of three, but not every slot is filled.
SPLIT_STEP = 1.5  # Four bytes a lane without VNNI, with the usual share of further steps, over two words.
FOLD = 8  # Combining the lanes of one vector.
FOLDED_ROW, FOLDED_TILE = 12, 10  # Storing a row of folded sums, and starting a tile of them.
STREAMED_LOAD, STREAMED_ROW = 3.5, 1.5  # Interleaving a vector of integers, and adding it to a row in memory.
MATH = 10  # A function such as exp.
COSTLY_ELEMENT = 4  # One with a division or a function in it, in cheap elements.

# What the hardware keeps in flight.
FMA_CHAINS = 8  # Independent sums that keep two FMA units busy.
SCAN_CHAINS = 4  # The same for scalar additions.
STREAMS = 8  # Rows that the hardware prefetchers follow at once.
LARGEST_SHUFFLED_STRIDE = 4  # Beyond this, loading each lane is quicker than loading all and picking.

# The first cache, in bytes.
LINE_BYTES = 64
ALIASING_BYTES = 1024  # Rows that lie a multiple of this apart share few sets.
WAY_BYTES, WAYS = 4096, 6  # Rows that lie whole ways apart share one set, of which so many ways are free.

# The work that repays waking the thread pool.
PARALLEL_PRODUCTS = 200_000
PARALLEL_COPIES = 16384
PARALLEL_ELEMENTS = 2**15
