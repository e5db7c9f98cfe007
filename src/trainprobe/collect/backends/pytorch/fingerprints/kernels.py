"""The fingerprint as two Triton kernels. The first reads the tensor once, and hashes its weights in registers.

The matrix is cut into bands of rows and of columns, each a whole number of tiles and of the marginals' cells. A program
takes one band of columns and several of rows. It walks down a column of tiles with a sum for each of a tile's elements,
so threads seldom exchange values. Nothing is added atomically, so the same tensor gives the same bits.
The products stay off the matrix unit, whose sums are truncated.
"""

import triton
import triton.language as tl

from trainprobe.numerics import fingerprint, marginals, onebit

# A kernel may read only such globals.
ROWS, COLUMNS = (tl.constexpr(fingerprint.first_counter(stream)) for stream in (fingerprint.ROWS, fingerprint.COLUMNS))
INTEGERS = tl.constexpr(fingerprint.first_counter(fingerprint.INTEGER_STREAMS) - fingerprint.first_counter(0))
GOLDEN, LAST_SHIFT = tl.constexpr(fingerprint.GOLDEN), tl.constexpr(fingerprint.LAST_SHIFT)
SHIFT_1, MULTIPLIER_1, SHIFT_2, MULTIPLIER_2 = (tl.constexpr(n) for pair in fingerprint.MIXING for n in pair)
MIDDLE_LEVEL, LEVEL = tl.constexpr(fingerprint.MIDDLE_LEVEL), tl.constexpr(fingerprint.LEVEL)
SPREAD, ONE_BIT = tl.constexpr(marginals.SPREAD), tl.constexpr(onebit.MULTIPLIER)
# Squares are also summed of the values times this, and over it, for magnitudes whose own squares leave float32.
FAR = tl.constexpr(2.0**80)
# A program's results: the sketch, then these, then the digest as 8 bytes, whose sums float32 holds exactly.
ABSMAX, SQUARES, SQUARES_OF_LARGE, SQUARES_OF_SMALL, NANS, INFS, SPECIAL, PATTERN = map(tl.constexpr, range(64, 72))
DIGEST, RESULTS = tl.constexpr(72), tl.constexpr(80)


@triton.jit
def _hashed(indices, first: tl.constexpr):
    mixed = (indices.to(tl.uint64) + first) * GOLDEN
    mixed = (mixed ^ (mixed >> SHIFT_1)) * MULTIPLIER_1
    mixed = (mixed ^ (mixed >> SHIFT_2)) * MULTIPLIER_2
    return mixed ^ (mixed >> LAST_SHIFT)


@triton.jit
def _weight(words, shift):
    return (((words >> shift).to(tl.int32) & 255).to(tl.float32) - MIDDLE_LEVEL) * LEVEL


@triton.jit
def _marginal_weight(words):
    first = _weight(words, 0)
    return (first + tl.where(first < 0, -1.0, 1.0)) * (1 / SPREAD)


@triton.jit
def _word_weight(indices, first: tl.constexpr):
    """As `fingerprint.word_weights`."""
    pairs = _hashed(indices >> 1, first + INTEGERS)
    return (pairs >> ((indices & 1) * 32).to(tl.uint64)).to(tl.int32) | 1


@triton.jit
def _integer_weight(indices, first: tl.constexpr):
    return (_hashed(indices, first + INTEGERS) | 1).to(tl.int64)


@triton.jit
def _digest_terms(tile, rows, columns):
    """Each element's part of the digest."""
    if tile.dtype.is_int():
        terms = tile.to(tl.int64) * _integer_weight(columns, COLUMNS) * _integer_weight(rows, ROWS)
    elif tile.dtype.is_fp32():
        bits = tile.to(tl.int32, bitcast=True)
        low, high = _word_weight(2 * columns, COLUMNS), _word_weight(2 * columns + 1, COLUMNS)
        terms = (((bits << 16) >> 16) * low + (bits >> 16) * high) * _word_weight(rows, ROWS)
    else:
        terms = tile.to(tl.int16, bitcast=True).to(tl.int32) * _word_weight(columns, COLUMNS) * _word_weight(rows, ROWS)
    return terms


@triton.jit
def _as_float32(tile):
    if tile.dtype.is_bf16():  # by its bits, which needs no support for the type
        values = (tile.to(tl.int16, bitcast=True).to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        values = tile.to(tl.float32)
    return values


@triton.jit
def _sketch_row(sums, right, number: tl.constexpr):
    """The sketch with only that row filled, from the sums of the elements times their rows' weights of that number."""
    row = tl.sum(tl.sum(sums, 0)[:, None] * right, 0)
    return tl.where(tl.arange(0, 8)[:, None] == number, row[None, :], 0.0)


@triton.jit
def _starts(rows, length_1, length_2, stride_0, stride_1, stride_2, HAS_AXES: tl.constexpr):
    if HAS_AXES:
        outer = rows // length_2
        starts = outer // length_1 * stride_0 + outer % length_1 * stride_1 + rows % length_2 * stride_2
    else:
        starts = rows * stride_2
    return starts


@triton.jit(do_not_specialize=["height", "length_1", "length_2", "band_shift", "row_bands", "group_height"])
def read_tiles(
    tensor,
    work,
    height,
    width,
    length_1,
    length_2,
    stride_0,
    stride_1,
    stride_2,
    column_stride,
    band_shift,
    band_width,
    row_bands,
    group_height,
    HAS_AXES: tl.constexpr,
    limit,
    TILE_HEIGHT: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
):
    """Rows may lie along three axes. `work` gets each program's results and columns, and each band's rows."""
    column_band, column_bands = tl.program_id(0), tl.num_programs(0)
    group, groups = tl.program_id(1), tl.num_programs(1)
    down, across, eight = tl.arange(0, TILE_HEIGHT), tl.arange(0, TILE_WIDTH), tl.arange(0, 8)
    all_columns = work + groups * column_bands * RESULTS
    own_rows = all_columns + groups * column_bands * TILE_WIDTH + 2 * column_band * row_bands * TILE_HEIGHT + down
    first_row, first_column = group.to(tl.int64) * group_height, column_band.to(tl.int64) * band_width
    last_row = tl.minimum(first_row + group_height, height)

    zeros, sketch = tl.zeros([TILE_HEIGHT, TILE_WIDTH], tl.float32), tl.zeros([8, 8], tl.float32)
    squares = tl.zeros([TILE_HEIGHT], tl.float32)
    absmax, of_large, of_small, column_sums, pattern = zeros, zeros, zeros, zeros, zeros
    nans, infs, special = zeros, zeros, zeros
    digest = zeros.to(tl.int64) if tensor.dtype.element_ty.is_int() else zeros.to(tl.int32)

    column = first_column
    while column < tl.minimum(first_column + band_width, width):  # the interpreter's `for` takes only constants
        columns = (tl.multiple_of(column, TILE_WIDTH) + across)[None, :]
        column_words, is_inside = _hashed(columns, COLUMNS), columns < width
        tops, rows = tensor + columns * column_stride, first_row + down[:, None]
        starts = _starts(rows, length_1, length_2, stride_0, stride_1, stride_2, HAS_AXES)
        ahead = tl.load(tops + starts, is_inside & (rows < last_row), other=0)
        by_0, by_1, by_2, by_3, by_4, by_5, by_6, by_7 = zeros, zeros, zeros, zeros, zeros, zeros, zeros, zeros
        marks, row_sums, row_squares = zeros, zeros, zeros
        row = first_row
        while row < last_row:
            tile, rows = ahead, row + down[:, None]
            # The next tile is on its way while this one is worked on.
            starts = _starts(rows + TILE_HEIGHT, length_1, length_2, stride_0, stride_1, stride_2, HAS_AXES)
            ahead = tl.load(tops + starts, is_inside & (rows + TILE_HEIGHT < last_row), other=0)
            words = _hashed(rows, ROWS)
            digest += _digest_terms(tile, rows, columns)
            values = _as_float32(tile)
            sizes = tl.abs(values)
            if tile.dtype.is_int():
                values = tl.where(sizes <= 1, values, (tile.to(tl.int64) * ONE_BIT < 0).to(tl.float32))
            else:
                is_special = tl.where(sizes < limit, 0.0, 1.0)
                nans += tl.where(sizes != sizes, 1.0, 0.0)
                infs += tl.where(sizes == float("inf"), 1.0, 0.0)
                special += is_special
                marks += is_special * _weight(words, 0)
                values = tl.where(sizes < limit, values, 0.0)
                sizes, large, small = tl.abs(values), values * (1 / FAR), values * FAR
                of_large += large * large
                of_small += small * small
            absmax = tl.maximum(absmax, sizes)
            row_squares += values * values
            row_sums += values * _marginal_weight(column_words)
            column_sums += values * _marginal_weight(words)
            by_0 += values * _weight(words, 0)
            by_1 += values * _weight(words, 8)
            by_2 += values * _weight(words, 16)
            by_3 += values * _weight(words, 24)
            by_4 += values * _weight(words, 32)
            by_5 += values * _weight(words, 40)
            by_6 += values * _weight(words, 48)
            by_7 += values * _weight(words, 56)
            band = row >> band_shift
            row += TILE_HEIGHT
            if (row >> band_shift != band) | (row >= last_row):
                of_band, has_earlier = own_rows + band * TILE_HEIGHT, column + down >= first_column + TILE_WIDTH
                squares_of_band, band_squares = of_band + row_bands * TILE_HEIGHT, tl.sum(row_squares, 1)
                tl.store(of_band, tl.load(of_band, has_earlier, other=0.0) + tl.sum(row_sums, 1))
                tl.store(squares_of_band, tl.load(squares_of_band, has_earlier, other=0.0) + band_squares)
                squares += band_squares
                row_sums, row_squares = zeros, zeros
        tl.debug_barrier()  # the next column of tiles reads what this one has stored
        right = _weight(_hashed(column + across, COLUMNS)[:, None], (8 * eight[None, :]).to(tl.uint64))
        sketch += _sketch_row(by_0, right, 0) + _sketch_row(by_1, right, 1) + _sketch_row(by_2, right, 2)
        sketch += _sketch_row(by_3, right, 3) + _sketch_row(by_4, right, 4) + _sketch_row(by_5, right, 5)
        sketch += _sketch_row(by_6, right, 6) + _sketch_row(by_7, right, 7)
        pattern += marks * _weight(column_words, 0)
        column += TILE_WIDTH

    program = group * column_bands + column_band
    tl.store(all_columns + program * TILE_WIDTH + across, tl.sum(column_sums, 0))
    own = work + program * RESULTS
    tl.store(own + 8 * eight[:, None] + eight[None, :], sketch)
    tl.store(own + ABSMAX, tl.max(absmax))
    tl.store(own + SQUARES, tl.sum(squares))
    tl.store(own + SQUARES_OF_LARGE, tl.sum(of_large))
    tl.store(own + SQUARES_OF_SMALL, tl.sum(of_small))
    tl.store(own + NANS, tl.sum(nans))
    tl.store(own + INFS, tl.sum(infs))
    tl.store(own + SPECIAL, tl.sum(special))
    tl.store(own + PATTERN, tl.sum(pattern))
    tl.store(own + DIGEST + eight, ((tl.sum(digest.to(tl.int64)) >> (8 * eight).to(tl.int64)) & 255).to(tl.float32))


@triton.jit
def _reduced(first, count, stride, run, IS_MAX: tl.constexpr):
    """Over `count` runs of `run` numbers, which begin `stride` apart."""
    total = tl.zeros([1024], tl.float32)
    start = count * 0
    while start < count * run:
        places = start + tl.arange(0, 1024)
        values = tl.load(first + places // run * stride + places % run, places < count * run, other=0.0)
        total = tl.maximum(total, values) if IS_MAX else total + values
        start += 1024
    return tl.max(total, 0) if IS_MAX else tl.sum(total, 0)


@triton.jit(
    do_not_specialize=["column_bands", "groups", "row_bands", "row_cells", "column_cells", "row_run", "column_run"]
)
def add_up(
    work,
    out,
    column_bands,
    groups,
    row_bands,
    row_cells,
    column_cells,
    row_run,
    column_run,
    TILE_HEIGHT: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
):
    """Program n gives result n, and cell n of each marginal. A run is the part of a tile's side that a cell covers."""
    n, programs = tl.program_id(0), groups * column_bands
    all_columns = work + programs * RESULTS
    all_rows, rows = all_columns + programs * TILE_WIDTH, row_bands * TILE_HEIGHT
    if n == ABSMAX:
        tl.store(out + n, _reduced(work + n, programs, RESULTS, 1, True))
    elif n < RESULTS:
        tl.store(out + n, _reduced(work + n, programs, RESULTS, 1, False))
    if n < row_cells:
        own_rows = all_rows + n * row_run
        tl.store(out + RESULTS + n, _reduced(own_rows, column_bands, 2 * rows, row_run, False))
        row_squares = _reduced(own_rows + rows, column_bands, 2 * rows, row_run, False)
        tl.store(out + RESULTS + row_cells + n, tl.sqrt(row_squares))
    if n < column_cells:
        total = _reduced(all_columns + n * column_run, groups, column_bands * TILE_WIDTH, column_run, False)
        tl.store(out + RESULTS + 2 * row_cells + n, total)
