#include "low_rank.h"

#include "lane_product.h"

_Static_assert((int)LOW_RANK_ROWS <= (int)PRODUCT_ROWS, "a run must fit one product");

void THIS_BUILD(update_run)(const void *shared, int64_t item, int64_t worker) {
    const LowRankJob *job = shared;
    const RowRun *run = &job->runs[item];
    int64_t rows = run->rows, rank = run->rank, depth = job->depth, width = job->padded_columns;
    const float *base = job->base + run->first_row * job->columns;
    float *output = job->output + run->first_row * job->columns;
    if (!rank) {
        memcpy(output, base, rows * job->columns * sizeof(float));
        return;
    }
    const Lane *x = (const Lane *)job->input + run->first_row * depth;
    const Lane *a = (const Lane *)run->factors, *b = a + depth * rank;
    float *update = job->staging + worker * job->staging_size;
    Lane *inner = (Lane *)update + rows * width;
    multiply(&(Product){x, a, inner, depth, rank, rank, rows, rank, depth}, false);
    multiply(&(Product){inner, b, (Lane *)update, rank, width, width, rows, width, rank}, false);
    for (int64_t r = 0; r < rows; r++, base += job->columns, output += job->columns)
        for (int64_t c = 0; c < job->columns; c++) output[c] = base[c] + update[r * width + c];
}
