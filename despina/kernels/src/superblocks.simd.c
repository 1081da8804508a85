/* Products with weights whose scales have two levels. Steps are whole numbers, so a superblock's
 * sum is an exact integer. It is therefore the same whichever way it is reached: a few rows unpack
 * the codes in registers, and more rows share a copy that has been unpacked into the L1 cache. */
#include "superblock.h"

/* With a small tile, one that is full gains nothing from staying in registers. */
enum { FEW_ROWS = TILE > 4 ? TILE : 2 };

/* The sums of step * level * x. */
INLINE void sum_blocks(Ints wholes[][VECTORS], const Superblock *superblock, const Tile *tile,
                       int column, Prefetcher *prefetcher, int rows, int block_size,
                       Coding coding) {
    Operands operands = {tile->x, superblock->codes + 4 * column, superblock->table};
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < VECTORS; v++) wholes[r][v] = splat_int(0);
    ROLLED for (int64_t start = 0; start < SUPERBLOCK; start += RUN)
        UNROLLED for (int first = 0; first < RUN; first += block_size) {
            int64_t block = start / block_size + first / block_size;
            Ints sums[TILE][VECTORS];
            UNROLLED for (int r = 0; r < rows; r++)
                UNROLLED for (int v = 0; v < VECTORS; v++)
                    sums[r][v] = splat_int(tile->blocks[r].biases[block]);
            reorder_sums(sums, rows);
            add_run(sums, &operands, start, first, block_size, prefetcher, rows, coding);
            reorder_sums(sums, rows);
            UNROLLED for (int v = 0; v < VECTORS; v++) {
                Ints step = read_step(superblock, block, column + v * LANES, coding);
                UNROLLED for (int r = 0; r < rows; r++)
                    wholes[r][v] = coding.is_narrow ? dot_shorts(wholes[r][v], sums[r][v], step)
                                                    : wholes[r][v] + sums[r][v] * step;
            }
            /* If the two sets of sums do not fit, GCC would spill the busier one. */
            if (LANES < 16 && rows > 2) __asm__("" : : "r"(wholes) : "memory");
        }
}

/* The same sums, of bytes that have their steps in them. */
INLINE void sum_folded(Ints wholes[][VECTORS], const Superblock *superblock, const Tile *tile,
                       int column, Prefetcher *prefetcher, int rows, Coding coding) {
    Operands operands = {.x = tile->x, .codes = superblock->codes + 4 * column};
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < VECTORS; v++) wholes[r][v] = splat_int(tile->scales[r].bias);
    reorder_sums(wholes, rows);
    ROLLED for (int64_t start = 0; start < SUPERBLOCK; start += RUN)
        add_run(wholes, &operands, start, 0, RUN, prefetcher, rows, coding);
    reorder_sums(wholes, rows);
}

/* A block size of 0 stands for folded steps. */
INLINE void add_tile(Totals *totals, const Superblock *superblock, const Tile *tile,
                     Prefetcher *prefetcher, int rows, int block_size, Coding coding) {
    ROLLED for (int column = 0; column < PANEL; column += VECTORS * LANES) {
        Ints wholes[TILE][VECTORS];
        if (block_size)
            sum_blocks(wholes, superblock, tile, column, prefetcher, rows, block_size, coding);
        else
            sum_folded(wholes, superblock, tile, column, prefetcher, rows, coding);
        add_scaled(totals, wholes, scales_of(superblock, tile), column, rows, BY_COLUMN);
        if (superblock->num_minimum_pairs)
            subtract_minimums(totals, superblock, tile, column, rows);
    }
}

/* Many rows */

typedef uint8_t Unpacked[SUPERBLOCK * PANEL];
enum { UNPACKED_LINES = sizeof(Unpacked) / CACHE_LINE };

/* No byte of the result is out of range, so one product of whole lanes serves all four. */
INLINE Ints fold_step(Ints codes, Ints step, int zero) {
    Words centred = (Words)codes - in_each_byte(zero);
    Ints bytes = (Ints)(centred * (Words)step + in_each_byte(0x80));
    return SIGNED_BYTES ? bytes ^ in_each_byte(0x80) : bytes;
}

INLINE void unpack_codes(Unpacked bytes, Superblock *superblock, const MatMulJob *job,
                         int block_size, Coding coding) {
    bool folds = !SUMS_PAIRS && coding.bits <= 3 && !coding.has_table;
    int zero = zero_byte(job);
    ROLLED for (int64_t start = 0; start < SUPERBLOCK; start += RUN)
        ROLLED for (int column = 0; column < PANEL; column += VECTORS * LANES) {
            RunReader reader = {
                .run = superblock->codes + start * (PANEL * coding.bits / 8) + 4 * column,
                .table = superblock->table,
            };
            Ints steps[VECTORS];
            UNROLLED for (int quad = 0; quad < RUN / 4; quad++) {
                int64_t block = start / block_size + 4 * quad / block_size;
                UNROLLED for (int v = 0; v < VECTORS; v++) {
                    if (4 * quad % block_size) continue;
                    steps[v] = read_step(superblock, block, column + v * LANES, coding);
                    if (!folds)
                        AT(Ints, superblock->unpacked_steps[block] + column + v * LANES) = steps[v];
                }
                uint8_t *target = bytes + start * PANEL + quad * LANE_STRIDE + 4 * column;
                Ints weights[VECTORS];
                read_quad(weights, &reader, quad, NULL, coding);
                UNROLLED for (int v = 0; v < VECTORS; v++)
                    AT(Ints, target + v * sizeof(Ints)) =
                        folds ? fold_step(weights[v], steps[v], zero) : weights[v];
            }
        }
}

INLINE void add_tiles(Totals *totals, const Superblock *superblock, const MatMulJob *job,
                      int64_t first_row, int64_t index, Prefetcher prefetcher, int64_t rows,
                      int block_size, bool is_narrow) {
    Coding bytes = {.bits = 8, .is_narrow = is_narrow, .is_unpacked = true};
    for (int64_t done = 0; done < rows; done += TILE) {
        Tile tile = find_tile(job, first_row + done, index);
#define ADD_UNPACKED(count) \
    add_tile(totals + done, superblock, &tile, &prefetcher, count, block_size, bytes)
        TILE > 4 ? FOR_ROWS(rows - done, TILE, ADD_UNPACKED) : ADD_UNPACKED(TILE);
    }
}

OUTLINE void add_unpacked(Totals *totals, const Superblock *superblock, const MatMulJob *job,
                          int64_t first_row, int64_t index, Prefetcher prefetcher, int64_t rows) {
#define ADD_TILES(block_size, is_narrow) \
    add_tiles(totals, superblock, job, first_row, index, prefetcher, rows, block_size, is_narrow)
    if (folds_steps(job)) return ADD_TILES(0, false);
    if (job->matrix.block_size == STRIP)
        return is_narrow(job) ? ADD_TILES(STRIP, true) : ADD_TILES(STRIP, false);
    return is_narrow(job) ? ADD_TILES(RUN, true) : ADD_TILES(RUN, false);
}

/* Any number of rows */

INLINE void sum_panel(Totals *totals, const MatMulJob *job, const Piece *piece,
                      int64_t rows_before, int64_t rows, int block_size, Coding coding) {
    const uint8_t *header = find_panel(job, piece->expert, piece->panel);
    int64_t first_row = piece->first_row + rows_before, header_size = header_bytes(&job->matrix);
    int64_t size = header_size + SUPERBLOCK * PANEL * coding.bits / 8;
    Prefetcher prefetcher = plan_prefetch(job, piece, rows_before, rows);
    for (int64_t index = 0; index < job->num_groups; index++, header += size) {
        Superblock superblock;
        open_superblock(&superblock, job, header, block_size, coding.bits);
        if (rows > FEW_ROWS) {
            _Alignas(CACHE_LINE) Unpacked bytes;
            unpack_codes(bytes, &superblock, job, block_size, coding);
            superblock.codes = bytes;
            /* The tiles share the fetching of a superblock that lies further on. */
            Prefetcher later = {prefetcher.next + (index + 1) * size,
                                CEIL_DIV(size, CEIL_DIV(rows, TILE) * UNPACKED_LINES)};
            add_unpacked(totals, &superblock, job, first_row, index, later, rows);
            continue;
        }
        prefetch_bytes(&prefetcher, header_size);
        Tile tile = find_tile(job, first_row, index);
#define ADD_PACKED(count) \
    add_tile(totals, &superblock, &tile, &prefetcher, count, block_size, coding)
        rows == 1 ? ADD_PACKED(1) : FOR_ROWS(rows, FEW_ROWS, ADD_PACKED);
    }
}

void THIS_BUILD(sum_superblocks)(Totals *totals, const MatMulJob *job, const Piece *piece,
                                 int64_t rows_before, int64_t rows) {
    memset(totals, 0, ROUND_UP(rows, TILE) * sizeof(Totals));
#define SUM_PANEL(bits, block_size, has_table)                              \
    if (is_format(job, bits, block_size, has_table))                        \
        return sum_panel(totals, job, piece, rows_before, rows, block_size, \
                         (Coding){bits, has_table, has_narrow_blocks(bits, has_table), false});
    FOR_TWO_LEVEL_FORMATS(SUM_PANEL)
}
