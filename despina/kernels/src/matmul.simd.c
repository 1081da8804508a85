/* Quantised matrix products. Each row is rounded alone, sums within a group are exact integers,
 * and groups are added in order, so a row's result is the same in any batch. */
#include "activation.h"

/* Rows that share each load of the weights: two vectors of sums each fill the registers. */
enum { TILE = LANES == 16 ? 12 : 4, VECTORS = 2 };

/* Preparing a row */

static void rotate(float *values, int64_t count) {
    enum { COUNT = HADAMARD_SIZE / LANES };
    for (float *run = values; run < values + count; run += HADAMARD_SIZE) {
        Floats x[COUNT];
        UNROLLED for (int i = 0; i < COUNT; i++) x[i] = AT(Floats, run + i * LANES);
        UNROLLED for (int distance = 1; distance < LANES; distance *= 2) {
            Floats signs = choose((lane_numbers() & distance) == 0, splat(1), splat(-1));
            UNROLLED for (int i = 0; i < COUNT; i++)
                x[i] = fused(x[i], signs, swap_lanes(x[i], distance));
        }
        UNROLLED for (int distance = 1; distance < COUNT; distance *= 2)
            UNROLLED for (int i = 0; i < COUNT; i++) {
                if (i & distance) continue;
                Floats other = x[i | distance];
                x[i | distance] = x[i] - other;
                x[i] += other;
            }
        UNROLLED for (int i = 0; i < COUNT; i++) AT(Floats, run + i * LANES) = x[i] * 0.125f;
    }
}

static void prepare_row(const MatMulJob *job, int64_t row, float *restrict x) {
    int64_t depth = job->matrix.depth, start = row * depth;
    const float *input = job->input + start;
    if (job->skip)
        for (int64_t i = 0; i < depth; i++)
            job->sum[start + i] = x[i] = input[i] + job->skip[start + i];
    else
        memcpy(x, input, depth * sizeof(float));
    for (int64_t i = depth; i < job->padded_depth; i++) x[i] = 0;
    if (job->norm) {
        float mean = sum_of_squares(x, job->padded_depth) / depth;
        float factor = 1 / sqrtf(mean + job->epsilon);
        for (int64_t i = 0; i < depth; i++) x[i] = x[i] * factor * job->norm[i];
    }
    if (job->matrix.rotate) rotate(x, depth);
}

/* A lane of 4-bit weights has the even values in its low nibbles and the odd ones in its high. */
INLINE void match_nibbles(int8_t *strip) {
    for (int i = 0; i < STRIP; i += 8) {
        uint64_t bytes, moved;
        memcpy(&bytes, strip + i, 8);
        moved = (bytes ^ bytes >> 8) & 0x0000ff000000ff00;
        bytes ^= moved | moved << 8;
        moved = (bytes ^ bytes >> 16) & 0x00000000ffff0000;
        bytes ^= moved | moved << 16;
        memcpy(strip + i, &bytes, 8);
    }
}

/* What becomes 127. If two neighbours add up to at most 128 too, then their products with any two
 * weights fit an int16. That costs less than half a bit, where halving the range costs a whole. */
INLINE float find_peak(const float *x, int64_t count, int64_t bits) {
    Floats peaks = splat(1e-30f);
    for (int64_t i = 0; i < count; i += LANES) {
        Floats values = AT(Floats, x + i);
        peaks = larger(peaks, absolute(values));
        if (SUMS_PAIRS && bits == 8)
            peaks = larger(peaks, absolute(values + swap_lanes(values, 1)));
    }
    return max_lanes(peaks);
}

/* `sums` are the rounded values, added up by their place in a vector. */
INLINE int32_t cancel_zero_point(Floats sums, int64_t bits) {
    if (bits == 8) return -128 * sum_lanes(sums);
    int32_t whole = -8 * sum_lanes(sums);
    if (!SUMS_PAIRS) return whole;
    int32_t high = -8 * sum_lanes(choose((lane_numbers() & 4) != 0, sums, splat(0)));
    return (uint16_t)(whole - high) | (uint32_t)high << 16;
}

INLINE GroupScale quantize_group(int8_t *strip, const float *x, int64_t count, int64_t bits) {
    float peak = find_peak(x, count, bits), factor = 127 / peak;
    Floats sums = {0};
    for (const float *end = x + count; x < end; x += STRIP, strip += TILE * STRIP) {
        UNROLLED for (int i = 0; i < STRIP; i += LANES) {
            Words rounded = round_low(AT(Floats, x + i), factor);
            AT(Bytes, strip + i) = CONVERT(rounded, Bytes);
            sums += (Floats)rounded - ROUNDER;
        }
        if (bits == 4) match_nibbles(strip);
    }
    return (GroupScale){peak * (1.0f / 127), cancel_zero_point(sums, bits)};
}

INLINE int8_t *strips_of(const MatMulJob *job, int64_t row) {
    return job->quantized + (row - row % TILE) * job->padded_depth + row % TILE * STRIP;
}

INLINE GroupScale *scales_of(const MatMulJob *job, int64_t row) {
    return job->scales + (row - row % TILE) * job->num_groups + row % TILE;
}

static void quantize_row(const MatMulJob *job, int64_t input_row, int64_t row, int64_t worker) {
    int64_t depth = job->padded_depth, group_size = job->matrix.group_size;
    float *x = job->staging + worker * depth;
    prepare_row(job, input_row, x);
    int8_t *strips = strips_of(job, row);
    GroupScale *scale = scales_of(job, row);
    for (int64_t k = 0; k < depth; k += group_size, scale += TILE)
        *scale = quantize_group(strips + k * TILE, x + k, MIN(group_size, depth - k),
                                job->matrix.bits);
}

static void copy_row(const MatMulJob *job, int64_t source, int64_t target) {
    int8_t *strips = strips_of(job, target), *source_strips = strips_of(job, source);
    GroupScale *scales = scales_of(job, target), *source_scales = scales_of(job, source);
    for (int64_t i = 0, end = job->padded_depth * TILE; i < end; i += STRIP * TILE)
        memcpy(strips + i, source_strips + i, STRIP);
    for (int64_t i = 0; i < job->num_groups * TILE; i += TILE) scales[i] = source_scales[i];
}

/* One tile of rows times one panel of columns */

typedef float Totals[TILE][PANEL];

/* Asks for one line of later weights for each line that is used, moving on by `pace` bytes. */
typedef struct {
    const uint8_t *next;
    int64_t pace;
} Prefetcher;

INLINE void prefetch(Prefetcher *prefetcher) {
    __builtin_prefetch(prefetcher->next, 0, 2);
    prefetcher->next += prefetcher->pace;
}

INLINE void add_step(Ints sums[][VECTORS], const Ints *weights, const int8_t *x, int rows,
                     int bits) {
    UNROLLED for (int r = 0; r < rows; r++) {
        Ints values = splat_int(AT(Lane, x + r * STRIP));
        UNROLLED for (int v = 0; v < VECTORS; v++)
            sums[r][v] = dot_bytes(sums[r][v], weights[v], values, bits == 4);
    }
}

INLINE void add_strip(Ints sums[][VECTORS], const uint8_t *packed, const int8_t *x,
                      Prefetcher *prefetcher, int rows, int bits) {
    UNROLLED for (int step = 0; step < bits; step++) {
        Ints weights[VECTORS], low[VECTORS], high[VECTORS];
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            if ((step * VECTORS + v) * sizeof(Ints) % CACHE_LINE == 0) prefetch(prefetcher);
            weights[v] = load_once(packed + step * STEP_BYTES + v * sizeof(Ints));
            low[v] = weights[v] & 0x0f0f0f0f;
            high[v] = weights[v] >> 4 & 0x0f0f0f0f;
        }
        if (bits == 8) {
            add_step(sums, weights, x + 4 * step, rows, bits);
        } else {
            add_step(sums, low, x + 8 * step, rows, bits);
            add_step(sums, high, x + 8 * step + 4, rows, bits);
        }
    }
}

INLINE Floats read_scales(const uint8_t *scales, int64_t scale_bytes, int column) {
    return scale_bytes == 2 ? from_halves(AT(Shorts, scales + 2 * column))
                            : AT(Floats, scales + 4 * column);
}

/* What a tile and a panel bring to one group. `block_scales` is null where one block spans all. */
typedef struct {
    const int8_t *x;
    const GroupScale *row_scales;
    const uint8_t *packed, *block_scales;
    int64_t num_strips, scale_bytes;
} Group;

INLINE void add_group(Totals totals, const Group *group, int column, Prefetcher *prefetcher,
                      int rows, int bits, bool blocked) {
    Ints sums[TILE][VECTORS];
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < VECTORS; v++)
            sums[r][v] = splat_int(group->row_scales[r].bias);
    int64_t strip = 0;
    do
        add_strip(sums, group->packed + strip * bits * STEP_BYTES + 4 * column,
                  group->x + strip * TILE * STRIP, prefetcher, rows, bits);
    while (++strip < group->num_strips);
    Floats block_scales[VECTORS];
    UNROLLED for (int v = 0; v < VECTORS; v++)
        block_scales[v] =
            blocked ? read_scales(group->block_scales, group->scale_bytes, column + v * LANES)
                    : splat(1);
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            float *total = &totals[r][column + v * LANES];
            Ints exact = SUMS_PAIRS && bits == 4 ? join_halves(sums[r][v]) : sums[r][v];
            Floats sum = CONVERT(exact, Floats);
            if (blocked) sum *= block_scales[v];
            AT(Floats, total) = fused(sum, splat(group->row_scales[r].scale), AT(Floats, total));
        }
}

INLINE void sum_groups(Totals totals, const MatMulJob *job, int64_t tile, const uint8_t *panel,
                       Prefetcher prefetcher, int rows, int bits, bool blocked) {
    int64_t scale_bytes = job->matrix.scale_bytes, group_strips = job->matrix.group_size / STRIP;
    Group group = {
        .x = job->quantized + tile * TILE * job->padded_depth,
        .row_scales = job->scales + tile * TILE * job->num_groups,
        .packed = blocked ? panel : panel + PANEL * scale_bytes,
        .scale_bytes = scale_bytes,
    };
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int c = 0; c < PANEL; c += LANES) AT(Floats, &totals[r][c]) = splat(0);
    for (int64_t left = job->padded_depth / STRIP; left > 0; left -= group_strips) {
        group.num_strips = MIN(group_strips, left);
        if (blocked) {
            group.block_scales = group.packed;
            group.packed += PANEL * scale_bytes;
            prefetch(&prefetcher);
            if (scale_bytes == 4) prefetch(&prefetcher);
        }
        ROLLED for (int column = 0; column < PANEL; column += VECTORS * LANES)
            add_group(totals, &group, column, &prefetcher, rows, bits, blocked);
        group.x += group_strips * TILE * STRIP;
        group.row_scales += TILE;
        group.packed += group_strips * bits * STEP_BYTES;
    }
    if (blocked) return;
    for (int c = 0; c < PANEL; c += LANES) {
        Floats scales = read_scales(panel, scale_bytes, c);
        for (int r = 0; r < rows; r++) AT(Floats, &totals[r][c]) *= scales;
    }
}

/* Each case has its own loops. Rows are rounded up to the next case, and the extra ones dropped. */
INLINE void sum_rows(Totals totals, const MatMulJob *job, int64_t tile, const uint8_t *panel,
                     Prefetcher prefetcher, int64_t rows, int bits, bool blocked) {
#define UP_TO(count)                    \
    if (count <= TILE && rows <= count) \
    return sum_groups(totals, job, tile, panel, prefetcher, MIN(count, TILE), bits, blocked)
    UP_TO(1);
    UP_TO(2);
    UP_TO(4);
    UP_TO(6);
    UP_TO(8);
    UP_TO(12);
}

OUTLINE void multiply_tile(Totals totals, const MatMulJob *job, int64_t tile, const uint8_t *panel,
                           Prefetcher prefetcher, int64_t rows) {
    if (job->matrix.bits == 4)
        sum_rows(totals, job, tile, panel, prefetcher, rows, 4, true);
    else if (job->matrix.block_size < job->padded_depth)
        sum_rows(totals, job, tile, panel, prefetcher, rows, 8, true);
    else
        sum_rows(totals, job, tile, panel, prefetcher, rows, 8, false);
}

enum { PREFETCH_BYTES = 4096 };

/* A lone tile streams the weights from memory. Several share the fetching of the next panel, each
 * by its part of the piece's rows. */
static Prefetcher plan_prefetch(const MatMulJob *job, const Piece *piece, const uint8_t *panel,
                                int64_t rows_before, int64_t rows) {
    if (rows == piece->rows && piece->next == panel + job->panel_bytes)
        return (Prefetcher){panel + PREFETCH_BYTES, CACHE_LINE};
    return (Prefetcher){piece->next + job->panel_bytes * rows_before / piece->rows,
                        CEIL_DIV(CACHE_LINE * rows, piece->rows)};
}

/* Each row's part is on a line of its own, so storing to them cold would stall the core. */
static void prefetch_output(const float *output, int64_t stride, int64_t rows, int64_t count) {
    ROLLED for (int64_t r = 0; r < rows; r++, output += stride) {
        __builtin_prefetch(output, 1, 2);
        __builtin_prefetch(output + count - 1, 1, 2);
    }
}

static void multiply_piece(const MatMulJob *job, const Piece *piece) {
    const Activation activation = job->matrix.activation;
    int64_t width = panel_width(&activation), columns = job->matrix.columns;
    int64_t count = MIN(width, columns - piece->panel * width), stride = piece->output_stride;
    int64_t column = piece->expert * (PANEL / width) * columns + piece->panel * width;
    const float *bias = job->bias ? job->bias + column : NULL;
    const uint8_t *panel = find_panel(job, piece->expert, piece->panel);
    for (int64_t done = 0; done < piece->rows; done += TILE) {
        _Alignas(CACHE_LINE) Totals totals;
        int64_t rows = MIN(TILE, piece->rows - done);
        float *output = piece->output + done * stride;
        prefetch_output(output, stride, rows, count);
        multiply_tile(totals, job, (piece->first_row + done) / TILE, panel,
                      plan_prefetch(job, piece, panel, done, rows), rows);
        ROLLED for (int64_t r = 0; r < rows; r++, output += stride)
            if (count == PANEL && !bias && !activation.kind)
                memcpy(output, totals[r], sizeof totals[r]);
            else
                finish_row(output, totals[r], count, &activation, bias, columns);
    }
}

const MatMulKernels THIS_BUILD(matmul_kernels) = {TILE, quantize_row, copy_row, multiply_piece,
                                                  rotate};
