/* Router, and the two forms that a stored Experts takes at load: FloatExperts and PackedExperts.
 * kernels/schema.py says what they compute.
 *
 * Each of a token's choices becomes one row, and the rows are sorted by expert:
 *
 *   rows     | expert 0: tokens 2 5 7 - | expert 3: tokens 0 2 - - | ...    (- pads a tile)
 *   weights  [expert][column][depth] as floats, or [expert][panel] as matmul.h draws them
 *
 * The first matmul is shared out by expert and panel. The second is shared out by panel alone, and
 * each goes through the experts in order, so a token's sum is the same in any batch. For few
 * tokens, or where groups of threads hold whole experts, the second is done like the first, and
 * then added up so. */
#pragma once

#include "matmul.h"

enum { MAX_EXPERTS = 1 << 12, MAX_TOP_K = 64 };
enum { SOFTMAX, SIGMOID };

/* One work item of the router scores this many tokens for this many experts. */
enum { ROUTER_TOKENS = 24, ROUTER_EXPERTS = 8 };

typedef struct {
    int64_t isa, threads;
    int64_t num_experts, top_k, scoring, renormalize, num_groups, top_groups;
    float epsilon;
} RouterConfig;

typedef struct {
    RouterConfig config;
    int64_t num_tokens, depth;
    const float *input, *weight, *bias, *choice_bias, *gains;
    float *scores; /* [token][expert] */
    float *shares;
    int32_t *ids;
} RouterJob;

/* Neighbouring rows with the same expert: few enough to stay in the L2 cache. */
typedef struct {
    int64_t expert, first_row, rows;
} Band;

/* One of the two matmuls, with sorted rows. It is packed unless it has `floats`. */
typedef struct {
    MatMulJob matmul;
    const float *floats;
} Projection;

static inline int64_t all_columns(const PackedMatrix *matrix, int64_t num_experts) {
    return num_experts * matrix->columns * (PANEL / panel_width(&matrix->activation));
}

/* Points a projection, whose matrix is known, at every expert's weights in `inputs[weights]`. */
OrtStatus *bind_projection(Projection *projection, const Tensor *inputs, int weights,
                           int64_t num_experts, bool is_packed);

typedef struct {
    Projection up, down;
    int64_t num_tokens, top_k, num_bands, max_band_rows;
    Band *bands;
    int32_t *row_of_choice, *token_of_row;
    float *share_of_row;
    float *sums; /* [worker][num_tokens + max_band_rows][PANEL] */
    float *output;
} ExpertsJob;

typedef struct {
    Task *score_experts, *choose_experts;
    Task *spread_token, *multiply_up, *quantize_inner, *multiply_down, *sum_panel;
    void (*multiply)(const Projection *projection, const Piece *piece, const int32_t *input_of_row);
} ExpertsKernels;

extern const ExpertsKernels EACH_BUILD(experts_kernels);
