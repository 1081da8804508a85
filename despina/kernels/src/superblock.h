/* Reads the two levels of scales that a panel has for each 256 weights of a column. */
#pragma once

#include "codes.h"

/* A superblock of a panel. */
typedef struct {
    const uint8_t *floats, *steps, *minimums, *codes;
    int num_minimum_pairs, minimum_shift;
    Ints table, minimum_mask;
    /* What `read_step` gives, once the codes are unpacked. */
    _Alignas(CACHE_LINE) int32_t unpacked_steps[MAX_BLOCKS][PANEL];
} Superblock;

INLINE void open_superblock(Superblock *superblock, const MatMulJob *job, const uint8_t *header,
                            int block_size, int bits) {
    int num_blocks = SUPERBLOCK / block_size;
    bool shares_bytes = bits == 2;
    superblock->floats = header;
    superblock->steps = header + floats_bytes(&job->matrix);
    superblock->minimums = superblock->steps + (shares_bytes ? 0 : num_blocks * PANEL);
    superblock->codes = header + header_bytes(&job->matrix);
    superblock->num_minimum_pairs = job->matrix.has_minimums ? num_blocks / 2 : 0;
    superblock->minimum_shift = shares_bytes ? 4 : 0;
    superblock->minimum_mask = splat_int(shares_bytes ? 0x000f000f : 0x00ff00ff);
    superblock->table = load_table(job);
}

/* What a tile's rows bring to a superblock. */
typedef struct {
    const int8_t *x;
    const GroupScale *scales;
    const BlockSums *blocks;
} Tile;

/* `row` is its first. */
INLINE Tile find_tile(const MatMulJob *job, int64_t row, int64_t superblock) {
    int64_t group = row * job->num_groups + superblock * TILE;
    const int8_t *x = job->quantized + row * job->padded_depth + superblock * SUPERBLOCK * TILE;
    return (Tile){x, job->scales + group, job->block_sums + group};
}

/* A load that starts a few bytes off moves a byte to either end of its lane, for nothing.
 * For narrow sums, a step is in both halves of its lane. */
INLINE Ints read_step(const Superblock *superblock, uint64_t block, int column, Coding coding) {
    if (coding.is_unpacked) return AT(Ints, superblock->unpacked_steps[block] + column);
    const uint8_t *bytes = superblock->steps + block / 4 * LANE_STRIDE + block % 4 + 4 * column;
    Ints step = coding.bits == 2 ? AT(Ints, bytes) & 15 : AT(Ints, bytes - 3) >> 24;
    return coding.is_narrow ? in_both_halves(step) : step;
}

/* Two to a lane, in the order of `BlockSums.sums`. */
INLINE Ints read_minimums(const Superblock *superblock, unsigned pair, int column) {
    const uint8_t *bytes = superblock->minimums + pair / 2 * LANE_STRIDE + pair % 2 + 4 * column;
    return AT(Ints, bytes) >> superblock->minimum_shift & superblock->minimum_mask;
}

INLINE Scales scales_of(const Superblock *superblock, const Tile *tile) {
    return (Scales){tile->scales, superblock->floats, 2};
}

INLINE void subtract_minimums(Totals *totals, const Superblock *superblock, const Tile *tile,
                              int column, int rows) {
    Ints sums[TILE][VECTORS];
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < VECTORS; v++) sums[r][v] = splat_int(0);
    int pair = 0;
    do {
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            Ints minimums = read_minimums(superblock, pair, column + v * LANES);
            UNROLLED for (int r = 0; r < rows; r++)
                sums[r][v] = dot_shorts(sums[r][v], minimums,
                                        splat_int(AT(Lane, tile->blocks[r].sums + 2 * pair)));
        }
    } while (++pair < superblock->num_minimum_pairs);
    add_scaled(totals, sums, scales_of(superblock, tile), column, rows, OF_MINIMUMS);
}
