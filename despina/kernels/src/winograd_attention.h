/* Attention's int16 products by Winograd's inner product, which winograd.simd.c explains. Here x
 * and y are neighbouring lanes of a row, and a and b those of a column. With a' = a - c,
 *
 *   xa + yb  =  (x + b')(y + a')  -  (x - c)(y - c)  -  (a'b' - cc)
 *
 * The centre c is the middle of a row's range, so that each factor fits an int16. */
#pragma once

#include "kv_codec.h"
#include "lane_product.h"

/* Queries are within WINOGRAD_QUERY_PEAK of zero, and weights of WEIGHT_CENTRE. */
enum { WINOGRAD_QUERY_PEAK = INT16_MAX - (int)KV_LIMIT, WEIGHT_CENTRE = 1 << 14 };
enum { WINOGRAD_FEWEST_ROWS = 24, WINOGRAD_MOST_ROWS = 12 };

/* Half of a patch's columns are multiplied as usual, and half are paired. */
enum { PATCH_ROWS = 4, PATCH_COLUMNS = PRODUCT_VECTORS * LANES };
enum { PLAIN_VECTORS = PRODUCT_VECTORS / 2 };

typedef int16_t AllShorts VECTOR(int16_t, 2 * LANES);

INLINE Ints add_shorts(Ints a, Ints b) {
    typedef uint16_t Wrapping VECTOR(uint16_t, 2 * LANES);
    return (Ints)((Wrapping)a + (Wrapping)b);
}

INLINE Ints from_centre(Ints x, int centre) {
    return add_shorts(x, splat_int((uint16_t)-centre * 0x10001u));
}

/* A slot that no row sees may hold anything, which must not make its neighbour's sum overflow. */
INLINE Ints centre_in_place(Lane *lanes, int centre) {
    AllShorts x = AT(AllShorts, lanes);
    x &= (x >= -(int16_t)KV_LIMIT) & (x <= (int16_t)KV_LIMIT);
    return AT(Ints, lanes) = from_centre((Ints)x, centre);
}

/* Centres the paired columns of a product's `b`, and adds a row with minus each one's own term. */
OUTLINE void pair_for_winograd(Lane *b, int64_t stride, int64_t columns, int64_t depth,
                               int centre) {
    for (int64_t column = 0; column < columns; column += LANES) {
        if (column % PATCH_COLUMNS < PLAIN_VECTORS * LANES) continue;
        Lane *lanes = b + column;
        Ints term = {0};
        for (int64_t d = 0; d < depth; d += 2, lanes += 2 * stride)
            term = dot_shorts(term, centre_in_place(lanes, centre),
                              centre_in_place(lanes + stride, centre));
        AT(Words, lanes) = (uint32_t)(depth * centre * centre) - (Words)term;
    }
}

/* In every lane. */
INLINE Words row_term(const Lane *row, int64_t depth, int centre) {
    Ints terms = {0}, is_even = (lane_numbers() & 1) == 0;
    ROLLED for (int64_t d = 0; d < depth; d += LANES) {
        Ints x = from_centre(AT(Ints, row + d), centre);
        terms = dot_shorts(terms, x, (Ints)swap_lanes((Floats)x, 1));
    }
    Words sums = (Words)(terms & is_even);
    UNROLLED for (int bit = 1; bit < LANES; bit *= 2) sums += (Words)swap_lanes((Floats)sums, bit);
    return sums;
}

INLINE void multiply_paired_patch(const Product *p, int64_t row, int64_t column,
                                  const Words *row_terms) {
    const Lane *a = p->a + row * p->a_stride, *b = p->b + column;
    const Lane *column_terms = b + p->depth * p->b_stride;
    Ints sums[PATCH_ROWS][PRODUCT_VECTORS];
    UNROLLED for (int r = 0; r < PATCH_ROWS; r++)
        UNROLLED for (int v = 0; v < PRODUCT_VECTORS; v++)
            sums[r][v] = v < PLAIN_VECTORS ? (Ints){0} : AT(Ints, column_terms + v * LANES);
    for (int64_t d = 0; d < p->depth; d += 2, b += 2 * p->b_stride) {
        Ints first[PRODUCT_VECTORS], second[PRODUCT_VECTORS];
        UNROLLED for (int v = 0; v < PRODUCT_VECTORS; v++)
            first[v] = load_once(b + v * LANES), second[v] = load_once(b + p->b_stride + v * LANES);
        UNROLLED for (int r = 0; r < PATCH_ROWS; r++) {
            const Lane *pair = a + r * p->a_stride + d;
            Ints x = pinned(splat_int(pair[0])), y = pinned(splat_int(pair[1]));
            UNROLLED for (int v = 0; v < PRODUCT_VECTORS; v++)
                sums[r][v] = v < PLAIN_VECTORS
                    ? dot_shorts(dot_shorts(sums[r][v], x, first[v]), y, second[v])
                    : dot_shorts(sums[r][v], add_shorts(x, second[v]), add_shorts(y, first[v]));
        }
    }
    Lane *out = p->out + row * p->out_stride + column;
    int64_t out_stride = p->out_stride;
    UNROLLED for (int r = 0; r < PATCH_ROWS; r++)
        UNROLLED for (int v = 0; v < PRODUCT_VECTORS; v++)
            AT(Words, out + r * out_stride + v * LANES) =
                (Words)sums[r][v] - (v < PLAIN_VECTORS ? (Words){0} : row_terms[r]);
}

/* Rows and columns are rounded up to whole patches. The depth is a whole number of vectors. */
OUTLINE void multiply_by_winograd(const Product *p, int centre) {
    for (int64_t row = 0; row < p->rows; row += PATCH_ROWS) {
        Words row_terms[PATCH_ROWS];
        UNROLLED for (int r = 0; r < PATCH_ROWS; r++)
            row_terms[r] = row_term(p->a + (row + r) * p->a_stride, p->depth, centre);
        for (int64_t column = 0; column < p->columns; column += PATCH_COLUMNS)
            multiply_paired_patch(p, row, column, row_terms);
    }
}
