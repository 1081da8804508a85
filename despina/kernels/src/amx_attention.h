/* A `Product` of int16 values on AMX. Its depth is a multiple of 8 lanes, and its columns of 16. */
#pragma once

#include "lane_product.h"

/* Fewer rows than fill a tile would not repay the splitting. */
enum { AMX_FEWEST_ROWS = 16, AMX_MOST_ROWS = 32 };

/* Rewrites a product's `b` in place, once for all the rows that it will be multiplied with. */
void THIS_BUILD(split_for_amx)(Lane *b, int64_t stride, int64_t columns, int64_t depth);

/* It may read 16 lanes past the end of a row of `a` or `b`, and ignores them. */
void THIS_BUILD(multiply_on_amx)(const Product *p);
