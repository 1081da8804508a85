/* From a panel's codes to exact sums of products. matmul.h draws the layout. */
#pragma once

#include "matmul.h"
#include "simd.h"

/* Rows that share each load of the weights. Twice as many would fit AVX-512's registers, but the
 * CPU would then no longer scale one group's sums while it multiplies the next. */
enum { TILE = LANES == 16 ? 6 : 4, VECTORS = SIGNED_BYTES ? 4 : 2 };

/* Rows are rounded up to the next count that has a loop of its own, and the extra ones dropped. */
#define FOR_ROWS(rows, most, DO) \
    ((rows) <= 2 || (most) == 2 ? DO(2) : (rows) <= 4 || (most) == 4 ? DO(4) : DO(most))

/* What the inner loops are compiled for. Each is a constant there. */
typedef struct {
    int bits;
    bool has_table;
    /* Whether a block's sums stay in pairs of int16, as `dot_bytes` says. */
    bool is_narrow;
    /* Whether the bytes have been through `unpack_quad` already. */
    bool is_unpacked;
} Coding;

/* Half of a block's products must fit an int16. This is for the formats that have steps. */
INLINE bool has_narrow_blocks(int bits, bool has_table) {
    return SUMS_PAIRS && !has_table && bits != 5;
}

INLINE bool is_narrow(const MatMulJob *job) {
    const PackedMatrix *matrix = &job->matrix;
    if (matrix->has_steps) return has_narrow_blocks(matrix->bits, job->has_table);
    return SUMS_PAIRS && matrix->bits <= 4 &&
           matrix->block_size * job->largest_level <= MAX_NARROW_SUM;
}

/* The byte that `unpack_quad` gives for a level of zero. */
INLINE int zero_byte(const MatMulJob *job) {
    bool is_signed = SIGNED_BYTES && (job->has_table || job->matrix.bits == 8);
    return is_signed ? 0 : -job->lowest_level;
}

/* Whether a level times its step fits a byte, and it pays to multiply them beforehand. */
INLINE bool folds_steps(const MatMulJob *job) {
    return !SUMS_PAIRS && job->matrix.has_steps && job->matrix.bits <= 3 && !job->has_table;
}

INLINE Ints load_table(const MatMulJob *job) {
    return add_to_bytes(repeat_table(job->matrix.table), zero_byte(job));
}

/* Asks for one line of later weights for each line that is used, moving on by `pace` bytes. */
typedef struct {
    const uint8_t *next;
    int64_t pace;
} Prefetcher;

enum { PREFETCH_BYTES = 8192 };

INLINE void prefetch(Prefetcher *prefetcher) {
    prefetch_stream(prefetcher->next);
    prefetcher->next += prefetcher->pace;
}

INLINE void prefetch_bytes(Prefetcher *prefetcher, int64_t count) {
    ROLLED for (int64_t i = 0; i < count; i += CACHE_LINE) prefetch(prefetcher);
}

/* A lone tile streams the weights from memory. Several share the fetching of the next panel, each
 * by its part of the piece's rows. */
INLINE Prefetcher plan_prefetch(const MatMulJob *job, const Piece *piece, int64_t rows_before,
                                int64_t rows) {
    const uint8_t *panel = find_panel(job, piece->expert, piece->panel);
    if (rows == piece->rows && piece->next == panel + job->panel_bytes)
        return (Prefetcher){panel + PREFETCH_BYTES, CACHE_LINE};
    return (Prefetcher){piece->next + job->panel_bytes * rows_before / piece->rows,
                        CEIL_DIV(CACHE_LINE * rows, piece->rows)};
}

/* A null prefetcher is for lanes that were loaded before. */
INLINE void load_lanes(Ints *lanes, const uint8_t *run, int lane, Prefetcher *prefetcher) {
    UNROLLED for (int v = 0; v < VECTORS; v++) {
        if (prefetcher && (lane * VECTORS + v) * sizeof(Ints) % CACHE_LINE == 0)
            prefetch(prefetcher);
        lanes[v] = load_once(run + lane * LANE_STRIDE + v * sizeof(Ints));
    }
}

INLINE int32_t in_each_byte(int value) { return value * 0x01010101u; }

/* Four levels of each column, one to a byte, in the order of the rounded row. */
INLINE Ints unpack_quad(Ints low, Ints high, Ints table, int quad, Coding coding) {
    int bits = coding.bits, low_bits = low_plane_bits(bits);
    if (bits == 8) return SIGNED_BYTES && !coding.is_unpacked ? low ^ in_each_byte(0x80) : low;
    Ints codes = low >> quad * low_bits % 8 & in_each_byte((1 << low_bits) - 1);
    if (bits > low_bits) {
        int shift = quad * (bits - low_bits) % 8 - low_bits;
        high = shift < 0 ? (Ints)((Words)high << -shift) : high >> shift;
        codes |= high & in_each_byte((1 << bits) - (1 << low_bits));
    }
    return coding.has_table ? look_up_bytes(table, codes) : codes;
}

/* Reads a run's quads in order, from the one that is `first`. */
typedef struct {
    const uint8_t *run;
    Ints table, low[VECTORS], high[VECTORS];
    int first;
} RunReader;

INLINE void read_quad(Ints *weights, RunReader *reader, int quad, Prefetcher *prefetcher,
                      Coding coding) {
    int bits = coding.bits, low_bits = low_plane_bits(bits);
    bool is_new_low = quad * low_bits % 8 == 0, is_new_high = quad * (bits - low_bits) % 8 == 0;
    if (bits > low_bits && (is_new_high || quad == reader->first))
        load_lanes(reader->high, reader->run, high_lane(bits, quad),
                   is_new_high ? prefetcher : NULL);
    if (is_new_low)
        load_lanes(reader->low, reader->run, low_lane(bits, quad), prefetcher);
    UNROLLED for (int v = 0; v < VECTORS; v++)
        weights[v] = unpack_quad(reader->low[v], reader->high[v], reader->table, quad, coding);
}

/* Adds one quad of each column times each row's four values at x. */
INLINE void add_quad(Ints sums[][VECTORS], const Ints *weights, const int8_t *x, int rows,
                     bool is_narrow) {
    UNROLLED for (int r = 0; r < rows; r++) {
        Ints values = splat_int(AT(Lane, x + r * STRIP));
        UNROLLED for (int v = 0; v < VECTORS; v++)
            sums[r][v] = dot_bytes(sums[r][v], weights[v], values, is_narrow);
    }
}

#ifdef BUILD_smmla
/* Likewise for two quads, and two rows at a time. */
INLINE void add_quads(Ints sums[][VECTORS], Ints weights[2][VECTORS], const int8_t *x, int rows) {
    UNROLLED for (int r = 0; r < rows; r += 2)
        UNROLLED for (int v = 0; v < VECTORS; v++)
            dot_squares(&sums[r][v], &sums[r + 1][v], weights[0][v], weights[1][v], x + r * STRIP,
                        x + (r + 1) * STRIP);
}
#endif

/* Into the order in which `add_run` keeps sums, or back. */
INLINE void reorder_sums(Ints sums[][VECTORS], int rows) {
#ifdef BUILD_smmla
    UNROLLED for (int r = 0; r + 1 < rows; r += 2)
        UNROLLED for (int v = 0; v < VECTORS; v++) swap_squares(&sums[r][v], &sums[r + 1][v]);
#endif
}

/* A tile's rounded rows, and the codes of some columns of a panel, from the same depth on. */
typedef struct {
    const int8_t *x;
    const uint8_t *codes;
    Ints table;
} Operands;

/* Adds `count` products, from the `first` of the run that begins at `start`. */
INLINE void add_run(Ints sums[][VECTORS], const Operands *operands, int64_t start, int first,
                    int count, Prefetcher *prefetcher, int rows, Coding coding) {
    RunReader reader = {
        .run = operands->codes + start * (PANEL * coding.bits / 8),
        .table = operands->table,
        .first = first / 4,
    };
    const int8_t *x = operands->x + start * TILE;
    Ints weights[2][VECTORS];
    UNROLLED for (int quad = first / 4; quad < (first + count) / 4; quad++) {
        read_quad(weights[quad % 2], &reader, quad, prefetcher, coding);
        const int8_t *values = x + quad / 4 * TILE * STRIP + quad % 4 * 4;
#ifdef BUILD_smmla
        if (rows > 1) {
            if (quad % 2) add_quads(sums, weights, values - 4, rows);
            continue;
        }
#endif
        add_quad(sums, weights[quad % 2], values, rows, coding.is_narrow);
    }
}

INLINE Floats read_scales(const uint8_t *scales, int64_t scale_bytes, int column) {
    return scale_bytes == 2 ? from_halves(AT(Shorts, scales + 2 * column))
                            : AT(Floats, scales + 4 * column);
}

/* A row's sums for a panel's columns. */
typedef float Totals[PANEL];

/* A tile's for one group, and the floats that begin the panel's span. */
typedef struct {
    const GroupScale *rows;
    const uint8_t *columns;
    int64_t column_bytes;
} Scales;

typedef enum { ONLY_BY_ROW, BY_COLUMN, WITH_ZERO_POINTS, OF_MINIMUMS } Scaling;

INLINE void add_scaled(Totals *totals, Ints sums[][VECTORS], Scales scales, int column, int rows,
                       Scaling scaling) {
    UNROLLED for (int v = 0; v < VECTORS; v++, column += LANES) {
        Floats first, second;
        if (scaling == BY_COLUMN || scaling == WITH_ZERO_POINTS)
            first = read_scales(scales.columns, scales.column_bytes, column);
        if (scaling == WITH_ZERO_POINTS || scaling == OF_MINIMUMS)
            second = -read_scales(scales.columns, scales.column_bytes, PANEL + column);
        UNROLLED for (int r = 0; r < rows; r++) {
            float *total = &totals[r][column];
            Floats sum = CONVERT(sums[r][v], Floats);
            if (scaling == WITH_ZERO_POINTS) sum = fused(second, splat(scales.rows[r].sum), sum);
            if (scaling != ONLY_BY_ROW) sum *= scaling == OF_MINIMUMS ? second : first;
            AT(Floats, total) = fused(sum, splat(scales.rows[r].scale), AT(Floats, total));
        }
    }
}

/* The most rows that `sum_superblocks` takes. It unpacks the panel once for them all. */
enum { MANY_ROWS = 192 };

void THIS_BUILD(sum_superblocks)(Totals *totals, const MatMulJob *job, const Piece *piece,
                                 int64_t rows_before, int64_t rows);

/* The same for 4-bit codes with no table. */
void THIS_BUILD(sum_by_winograd)(Totals *totals, const MatMulJob *job, const Piece *piece,
                                 int64_t rows_before, int64_t rows);

/* The same for any format, of rows that `regroup_row` has copied to `job->amx`. */
void THIS_BUILD(sum_on_amx)(Totals *totals, const MatMulJob *job, const Piece *piece,
                            int64_t rows_before, int64_t rows);
void THIS_BUILD(regroup_row)(const MatMulJob *job, int64_t row, const int8_t *strips,
                             const GroupScale *scales);
