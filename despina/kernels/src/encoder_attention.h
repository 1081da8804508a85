/* EncoderAttention: each token attends to its whole sequence, in both directions, and no cache is
 * kept. `encoder_schema.attention` describes the inputs.
 *
 * A task is one head of one span of a sequence. It first copies what that span can see:
 *
 *   keys    [head_size][key_stride]      transposed, and rotated
 *   values  [keys][padded_head_size]
 *   biases  [distances]                  by key less query; minus infinity outside the window
 *
 * Spans are cut by position in their sequence, so no result depends on the other sequences. */
#pragma once

#include "operator.h"

enum { SPAN_TOKENS = 512, QUERY_TILE = 6, WIDEST_VECTOR = 16 };

typedef struct {
    int64_t isa, threads, num_heads, head_size, window;
    float scale;
} EncoderAttentionConfig;

/* Both ranges are of rows of the input. */
typedef struct {
    int64_t first_query, num_queries, first_key, num_keys;
} QuerySpan;

typedef struct {
    float *keys, *values, *biases;
    float *queries, *scores, *results; /* each [QUERY_TILE][...] */
} Workspace;

typedef struct {
    EncoderAttentionConfig config;
    const float *qkv, *cos, *sin, *distance_bias;
    float *output;
    int64_t num_frequencies, max_distance, padded_head_size;
    QuerySpan *spans;
    Workspace *workspaces; /* [worker] */
} EncoderAttentionJob;

/* Leaves a vector of zeros after the last key, for a product that starts between two vectors. */
static inline int64_t key_stride(int64_t num_keys) {
    return ROUND_UP(num_keys, WIDEST_VECTOR) + WIDEST_VECTOR;
}

extern Task EACH_BUILD(attend_both_ways);
