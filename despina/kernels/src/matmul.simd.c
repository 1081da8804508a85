/* Quantised matrix products. Each row is rounded alone, sums within a group are exact integers,
 * and groups are added in order, so a row's result is the same in any batch. */
#include "activation.h"
#include "codes.h"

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

typedef int8_t Strip VECTOR(int8_t, STRIP);

/* Under 8 bits, a quad is the even ones of eight codes, or the odd ones. */
INLINE Strip match_nibbles(Strip x) {
    return (Strip){x[0], x[2],  x[4],  x[6],  x[1], x[3],  x[5],  x[7],
                   x[8], x[10], x[12], x[14], x[9], x[11], x[13], x[15]};
}

/* How a row is rounded to suit a matrix. */
typedef struct {
    int zero_byte;
    float peak_value;
    bool is_narrow, matches_nibbles, bounds_pairs, is_for_winograd;
} Rounding;

INLINE bool uses_winograd(const MatMulJob *job) {
    return HAS_WINOGRAD && job->matrix.bits == 4 && !job->has_table;
}

INLINE Rounding plan_rounding(const MatMulJob *job) {
    return (Rounding){
        .zero_byte = zero_byte(job),
        .peak_value = uses_winograd(job) ? WINOGRAD_PEAK : 127,
        .is_narrow = is_narrow(job),
        .matches_nibbles = job->matrix.bits < 8,
        .bounds_pairs = SUMS_PAIRS && job->largest_level - job->lowest_level > 128,
        .is_for_winograd = uses_winograd(job),
    };
}

/* What becomes the peak value. If two neighbours add up to at most 128 too, then their products
 * with any two weights fit an int16. That costs under half a bit, and halving the range a whole. */
INLINE float find_peak(const float *x, int64_t count, Rounding rounding) {
    Floats peaks = splat(1e-30f);
    for (int64_t i = 0; i < count; i += LANES) {
        Floats values = AT(Floats, x + i);
        peaks = larger(peaks, absolute(values));
        if (rounding.bounds_pairs) {
            Floats next = rounding.matches_nibbles ? swap_lanes(values, 2) : swap_lanes(values, 1);
            peaks = larger(peaks, absolute(values + next));
        }
    }
    return max_lanes(peaks);
}

/* `sums` are the rounded values, added up by their place in a vector. */
INLINE int32_t cancel_zero_byte(Floats sums, Rounding rounding) {
    int32_t whole = -rounding.zero_byte * sum_lanes(sums);
    if (!rounding.is_narrow) return whole;
    Floats in_high_halves = choose((lane_numbers() & 4) != 0, sums, splat(0));
    int32_t high = -rounding.zero_byte * sum_lanes(in_high_halves);
    return (uint16_t)(whole - high) | (uint32_t)high << 16;
}

/* Of rounded values, and of each times its neighbour, by their place in a vector. */
typedef struct {
    Floats values, products;
} RoundedSums;

INLINE RoundedSums round_values(int8_t *strip, const float *x, int64_t count, float factor,
                                Rounding rounding) {
    RoundedSums sums = {0};
    for (const float *end = x + count; x < end; x += STRIP, strip += TILE * STRIP) {
        Strip bytes;
        UNROLLED for (int i = 0; i < STRIP; i += LANES) {
            Words rounded = round_low(AT(Floats, x + i), factor);
            AT(Bytes, (int8_t *)&bytes + i) = low_bytes(rounded);
            Floats values = (Floats)rounded - ROUNDER;
            sums.values += values;
            if (rounding.is_for_winograd)
                sums.products = fused(values, swap_lanes(values, 1), sums.products);
        }
        AT(Strip, strip) = rounding.matches_nibbles ? match_nibbles(bytes) : bytes;
    }
    return sums;
}

/* Takes away the row's own term of winograd.simd.c, and brings levels back from around zero. */
INLINE int32_t winograd_bias(RoundedSums sums, Rounding rounding) {
    if (!rounding.is_for_winograd) return 0;
    Floats factors = CONVERT(8 - rounding.zero_byte - (lane_numbers() & 1) * 128, Floats);
    return sum_lanes(fused(sums.values, factors, sums.products * -0.5f));
}

INLINE GroupScale quantize_group(int8_t *strip, const float *x, int64_t count, Rounding rounding) {
    float peak = find_peak(x, count, rounding);
    RoundedSums sums = round_values(strip, x, count, rounding.peak_value / peak, rounding);
    return (GroupScale){peak * (1 / rounding.peak_value), sum_lanes(sums.values),
                        cancel_zero_byte(sums.values, rounding), winograd_bias(sums, rounding)};
}

/* The group's own bias is for weights that have their steps folded in. */
INLINE GroupScale quantize_superblock(int8_t *strip, BlockSums *blocks, const float *x,
                                      int64_t block_size, Rounding rounding) {
    float peak = find_peak(x, SUPERBLOCK, rounding), factor = rounding.peak_value / peak, total = 0;
    for (int64_t block = 0, k = 0; k < SUPERBLOCK; block++, k += block_size) {
        RoundedSums sums = round_values(strip + k * TILE, x + k, block_size, factor, rounding);
        blocks->biases[block] = cancel_zero_byte(sums.values, rounding);
        if (rounding.is_for_winograd)
            blocks->biases[SUPERBLOCK / RUN + block] = winograd_bias(sums, rounding);
        blocks->sums[block / 4 * 4 + block % 2 * 2 + block / 2 % 2] = sum_lanes(sums.values);
        total += sum_lanes(sums.values);
    }
    float scale = peak * (1 / rounding.peak_value);
    return (GroupScale){scale, total, SIGNED_BYTES ? 0 : -128 * total, 0};
}

INLINE int8_t *strips_of(const MatMulJob *job, int64_t row) {
    return job->quantized + (row - row % TILE) * job->padded_depth + row % TILE * STRIP;
}

/* The index of a row's first `GroupScale`. */
INLINE int64_t groups_of(const MatMulJob *job, int64_t row) {
    return (row - row % TILE) * job->num_groups + row % TILE;
}

INLINE bool uses_amx(const MatMulJob *job) { return HAS_AMX && job->amx.is_used; }

static void quantize_row(const MatMulJob *job, int64_t input_row, int64_t row, int64_t worker) {
    int64_t depth = job->padded_depth, group_size = job->matrix.group_size;
    float *x = job->staging + worker * depth;
    prepare_row(job, input_row, x);
    int8_t *strips = strips_of(job, row);
    Rounding rounding = plan_rounding(job);
    for (int64_t k = 0, group = groups_of(job, row); k < depth; k += group_size, group += TILE) {
        job->scales[group] =
            job->matrix.has_steps
                ? quantize_superblock(strips + k * TILE, &job->block_sums[group], x + k,
                                      job->matrix.block_size, rounding)
                : quantize_group(strips + k * TILE, x + k, MIN(group_size, depth - k), rounding);
        job->scales[group].scale *= job->matrix.unit;
    }
    if (uses_amx(job)) THIS_BUILD(regroup_row)(job, row, strips, job->scales + groups_of(job, row));
}

static void copy_row(const MatMulJob *job, int64_t source, int64_t target) {
    int8_t *strips = strips_of(job, target), *source_strips = strips_of(job, source);
    for (int64_t i = 0, end = job->padded_depth * TILE; i < end; i += STRIP * TILE)
        memcpy(strips + i, source_strips + i, STRIP);
    int64_t from = groups_of(job, source), to = groups_of(job, target);
    for (int64_t i = 0; i < job->num_groups * TILE; i += TILE) {
        job->scales[to + i] = job->scales[from + i];
        if (job->matrix.has_steps) job->block_sums[to + i] = job->block_sums[from + i];
    }
    if (uses_amx(job)) THIS_BUILD(regroup_row)(job, target, strips, job->scales + to);
}

/* One tile of rows times one panel of columns, with scales in one level */

/* What a tile and a panel bring to one group. `header` is null where one block spans all. */
typedef struct {
    Operands operands;
    const GroupScale *row_scales;
    const uint8_t *header;
    int64_t size, scale_bytes;
    bool has_zero_points;
} Group;

INLINE void add_group(Totals *totals, const Group *group, int column, Prefetcher *prefetcher,
                      int rows, Coding coding, bool blocked) {
    Ints sums[TILE][VECTORS];
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < VECTORS; v++)
            sums[r][v] = splat_int(group->row_scales[r].bias);
    reorder_sums(sums, rows);
    Operands operands = group->operands;
    operands.codes += 4 * column;
    int64_t start = 0;
    int run = coding.bits == 6 || (coding.bits == 4 && coding.has_table) ? STRIP : RUN;
    /* A 4-bit group has one run or two. Given a loop over them, GCC spills most of the sums. */
    if (coding.bits == 4) {
        add_run(sums, &operands, 0, 0, run, prefetcher, rows, coding);
        if (group->size > run) add_run(sums, &operands, run, 0, run, prefetcher, rows, coding);
    } else {
        do add_run(sums, &operands, start, 0, run, prefetcher, rows, coding);
        while ((start += run) < group->size);
    }
    reorder_sums(sums, rows);
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < VECTORS; v++)
            if (coding.is_narrow) sums[r][v] = join_halves(sums[r][v]);
    Scales scales = {group->row_scales, group->header, group->scale_bytes};
    if (blocked && !coding.has_table && group->has_zero_points)
        add_scaled(totals, sums, scales, column, rows, WITH_ZERO_POINTS);
    else
        add_scaled(totals, sums, scales, column, rows, blocked ? BY_COLUMN : ONLY_BY_ROW);
}

INLINE void sum_groups(Totals *totals, const MatMulJob *job, int64_t tile, const uint8_t *panel,
                       Prefetcher prefetcher, int rows, Coding coding, bool blocked) {
    int64_t header_size = floats_bytes(&job->matrix), group_size = job->matrix.group_size;
    Group group = {
        .operands.x = job->quantized + tile * TILE * job->padded_depth,
        .operands.codes = blocked ? panel : panel + header_size,
        .operands.table = load_table(job),
        .row_scales = job->scales + tile * TILE * job->num_groups,
        .scale_bytes = job->matrix.scale_bytes,
        .has_zero_points = job->matrix.has_zero_points,
    };
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int c = 0; c < PANEL; c += LANES) AT(Floats, &totals[r][c]) = splat(0);
    for (int64_t left = job->padded_depth; left > 0; left -= group_size) {
        group.size = MIN(group_size, left);
        if (blocked) {
            group.header = group.operands.codes;
            group.operands.codes += header_size;
            prefetch_bytes(&prefetcher, header_size);
        }
        ROLLED for (int column = 0; column < PANEL; column += VECTORS * LANES)
            add_group(totals, &group, column, &prefetcher, rows, coding, blocked);
        group.operands.x += group_size * TILE;
        group.operands.codes += group_size * (PANEL * coding.bits / 8);
        group.row_scales += TILE;
    }
    if (blocked) return;
    for (int c = 0; c < PANEL; c += LANES) {
        Floats scales = read_scales(panel, group.scale_bytes, c);
        for (int r = 0; r < rows; r++) AT(Floats, &totals[r][c]) *= scales;
    }
}

INLINE void sum_rows(Totals *totals, const MatMulJob *job, int64_t tile, const uint8_t *panel,
                     Prefetcher prefetcher, int64_t rows, Coding coding, bool blocked) {
#define SUM_GROUPS(count) sum_groups(totals, job, tile, panel, prefetcher, count, coding, blocked)
    rows == 1 ? SUM_GROUPS(1) : FOR_ROWS(rows, TILE, SUM_GROUPS);
}

#define SUM_ROWS(bits, has_table, is_narrow, blocked)    \
    sum_rows(totals, job, tile, panel, prefetcher, rows, \
             (Coding){bits, has_table, is_narrow, false}, blocked)

OUTLINE void multiply_tile(Totals *totals, const MatMulJob *job, int64_t tile, const uint8_t *panel,
                           Prefetcher prefetcher, int64_t rows) {
    if (has_column_scales(job)) return SUM_ROWS(8, false, false, false);
    switch (job->matrix.bits) {
    case 4: return SUM_ROWS(4, false, SUMS_PAIRS, true);
    case 5: return SUM_ROWS(5, false, false, true);
    case 6: return SUM_ROWS(6, false, false, true);
    default: return SUM_ROWS(8, false, false, true);
    }
}

OUTLINE void multiply_tile_by_table(Totals *totals, const MatMulJob *job, int64_t tile,
                                    const uint8_t *panel, Prefetcher prefetcher, int64_t rows) {
    switch (job->matrix.bits) {
    case 1: return SUM_ROWS(1, true, SUMS_PAIRS, true);
    case 2: return SUM_ROWS(2, true, SUMS_PAIRS, true);
    default: return is_narrow(job) ? SUM_ROWS(4, true, true, true) : SUM_ROWS(4, true, false, true);
    }
}

/* Some of a piece's rows */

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
    for (int64_t done = 0, rows; done < piece->rows; done += rows) {
        _Alignas(CACHE_LINE) Totals totals[MANY_ROWS];
        bool is_on_amx = uses_amx(job) && piece->rows - done >= AMX_MIN_ROWS;
        bool is_by_winograd = uses_winograd(job) && piece->rows - done >= WINOGRAD_MIN_ROWS;
        bool unpacks = is_on_amx || is_by_winograd || job->matrix.has_steps;
        rows = MIN(unpacks ? MANY_ROWS : TILE, piece->rows - done);
        float *output = piece->output + done * stride;
        prefetch_output(output, stride, rows, count);
        if (is_on_amx)
            THIS_BUILD(sum_on_amx)(totals, job, piece, done, rows);
        else if (is_by_winograd)
            THIS_BUILD(sum_by_winograd)(totals, job, piece, done, rows);
        else if (job->matrix.has_steps)
            THIS_BUILD(sum_superblocks)(totals, job, piece, done, rows);
        else
            (job->has_table ? multiply_tile_by_table : multiply_tile)(
                totals, job, (piece->first_row + done) / TILE, panel,
                plan_prefetch(job, piece, done, rows), rows);
        ROLLED for (int64_t r = 0; r < rows; r++, output += stride)
            if (count == PANEL && !bias && !activation.kind)
                memcpy(output, totals[r], sizeof totals[r]);
            else
                finish_row(output, totals[r], count, &activation, bias, columns);
    }
}

const MatMulKernels THIS_BUILD(matmul_kernels) = {TILE, quantize_row, copy_row, multiply_piece,
                                                  rotate};
