/* LowRankUpdate: y = base + x . A . B, where each row chooses its own adapter, or none.
 * It exists only at run time; runners/paged/adapters.py lays the factors out:
 *
 *   factors  for each adapter: A [depth][rank], then B [rank][columns]
 *   ranks    int64 [adapters]; 0 where an adapter leaves this projection alone
 *
 * Ranks, and the columns of B, are padded with zeros to multiples of 16. */
#pragma once

#include "operator.h"

enum { FACTOR_ALIGNMENT = 16, LOW_RANK_ROWS = 6 };

/* Neighbouring rows with the same adapter. */
typedef struct {
    const float *factors;
    int64_t rank, first_row, rows;
} RowRun;

typedef struct {
    const float *input, *base;
    float *output;
    int64_t depth, columns, padded_columns;
    RowRun *runs;
    float *staging; /* [worker][staging_size] */
    int64_t staging_size;
} LowRankJob;

extern Task EACH_BUILD(update_run);
