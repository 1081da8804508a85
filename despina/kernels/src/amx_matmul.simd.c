/* Many rows times a panel, on AMX. A group's sums are the same exact integers as in matmul.simd.c
 * and superblocks.simd.c, and are scaled by the same steps, so a row gets the same bits. */
#include "builds.h"

#if HAS_AMX
#include "amx.h"
#include "codes.h"

/* Rows */

INLINE int8_t *find_group(const MatMulJob *job, int64_t group, int64_t row) {
    return job->amx.quantized + (group * job->amx.rows + row) * job->matrix.group_size;
}

void THIS_BUILD(regroup_row)(const MatMulJob *job, int64_t row, const int8_t *strips,
                             const GroupScale *scales) {
    int64_t size = job->matrix.group_size, left = job->padded_depth;
    for (int64_t group = 0; left > 0; group++, left -= size) {
        int8_t *target = find_group(job, group, row);
        ROLLED for (int64_t k = 0; k < MIN(size, left); k += STRIP, strips += TILE * STRIP)
            memcpy(target + k, strips, STRIP);
        job->amx.scales[group * job->amx.rows + row] = scales[group * TILE];
    }
}

/* Weights */

/* A byte for each weight of a group: [quad][column][4]. */
typedef struct {
    _Alignas(CACHE_LINE) uint8_t bytes[AMX_MAX_GROUP * PANEL];
} Plane;

INLINE void unpack_as(Plane *levels, const MatMulJob *job, const uint8_t *codes, int64_t count,
                      Coding coding) {
    uint8_t zero = zero_byte(job);
    RunReader reader = {.table = load_table(job)};
    ROLLED for (int64_t start = 0; start < count; start += RUN)
        ROLLED for (int column = 0; column < PANEL; column += VECTORS * LANES) {
            reader.run = codes + start * (PANEL * coding.bits / 8) + 4 * column;
            uint8_t *target = levels->bytes + start * PANEL + 4 * column;
            UNROLLED for (int quad = 0; quad < RUN / 4; quad++) {
                if (4 * quad == STRIP && start + STRIP == count) break;
                Ints weights[VECTORS];
                read_quad(weights, &reader, quad, NULL, coding);
                UNROLLED for (int v = 0; v < VECTORS; v++)
                    AT(Ints, target + quad * LANE_STRIDE + v * sizeof(Ints)) =
                        add_to_bytes(weights[v], -zero);
            }
        }
}

/* The levels are signed. */
OUTLINE void unpack(Plane *levels, const MatMulJob *job, const uint8_t *codes, int64_t count) {
#define UNPACK(width) \
    case width:       \
        return unpack_as(levels, job, codes, count, (Coding){width, .has_table = job->has_table})
    switch (job->matrix.bits) {
        UNPACK(1); UNPACK(2); UNPACK(3); UNPACK(4); UNPACK(5); UNPACK(6); UNPACK(8);
    }
}

/* A block's step or minimum, in the highest byte of each lane. */
INLINE Words read_block_byte(const uint8_t *bytes, int64_t block, int column) {
    return AT(Words, bytes + block / 4 * LANE_STRIDE + 4 * column) << (24 - block % 4 * 8);
}

typedef int16_t SignedPairs VECTOR(int16_t, 2 * LANES);
typedef uint16_t Pairs VECTOR(uint16_t, 2 * LANES);

/* Turns levels into the low bytes of level * step, which are unsigned, and the high ones. */
OUTLINE void fold_steps(Plane planes[2], const PackedMatrix *matrix, const uint8_t *steps) {
    int64_t size = matrix->block_size, mask = matrix->bits == 2 ? 15 : -1;
    ROLLED for (int64_t block = 0, k = 0; k < SUPERBLOCK; block++, k += size)
        ROLLED for (int column = 0; column < PANEL; column += LANES) {
            Ints whole = (Ints)read_block_byte(steps, block, column) >> 24 & (int32_t)mask;
            SignedPairs step = (SignedPairs)in_both_halves(whole);
            int64_t at = k * PANEL + 4 * column;
            ROLLED for (int64_t i = 0; i < size; i += 4, at += LANE_STRIDE) {
                Pairs levels = AT(Pairs, planes[0].bytes + at);
                Pairs even = (Pairs)(((SignedPairs)(levels << 8) >> 8) * step);
                Pairs odd = (Pairs)(((SignedPairs)levels >> 8) * step);
                AT(Pairs, planes[0].bytes + at) = (even & 0xff) | odd << 8;
                AT(Pairs, planes[1].bytes + at) = even >> 8 | (odd & 0xff00);
            }
        }
}

/* Gives every weight its block's minimum, unsigned. */
OUTLINE void spread_minimums(Plane *plane, const PackedMatrix *matrix, const uint8_t *steps) {
    int64_t size = matrix->block_size, shift = matrix->bits == 2 ? 28 : 24;
    const uint8_t *minimums = steps + (matrix->bits == 2 ? 0 : SUPERBLOCK / size * PANEL);
    ROLLED for (int64_t block = 0, k = 0; k < SUPERBLOCK; block++, k += size)
        ROLLED for (int column = 0; column < PANEL; column += LANES) {
            Words bytes = (read_block_byte(minimums, block, column) >> shift) * 0x01010101;
            ROLLED for (int64_t i = k; i < k + size; i += 4)
                AT(Words, plane->bytes + i * PANEL + 4 * column) = bytes;
        }
}

/* Products */

/* What a group adds to the totals: its levels, or in a superblock one of the other two. */
typedef enum { LEVELS, STEPS, MINIMUMS } Term;

/* The sums of one term for a block of rows, and what they are to be scaled by. */
typedef struct {
    AmxSums low, high;
    Term term;
    const uint8_t *header; /* null where one block spans all */
    const GroupScale *row_scales;
    Totals *totals;
    int64_t rows;
} Block;

INLINE void scale_as(const Block *block, int64_t scale_bytes, bool has_zero_points, bool is_wide) {
    enum { COUNT = PANEL / LANES };
    Floats scales[COUNT], zero_points[COUNT];
    UNROLLED for (int v = 0; v < COUNT; v++) {
        if (!block->header)
            scales[v] = splat(1);
        else if (block->term == MINIMUMS)
            scales[v] = -read_scales(block->header, scale_bytes, PANEL + v * LANES);
        else
            scales[v] = read_scales(block->header, scale_bytes, v * LANES);
        if (has_zero_points)
            zero_points[v] = read_scales(block->header, scale_bytes, PANEL + v * LANES);
    }
    const GroupScale *row_scales = block->row_scales;
    Totals *totals = block->totals;
    ROLLED for (int64_t r = 0, rows = block->rows; r < rows; r++) {
        GroupScale row = row_scales[r];
        UNROLLED for (int v = 0; v < COUNT; v++) {
            Words exact = AT(Words, block->low.rows[r] + v * LANES);
            if (is_wide) exact += AT(Words, block->high.rows[r] + v * LANES) << 8;
            Floats sum = CONVERT((Ints)exact, Floats);
            if (has_zero_points) sum = fused(-zero_points[v], splat(row.sum), sum);
            float *total = totals[r] + v * LANES;
            AT(Floats, total) = fused(sum * scales[v], splat(row.scale), AT(Floats, total));
        }
    }
}

OUTLINE void add_to_totals(const Block *block, const PackedMatrix *matrix) {
    if (matrix->has_zero_points) return scale_as(block, matrix->scale_bytes, true, false);
    if (block->term == STEPS) return scale_as(block, matrix->scale_bytes, false, true);
    scale_as(block, matrix->scale_bytes, false, false);
}

/* A tile's store takes long to arrive, so a block is scaled while the next one is multiplied. */
typedef struct {
    Plane planes[2];
    Block blocks[2];
    Block *waiting;
    const MatMulJob *job;
    Totals *totals;
    int64_t first_row, rows, depth_at_once;
} Pipeline;

OUTLINE void add_term(Pipeline *p, Term term, int64_t group, const uint8_t *header, int64_t depth) {
    const MatMulJob *job = p->job;
    for (int64_t done = 0; done < p->rows; done += AMX_BLOCK) {
        Block *block = p->blocks + (p->waiting == p->blocks);
        block->term = term;
        block->header = header;
        block->row_scales = job->amx.scales + group * job->amx.rows + p->first_row + done;
        block->totals = p->totals + done;
        block->rows = MIN(AMX_BLOCK, p->rows - done);
        AmxProduct product = {find_group(job, group, p->first_row + done), &p->planes[0],
                              job->matrix.group_size, LANE_STRIDE, block->rows, depth,
                              p->depth_at_once};
        if (term == LEVELS)
            amx_multiply(&block->low, &product, BOTH_SIGNED);
        else
            amx_multiply(&block->low, &product, LEFT_SIGNED);
        product.right = &p->planes[1];
        if (term == STEPS) amx_multiply(&block->high, &product, BOTH_SIGNED);
        if (p->waiting) add_to_totals(p->waiting, &job->matrix);
        p->waiting = block;
    }
}

void THIS_BUILD(sum_on_amx)(Totals *totals, const MatMulJob *job, const Piece *piece,
                            int64_t rows_before, int64_t rows) {
    const PackedMatrix *matrix = &job->matrix;
    const uint8_t *panel = find_panel(job, piece->expert, piece->panel);
    Prefetcher prefetcher = plan_prefetch(job, piece, rows_before, rows);
    Pipeline p; /* too large to clear */
    p.waiting = NULL, p.job = job, p.totals = totals;
    p.first_row = piece->first_row + rows_before, p.rows = rows;
    p.depth_at_once = amx_configure(matrix->group_size | job->padded_depth);
    memset(totals, 0, rows * sizeof(Totals));
    bool blocked = !has_column_scales(job);
    int64_t header_size = blocked ? header_bytes(matrix) : 0;
    const uint8_t *next = blocked ? panel : panel + floats_bytes(matrix);
    for (int64_t group = 0, left = job->padded_depth; left > 0; group++) {
        int64_t depth = MIN(matrix->group_size, left);
        int64_t size = header_size + depth * PANEL * matrix->bits / 8;
        const uint8_t *header = blocked ? next : NULL, *steps = next + floats_bytes(matrix);
        prefetch_bytes(&prefetcher, size);
        unpack(p.planes, job, next + header_size, depth);
        if (matrix->has_steps) fold_steps(p.planes, matrix, steps);
        add_term(&p, matrix->has_steps ? STEPS : LEVELS, group, header, depth);
        if (matrix->has_minimums) {
            spread_minimums(p.planes, matrix, steps);
            add_term(&p, MINIMUMS, group, header, depth);
        }
        next += size, left -= depth;
    }
    amx_release();
    add_to_totals(p.waiting, matrix);
    for (int c = 0; !blocked && c < PANEL; c += LANES) {
        Floats scales = read_scales(panel, matrix->scale_bytes, c);
        for (int64_t r = 0; r < rows; r++) AT(Floats, &totals[r][c]) *= scales;
    }
}
#endif
