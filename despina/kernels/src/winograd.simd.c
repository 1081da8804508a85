/* Many rows times a panel of 4-bit codes, with fewer multiplications. For two values x, y of a row
 * and their levels a, b in a column, Winograd's inner product (1968) has
 *
 *   xa + yb  =  (x + b + 128)(y + a)  -  (x + 128)y  -  (b + 128)a
 *
 * The second term is the row's alone and the third the column's, so one product and two additions
 * stand in for two products. A Zen core has two vector units that multiply and two that only add,
 * and all four are kept busy if half of a panel's columns are done this way. The sums are the same
 * exact integers as in matmul.simd.c and superblocks.simd.c, so a row gets the same bits. */
#include "builds.h"

#if HAS_WINOGRAD
#include "superblock.h"

/* A panel's two vectors of columns. */
enum { PLAIN, PAIRED };

static const Coding NIBBLES = {.bits = 4};

/* Up to a superblock's depth of a panel. PLAIN has codes, and PAIRED has a and b + 128 in turn. */
typedef struct {
    Ints quads[SUPERBLOCK / 4][VECTORS];
    Ints column_terms[SUPERBLOCK / RUN]; /* by block */
} Unpacked;

INLINE void unpack_block(Unpacked *unpacked, const uint8_t *codes, int64_t block, int size) {
    Ints(*quads)[VECTORS] = unpacked->quads + block * size / 4, term = {0};
    UNROLLED for (int quad = 0; quad < size / 4; quad += 2) {
        RunReader reader = {.run = codes + quad / 2 * LANE_STRIDE};
        UNROLLED for (int i = 0; i < 2; i++) {
            read_quad(quads[quad + i], &reader, i, NULL, NIBBLES);
            quads[quad + i][PAIRED] = add_to_bytes(quads[quad + i][PAIRED], 128 * i - 8);
        }
        term = dot_bytes(term, quads[quad + 1][PAIRED], quads[quad][PAIRED], false);
    }
    unpacked->column_terms[block] = term;
}

INLINE Ints add_bytes(Ints a, Ints b) { return (Ints)((AllBytes)a + (AllBytes)b); }

/* `values` are a tile's, from where `unpacked` begins. */
INLINE void add_block(Ints sums[][VECTORS], const Unpacked *unpacked, const int8_t *values,
                      int64_t block, int size, int rows) {
    const Ints(*quads)[VECTORS] = unpacked->quads + block * size / 4;
    values += block * size * TILE;
    UNROLLED for (int quad = 0; quad < size / 4; quad += 2) {
        Ints a[VECTORS], b[VECTORS];
        UNROLLED for (int v = 0; v < VECTORS; v++)
            a[v] = pinned(quads[quad][v]), b[v] = pinned(quads[quad + 1][v]);
        UNROLLED for (int r = 0; r < rows; r++) {
            const int8_t *pair = values + (quad / 4 * TILE + r) * STRIP + quad % 4 * 4;
            Ints x = pinned(splat_int(AT(Lane, pair))), y = pinned(splat_int(AT(Lane, pair + 4)));
            sums[r][PLAIN] = dot_bytes(sums[r][PLAIN], a[PLAIN], x, false);
            sums[r][PLAIN] = dot_bytes(sums[r][PLAIN], b[PLAIN], y, false);
            sums[r][PAIRED] = dot_bytes(sums[r][PAIRED], add_bytes(x, b[PAIRED]),
                                        add_bytes(y, a[PAIRED]), false);
        }
    }
}

/* What all the tiles do with one unpacking, while they share the fetching of later weights. */
typedef struct {
    Totals *totals;
    int64_t first_row, rows;
    const uint8_t *later;
} Pass;

INLINE void prefetch_share(Pass *pass, int64_t count) {
    Prefetcher prefetcher = {pass->later, CACHE_LINE};
    prefetch_bytes(&prefetcher, count);
    pass->later = prefetcher.next;
}

/* Scales in one level */

INLINE void add_groups(Totals *totals, const Unpacked *unpacked, const MatMulJob *job,
                       const int8_t *values, Scales scales, int64_t count, int size, int rows) {
    int64_t stride = span_bytes(&job->matrix);
    bool has_zero_points = job->matrix.has_zero_points;
    ROLLED for (int64_t block = 0; block < count; block++) {
        Ints sums[TILE][VECTORS];
        UNROLLED for (int r = 0; r < rows; r++) {
            sums[r][PLAIN] = splat_int(scales.rows[r].bias);
            sums[r][PAIRED] = scales.rows[r].winograd_bias - unpacked->column_terms[block];
        }
        add_block(sums, unpacked, values, block, size, rows);
        if (has_zero_points)
            add_scaled(totals, sums, scales, 0, rows, WITH_ZERO_POINTS);
        else
            add_scaled(totals, sums, scales, 0, rows, BY_COLUMN);
        scales.rows += TILE, scales.columns += stride;
    }
}

INLINE void sum_groups(Pass pass, const MatMulJob *job, const uint8_t *panel, int size) {
    int64_t stride = span_bytes(&job->matrix), header_size = floats_bytes(&job->matrix);
    int64_t share = CEIL_DIV(SUPERBLOCK / size * stride, CEIL_DIV(pass.rows, TILE));
    for (int64_t first = 0; first < job->num_groups; first += SUPERBLOCK / size) {
        int64_t count = MIN(SUPERBLOCK / size, job->num_groups - first);
        const uint8_t *spans = panel + first * stride;
        Unpacked unpacked;
        ROLLED for (int64_t block = 0; block < count; block++)
            unpack_block(&unpacked, spans + block * stride + header_size, block, size);
        for (int64_t done = 0; done < pass.rows; done += TILE) {
            int64_t row = pass.first_row + done;
            const int8_t *values = job->quantized + row * job->padded_depth + first * size * TILE;
            Scales scales = {job->scales + row * job->num_groups + first * TILE, spans,
                             job->matrix.scale_bytes};
            prefetch_share(&pass, share);
#define ADD_GROUPS(rows) \
    add_groups(pass.totals + done, &unpacked, job, values, scales, count, size, rows)
            FOR_ROWS(pass.rows - done, TILE, ADD_GROUPS);
        }
    }
}

/* Scales in two levels */

enum { NUM_BLOCKS = SUPERBLOCK / RUN };

INLINE void add_superblock(Totals *totals, const Unpacked *unpacked, const Superblock *superblock,
                           const Tile *tile, Ints column_term, int rows) {
    Ints wholes[TILE][VECTORS];
    UNROLLED for (int r = 0; r < rows; r++)
        wholes[r][PLAIN] = splat_int(0), wholes[r][PAIRED] = -column_term;
    ROLLED for (int64_t block = 0; block < NUM_BLOCKS; block++) {
        Ints sums[TILE][VECTORS];
        UNROLLED for (int r = 0; r < rows; r++)
            UNROLLED for (int v = 0; v < VECTORS; v++)
                sums[r][v] = splat_int(tile->blocks[r].biases[v * NUM_BLOCKS + block]);
        add_block(sums, unpacked, tile->x, block, RUN, rows);
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            Ints step = load_once(superblock->unpacked_steps[block] + v * LANES);
            UNROLLED for (int r = 0; r < rows; r++) wholes[r][v] += sums[r][v] * step;
        }
    }
    add_scaled(totals, wholes, scales_of(superblock, tile), 0, rows, BY_COLUMN);
    if (superblock->num_minimum_pairs) subtract_minimums(totals, superblock, tile, 0, rows);
}

OUTLINE void sum_superblocks(Pass pass, const MatMulJob *job, const uint8_t *panel) {
    int64_t stride = span_bytes(&job->matrix), share = CEIL_DIV(stride, CEIL_DIV(pass.rows, TILE));
    for (int64_t index = 0; index < job->num_groups; index++) {
        Superblock superblock;
        open_superblock(&superblock, job, panel + index * stride, RUN, 4);
        Unpacked unpacked;
        Ints column_term = {0};
        ROLLED for (int64_t block = 0; block < NUM_BLOCKS; block++) {
            unpack_block(&unpacked, superblock.codes + block * RUN * PANEL / 2, block, RUN);
            int32_t *steps = superblock.unpacked_steps[block];
            UNROLLED for (int column = 0; column < PANEL; column += LANES)
                AT(Ints, steps + column) = read_step(&superblock, block, column, NIBBLES);
            column_term += unpacked.column_terms[block] * AT(Ints, steps + PAIRED * LANES);
        }
        for (int64_t done = 0; done < pass.rows; done += TILE) {
            Tile tile = find_tile(job, pass.first_row + done, index);
            prefetch_share(&pass, share);
#define ADD_SUPERBLOCK(rows) \
    add_superblock(pass.totals + done, &unpacked, &superblock, &tile, column_term, rows)
            FOR_ROWS(pass.rows - done, TILE, ADD_SUPERBLOCK);
        }
    }
}

void THIS_BUILD(sum_by_winograd)(Totals *totals, const MatMulJob *job, const Piece *piece,
                                 int64_t rows_before, int64_t rows) {
    const uint8_t *panel = find_panel(job, piece->expert, piece->panel);
    Pass pass = {totals, piece->first_row + rows_before, rows,
                 plan_prefetch(job, piece, rows_before, rows).next};
    memset(totals, 0, ROUND_UP(rows, TILE) * sizeof(Totals));
    if (job->matrix.has_steps) return sum_superblocks(pass, job, panel);
    if (job->matrix.block_size == RUN) return sum_groups(pass, job, panel, RUN);
    sum_groups(pass, job, panel, 2 * RUN);
}
#endif
