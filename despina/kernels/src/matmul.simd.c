/* Quantised matrix products. Each row is rounded alone, sums within a group are exact integers,
 * and groups are added in order, so a row's result is the same in any batch. */
#include "activation.h"

/* Rows that share each load of the weights: a few vectors of sums each fill the registers. */
enum { TILE = LANES == 16 ? 12 : 4, VECTORS = SIGNED_BYTES ? 4 : 2 };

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

/* A lane of nibbles has the even codes in its low ones, and the odd codes in its high ones. */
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
INLINE int32_t cancel_middle_code(Floats sums, int64_t bits) {
    if (SIGNED_BYTES && bits == 8) return 0;
    int32_t whole = -(1 << (bits - 1)) * sum_lanes(sums);
    if (!SUMS_PAIRS || bits != 4) return whole;
    int32_t high = -8 * sum_lanes(choose((lane_numbers() & 4) != 0, sums, splat(0)));
    return (uint16_t)(whole - high) | (uint32_t)high << 16;
}

INLINE GroupScale quantize_group(int8_t *strip, const float *x, int64_t count, int64_t bits) {
    float peak = find_peak(x, count, bits), factor = 127 / peak;
    Floats sums = {0};
    for (const float *end = x + count; x < end; x += STRIP, strip += TILE * STRIP) {
        UNROLLED for (int i = 0; i < STRIP; i += LANES) {
            Words rounded = round_low(AT(Floats, x + i), factor);
            AT(Bytes, strip + i) = low_bytes(rounded);
            sums += (Floats)rounded - ROUNDER;
        }
        if (bits < 8) match_nibbles(strip);
    }
    return (GroupScale){peak * (1.0f / 127), sum_lanes(sums), cancel_middle_code(sums, bits)};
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

/* Four codes of each column, one to a byte, in the order of the rounded row. */
INLINE Ints unpack_quad(Ints lane, Ints high_bits, int quad, int bits) {
    if (bits == 8) return SIGNED_BYTES ? lane ^ (int32_t)0x80808080 : lane;
    Ints nibbles = lane >> quad % 2 * 4 & 0x0f0f0f0f;
    if (bits == 4) return nibbles;
    int shift = quad * (bits - 4) - 4;
    high_bits = shift < 0 ? (Ints)((Words)high_bits << -shift) : high_bits >> shift;
    return nibbles | (high_bits & (bits == 5 ? 0x10101010 : 0x30303030));
}

INLINE void load_step(Ints *lanes, const uint8_t *codes, int step, Prefetcher *prefetcher) {
    UNROLLED for (int v = 0; v < VECTORS; v++) {
        if ((step * VECTORS + v) * sizeof(Ints) % CACHE_LINE == 0) prefetch(prefetcher);
        lanes[v] = load_once(codes + step * STEP_BYTES + v * sizeof(Ints));
    }
}

/* Adds one quad of each column times each row's four values at x. */
INLINE void add_quad(Ints sums[][VECTORS], const Ints *weights, const int8_t *x, int rows,
                     int bits) {
    UNROLLED for (int r = 0; r < rows; r++) {
        Ints values = splat_int(AT(Lane, x + r * STRIP));
        UNROLLED for (int v = 0; v < VECTORS; v++)
            sums[r][v] = dot_bytes(sums[r][v], weights[v], values, bits == 4);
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

INLINE void add_run(Ints sums[][VECTORS], const uint8_t *codes, const int8_t *x, int64_t start,
                    Prefetcher *prefetcher, int rows, int bits) {
    codes += start * (PANEL * bits / 8);
    x += start * TILE;
    int num_quads = run_length(bits) / 4, quads_in_lane = bits == 8 ? 1 : 2;
    Ints lanes[VECTORS] = {0}, high_bits[VECTORS] = {0}, weights[2][VECTORS];
    if (bits == 5 || bits == 6) load_step(high_bits, codes, num_quads / 2, prefetcher);
    UNROLLED for (int quad = 0; quad < num_quads; quad++) {
        if (quad % quads_in_lane == 0) load_step(lanes, codes, quad / quads_in_lane, prefetcher);
        UNROLLED for (int v = 0; v < VECTORS; v++)
            weights[quad % 2][v] = unpack_quad(lanes[v], high_bits[v], quad, bits);
        const int8_t *values = x + quad / 4 * TILE * STRIP + quad % 4 * 4;
#ifdef BUILD_smmla
        if (rows > 1) {
            if (quad % 2) add_quads(sums, weights, values - 4, rows);
            continue;
        }
#endif
        add_quad(sums, weights[quad % 2], values, rows, bits);
    }
}

INLINE Floats read_scales(const uint8_t *scales, int64_t scale_bytes, int column) {
    return scale_bytes == 2 ? from_halves(AT(Shorts, scales + 2 * column))
                            : AT(Floats, scales + 4 * column);
}

/* What a tile and a panel bring to one group. `header` is null where one block spans all. */
typedef struct {
    const int8_t *x;
    const GroupScale *row_scales;
    const uint8_t *codes, *header;
    int64_t size, scale_bytes;
    bool has_zero_points;
} Group;

INLINE void add_to_totals(Totals totals, Ints sums[][VECTORS], const Group *group, int column,
                          int rows, int bits, bool blocked, bool has_zero_points) {
    UNROLLED for (int v = 0; v < VECTORS; v++, column += LANES) {
        Floats scales, zero_points;
        if (blocked) scales = read_scales(group->header, group->scale_bytes, column);
        if (has_zero_points)
            zero_points = read_scales(group->header, group->scale_bytes, PANEL + column);
        UNROLLED for (int r = 0; r < rows; r++) {
            const GroupScale *row = &group->row_scales[r];
            float *total = &totals[r][column];
            Ints exact = SUMS_PAIRS && bits == 4 ? join_halves(sums[r][v]) : sums[r][v];
            Floats sum = CONVERT(exact, Floats);
            if (has_zero_points) sum = fused(-zero_points, splat(row->sum), sum);
            if (blocked) sum *= scales;
            AT(Floats, total) = fused(sum, splat(row->scale), AT(Floats, total));
        }
    }
}

INLINE void add_group(Totals totals, const Group *group, int column, Prefetcher *prefetcher,
                      int rows, int bits, bool blocked) {
    Ints sums[TILE][VECTORS];
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < VECTORS; v++)
            sums[r][v] = splat_int(group->row_scales[r].bias);
    reorder_sums(sums, rows);
    const uint8_t *codes = group->codes + 4 * column;
    int64_t start = 0, run = run_length(bits);
    /* A 4-bit group has one run or two. Given a loop over them, GCC spills most of the sums. */
    if (bits == 4) {
        add_run(sums, codes, group->x, 0, prefetcher, rows, bits);
        if (group->size > run) add_run(sums, codes, group->x, run, prefetcher, rows, bits);
    } else {
        do add_run(sums, codes, group->x, start, prefetcher, rows, bits);
        while ((start += run) < group->size);
    }
    reorder_sums(sums, rows);
    if (blocked && group->has_zero_points)
        add_to_totals(totals, sums, group, column, rows, bits, true, true);
    else
        add_to_totals(totals, sums, group, column, rows, bits, blocked, false);
}

INLINE void sum_groups(Totals totals, const MatMulJob *job, int64_t tile, const uint8_t *panel,
                       Prefetcher prefetcher, int rows, int bits, bool blocked) {
    int64_t header_size = header_bytes(&job->matrix), group_size = job->matrix.group_size;
    Group group = {
        .x = job->quantized + tile * TILE * job->padded_depth,
        .row_scales = job->scales + tile * TILE * job->num_groups,
        .codes = blocked ? panel : panel + header_size,
        .scale_bytes = job->matrix.scale_bytes,
        .has_zero_points = job->matrix.has_zero_points,
    };
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int c = 0; c < PANEL; c += LANES) AT(Floats, &totals[r][c]) = splat(0);
    for (int64_t left = job->padded_depth; left > 0; left -= group_size) {
        group.size = MIN(group_size, left);
        if (blocked) {
            group.header = group.codes;
            group.codes += header_size;
            ROLLED for (int64_t i = 0; i < header_size; i += CACHE_LINE) prefetch(&prefetcher);
        }
        ROLLED for (int column = 0; column < PANEL; column += VECTORS * LANES)
            add_group(totals, &group, column, &prefetcher, rows, bits, blocked);
        group.x += group_size * TILE;
        group.row_scales += TILE;
        group.codes += group_size * (PANEL * bits / 8);
    }
    if (blocked) return;
    for (int c = 0; c < PANEL; c += LANES) {
        Floats scales = read_scales(panel, group.scale_bytes, c);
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
#define SUM_ROWS(bits, blocked) sum_rows(totals, job, tile, panel, prefetcher, rows, bits, blocked)
    if (has_column_scales(job)) return SUM_ROWS(8, false);
    switch (job->matrix.bits) {
    case 4: return SUM_ROWS(4, true);
    case 5: return SUM_ROWS(5, true);
    case 6: return SUM_ROWS(6, true);
    default: return SUM_ROWS(8, true);
    }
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
