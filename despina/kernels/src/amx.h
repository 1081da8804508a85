/* AMX's eight tile registers, each of up to 16 rows of 64 bytes, as one block of a product:
 *
 *                  right  6 | 7      [depth / 4][columns][4] bytes
 *                        -------
 *   left  4       sums    0 | 1      [rows][columns] int32, which wrap
 *         5               2 | 3
 *   [rows][depth] bytes
 *
 * The instructions are spelled out because GCC's intrinsics hide what they read: it may drop the
 * stores that fill a configuration, and move others past a load. */
#pragma once

#include "simd.h"

enum { AMX_ROWS = 16, AMX_BYTES = 64, AMX_BLOCK = 2 * AMX_ROWS };

typedef struct {
    _Alignas(CACHE_LINE) int32_t rows[AMX_BLOCK][AMX_BLOCK];
} AmxSums;

#define AMX_MOVE(instruction, address, stride) \
    __asm__ volatile(instruction : : "r"(address), "r"((int64_t)(stride)) : "memory")
#define AMX_LOAD(tile, ...) AMX_MOVE("tileloadd (%0,%1,1), %%tmm" #tile, __VA_ARGS__)
#define AMX_STORE(tile, ...) AMX_MOVE("tilestored %%tmm" #tile ", (%0,%1,1)", __VA_ARGS__)
#define AMX_DOT_AS(signs, sums, left, right) \
    __asm__ volatile("tdpb" #signs "d %%tmm" #right ", %%tmm" #left ", %%tmm" #sums : :)

/* Which of the two factors' bytes are signed. */
typedef enum { BOTH_SIGNED, LEFT_SIGNED, RIGHT_SIGNED, NONE_SIGNED } Signs;

#define AMX_DOT(signs, ...)                                \
    switch (signs) {                                       \
    case BOTH_SIGNED: AMX_DOT_AS(ss, __VA_ARGS__); break;  \
    case LEFT_SIGNED: AMX_DOT_AS(su, __VA_ARGS__); break;  \
    case RIGHT_SIGNED: AMX_DOT_AS(us, __VA_ARGS__); break; \
    case NONE_SIGNED: AMX_DOT_AS(uu, __VA_ARGS__); break;  \
    }

/* Shapes the calling thread's tiles for depths that are sums of those in `depths`, which are
 * multiples of 16 joined by `|`. Returns the depth that one instruction then takes.
 * Other libraries shape the same registers, so no shape is kept from one task to the next. */
INLINE int64_t amx_configure(int64_t depths) {
    int64_t depth = MIN(depths & -depths, AMX_BYTES);
    struct {
        _Alignas(CACHE_LINE) uint8_t palette;
        uint8_t zeros[15];
        uint16_t bytes[16];
        uint8_t rows[16];
    } shapes = {
        .palette = 1,
        .bytes = {AMX_BYTES, AMX_BYTES, AMX_BYTES, AMX_BYTES, depth, depth, AMX_BYTES, AMX_BYTES},
        .rows = {AMX_ROWS, AMX_ROWS, AMX_ROWS, AMX_ROWS, AMX_ROWS, AMX_ROWS, depth / 4, depth / 4},
    };
    __asm__ volatile("ldtilecfg (%0)" : : "r"(&shapes) : "memory");
    return depth;
}

/* Tiles in use are saved at each context switch, and keep a core from its deepest sleep. */
INLINE void amx_release(void) { __asm__ volatile("tilerelease" : :); }

/* Both factors of a block. With up to AMX_ROWS `rows` that many are read, and otherwise all. */
typedef struct {
    const void *left, *right;
    int64_t left_stride, right_stride; /* in bytes */
    int64_t rows, depth, depth_at_once;
} AmxProduct;

INLINE void amx_zero(void) {
    __asm__ volatile("tilezero %%tmm0\n tilezero %%tmm1\n tilezero %%tmm2\n tilezero %%tmm3" : :);
}

INLINE void amx_add(const AmxProduct *p, Signs signs) {
    const char *left = p->left, *right = p->right;
    int64_t left_stride = p->left_stride, right_stride = p->right_stride, rows = p->rows;
    int64_t at_once = p->depth_at_once;
    ROLLED for (int64_t k = 0, depth = p->depth; k < depth; k += at_once) {
        AMX_LOAD(4, left + k, left_stride);
        AMX_LOAD(6, right, right_stride);
        AMX_DOT(signs, 0, 4, 6)
        AMX_LOAD(7, right + AMX_BYTES, right_stride);
        AMX_DOT(signs, 1, 4, 7)
        right += at_once / 4 * right_stride;
        if (rows <= AMX_ROWS) continue;
        AMX_LOAD(5, left + k + AMX_ROWS * left_stride, left_stride);
        AMX_DOT(signs, 2, 5, 6)
        AMX_DOT(signs, 3, 5, 7)
    }
}

INLINE void amx_store(AmxSums *sums, int64_t rows) {
    AMX_STORE(0, &sums->rows[0][0], sizeof *sums->rows);
    AMX_STORE(1, &sums->rows[0][AMX_ROWS], sizeof *sums->rows);
    if (rows <= AMX_ROWS) return;
    AMX_STORE(2, &sums->rows[AMX_ROWS][0], sizeof *sums->rows);
    AMX_STORE(3, &sums->rows[AMX_ROWS][AMX_ROWS], sizeof *sums->rows);
}

INLINE void amx_multiply(AmxSums *sums, const AmxProduct *product, Signs signs) {
    amx_zero();
    amx_add(product, signs);
    amx_store(sums, product->rows);
}
