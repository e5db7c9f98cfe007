"""The fingerprint as two Triton kernels. The first reads the tensor once, and hashes its weights in registers.

The matrix is cut into bands of rows and of columns, each a whole number of tiles and of the marginals' cells. A program
takes one band of columns and several of rows. Nothing is added atomically, so the same tensor gives the same bits.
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
def _digest_of_rows(tile, columns):
    """Each row's part of the digest, before the row's own weight."""
    if tile.dtype.is_int():
        weights = (_hashed(columns, COLUMNS + INTEGERS) | 1).to(tl.int64)
        sums = tl.sum(tile.to(tl.int64) * weights[None, :], 1)
    elif tile.dtype.primitive_bitwidth == 16:
        words = tile.to(tl.int16, bitcast=True).to(tl.int32)
        sums = tl.sum(words * _word_weight(columns, COLUMNS)[None, :], 1).to(tl.int64)
    else:
        bits = tile.to(tl.int32, bitcast=True)
        low, high = _word_weight(2 * columns, COLUMNS), _word_weight(2 * columns + 1, COLUMNS)
        sums = tl.sum(((bits << 16) >> 16) * low[None, :] + (bits >> 16) * high[None, :], 1).to(tl.int64)
    return sums


@triton.jit
def _as_float32(tile):
    if tile.dtype.is_bf16():  # by its bits, which needs no support for the type
        values = (tile.to(tl.int16, bitcast=True).to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        values = tile.to(tl.float32)
    return values


@triton.jit(do_not_specialize=["height", "length_1", "length_2", "band_height", "row_bands"])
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
    band_height,
    band_width,
    row_bands,
    limit,
    TILE_HEIGHT: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
):
    """The rows are numbered over three axes. `work` gets each program's results and columns, and each band's rows."""
    column_band, column_bands = tl.program_id(0), tl.num_programs(0)
    group, groups = tl.program_id(1), tl.num_programs(1)
    down, across, eight = tl.arange(0, TILE_HEIGHT), tl.arange(0, TILE_WIDTH), tl.arange(0, 8)
    all_columns = work + groups * column_bands * RESULTS
    all_rows = all_columns + groups * column_bands * TILE_WIDTH

    sketch = tl.zeros([TILE_HEIGHT, 8, 8], tl.float32)
    column_sums = tl.zeros([TILE_WIDTH], tl.float32)
    absmax = tl.zeros([TILE_HEIGHT], tl.float32)
    squares, of_large, of_small, pattern = absmax, absmax, absmax, absmax
    nans = tl.zeros([TILE_HEIGHT], tl.int32)
    infs, special_count = nans, nans
    digest = tl.zeros([TILE_HEIGHT], tl.int64)

    first_column = column_band.to(tl.int64) * band_width
    band = group
    while band < row_bands:  # the interpreter takes only constants as the bounds of a `for`
        row_sums = tl.zeros([TILE_HEIGHT], tl.float32)
        row_squares = row_sums
        row = band.to(tl.int64) * band_height
        last_row = tl.minimum(row + band_height, height)
        while row < last_row:
            rows = row + down
            outer = rows // length_2
            starts = outer // length_1 * stride_0 + outer % length_1 * stride_1 + rows % length_2 * stride_2
            row_words = _hashed(rows, ROWS)
            products = tl.zeros([TILE_HEIGHT, 8], tl.float32)
            row_digests = tl.zeros([TILE_HEIGHT], tl.int64)
            column = first_column
            while column < tl.minimum(first_column + band_width, width):
                columns = tl.multiple_of(column, TILE_WIDTH) + across
                is_inside = (rows < height)[:, None] & (columns < width)[None, :]
                tile = tl.load(tensor + starts[:, None] + columns[None, :] * column_stride, is_inside, other=0)
                column_words = _hashed(columns, COLUMNS)
                row_digests += _digest_of_rows(tile, columns)
                values = _as_float32(tile)
                sizes = tl.abs(values)
                if tile.dtype.is_int():
                    wide = tile.to(tl.int64)
                    values = tl.where(sizes <= 1, values, (wide * ONE_BIT < 0).to(tl.float32))
                else:
                    is_ordinary = sizes < limit
                    if tl.min(is_ordinary.to(tl.int32)) == 0:
                        nans += tl.sum((sizes != sizes).to(tl.int32), 1)
                        infs += tl.sum((sizes == float("inf")).to(tl.int32), 1)
                        special_count += tl.sum(tl.where(is_ordinary, 0, 1), 1)
                        marks = tl.where(is_ordinary, 0.0, _weight(column_words, 0)[None, :])
                        pattern += tl.sum(marks, 1) * _weight(row_words, 0)
                    values = tl.where(is_ordinary, values, 0.0)
                    sizes = tl.abs(values)
                    large, small = values * (1 / FAR), values * FAR
                    of_large += tl.sum(large * large, 1)
                    of_small += tl.sum(small * small, 1)
                absmax = tl.maximum(absmax, tl.max(sizes, 1))
                row_squares += tl.sum(values * values, 1)
                row_sums += tl.sum(values * _marginal_weight(column_words)[None, :], 1)
                column_sums += tl.sum(values * _marginal_weight(row_words)[:, None], 0)
                for k in tl.static_range(8):
                    product = tl.sum(values * _weight(column_words, 8 * k)[None, :], 1)
                    products += tl.where(eight[None, :] == k, product[:, None], 0.0)
                column += TILE_WIDTH
            left = _weight(row_words[:, None], (8 * eight[None, :]).to(tl.uint64))
            sketch += left[:, :, None] * products[:, None, :]
            if tensor.dtype.element_ty.is_int():
                digest += row_digests * (_hashed(rows, ROWS + INTEGERS) | 1).to(tl.int64)
            else:
                digest += row_digests * _word_weight(rows, ROWS).to(tl.int64)
            row += TILE_HEIGHT
        own_rows = all_rows + (2 * column_band * row_bands + band) * TILE_HEIGHT + down
        tl.store(own_rows, row_sums)
        tl.store(own_rows + row_bands * TILE_HEIGHT, row_squares)
        squares += row_squares
        band += groups

    program = group * column_bands + column_band
    tl.store(all_columns + program * TILE_WIDTH + across, column_sums)
    own = work + program * RESULTS
    tl.store(own + 8 * eight[:, None] + eight[None, :], tl.sum(sketch, 0))
    tl.store(own + ABSMAX, tl.max(absmax, 0))
    tl.store(own + SQUARES, tl.sum(squares, 0))
    tl.store(own + SQUARES_OF_LARGE, tl.sum(of_large, 0))
    tl.store(own + SQUARES_OF_SMALL, tl.sum(of_small, 0))
    tl.store(own + NANS, tl.sum(nans, 0).to(tl.float32))
    tl.store(own + INFS, tl.sum(infs, 0).to(tl.float32))
    tl.store(own + SPECIAL, tl.sum(special_count, 0).to(tl.float32))
    tl.store(own + PATTERN, tl.sum(pattern, 0))
    tl.store(own + DIGEST + eight, ((tl.sum(digest, 0) >> (8 * eight).to(tl.int64)) & 255).to(tl.float32))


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
