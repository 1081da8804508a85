/* The small matrix product behind both halves of attention. A lane is 32 bits: one float, or with
 * integer math two int16 values that are neighbours along the summed axis.
 *
 * Every output is summed in index order, so it does not depend on the rows computed beside it. */
#pragma once

#include "simd.h"

enum { PRODUCT_ROWS = 6, PRODUCT_VECTORS = LANES == 16 ? 4 : 2 };

/* out[rows][columns] = a[rows][depth] . b[depth][columns]; strides count lanes. */
typedef struct {
    const Lane *a, *b;
    Lane *out;
    int64_t a_stride, b_stride, out_stride;
    int64_t rows, columns, depth;
} Product;

INLINE Ints add_product(Ints sum, Ints a, Ints b, bool integer) {
    return integer ? dot_shorts(sum, a, b) : (Ints)fused((Floats)a, (Floats)b, (Floats)sum);
}

/* The value of a finished sum. */
INLINE Floats read_sums(const void *sums, bool integer) {
    return integer ? CONVERT(AT(Ints, sums), Floats) : AT(Floats, sums);
}

INLINE void multiply_patch(const Product *p, int64_t column, int rows, int vectors, bool integer) {
    Ints sums[PRODUCT_ROWS][PRODUCT_VECTORS];
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] = (Ints){0};
    const Lane *b = p->b + column;
    for (int64_t d = 0; d < p->depth; d++, b += p->b_stride) {
        Ints right[PRODUCT_VECTORS];
        UNROLLED for (int v = 0; v < vectors; v++) right[v] = load_once(b + v * LANES);
        UNROLLED for (int r = 0; r < rows; r++) {
            Ints left = splat_int(p->a[r * p->a_stride + d]);
            UNROLLED for (int v = 0; v < vectors; v++)
                sums[r][v] = add_product(sums[r][v], left, right[v], integer);
        }
    }
    Lane *out = p->out + column;
    int64_t out_stride = p->out_stride;
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < vectors; v++)
            AT(Ints, out + r * out_stride + v * LANES) = sums[r][v];
}

INLINE void multiply_rows(const Product *p, int rows, bool integer) {
    int64_t column = 0;
    for (; column + PRODUCT_VECTORS * LANES <= p->columns; column += PRODUCT_VECTORS * LANES)
        multiply_patch(p, column, rows, PRODUCT_VECTORS, integer);
    for (; PRODUCT_VECTORS > 2 && column + LANES < p->columns; column += 2 * LANES)
        multiply_patch(p, column, rows, 2, integer);
    for (; column < p->columns; column += LANES) multiply_patch(p, column, rows, 1, integer);
}

INLINE void multiply_as(const Product *p, bool integer) {
    switch (p->rows) {
    case 1: multiply_rows(p, 1, integer); break;
    case 2: multiply_rows(p, 2, integer); break;
    case 3: multiply_rows(p, 3, integer); break;
    case 4: multiply_rows(p, 4, integer); break;
    case 5: multiply_rows(p, 5, integer); break;
    default: multiply_rows(p, PRODUCT_ROWS, integer);
    }
}

/* Columns are rounded up to whole vectors. */
OUTLINE void multiply(const Product *p, bool integer) {
    if (integer)
        multiply_as(p, true);
    else
        multiply_as(p, false);
}
