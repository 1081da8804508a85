/* EncoderAttention: each token attends to its whole sequence, in both directions, and no cache is
 * kept. `encoder_schema.attention` describes the inputs.
 *
 * Queries run along the vector lanes, so a softmax never adds across them. A task is one head of a
 * span of queries. Its worker first copies that head's sequence, unless its last task did:
 *
 *   keys    [key][lanes of a head]                  rotated
 *   values  [chunk][padded size][lanes of a chunk]
 *   biases  [distance]                              by query less key; -inf outside the window
 *
 * A lane is a float, or two int16 values with a scale for each chunk. Spans and chunks are cut by
 * position in their sequence, so no result depends on the other sequences. */
#pragma once

#include "operator.h"

/* A chunk's scores for a span of queries stay in the L1 cache. */
enum { SPAN_QUERIES = 64, CHUNK_KEYS = 96, WIDEST_VECTOR = 16 };

typedef struct {
    int64_t num_heads, head_size, window;
    float scale;
    /* Added at load. */
    int64_t isa, threads;
    int64_t integer_math; /* multiply in int16, at twice the rate and about float16's precision */
} EncoderAttentionConfig;

/* `start` is the sequence's first row of the input, and `first_query` counts from there. */
typedef struct {
    int64_t start, length, head, first_query;
} QuerySpan;

/* What one step of an integer is worth. */
typedef struct {
    float keys, values;
} ChunkUnits;

typedef struct {
    _Alignas(CACHE_LINE) const QuerySpan *copied; /* whose keys and values are here */
    float *keys, *values, *biases;
    ChunkUnits *units;
    float *staging;          /* [CHUNK_KEYS][padded size] */
    float *queries, *totals; /* [padded size][queries] */
} Workspace;

typedef struct {
    EncoderAttentionConfig config;
    const float *qkv, *cos, *sin, *distance_bias;
    float *output;
    int64_t num_frequencies, max_distance;
    int64_t padded_size; /* of a head, in whole vectors */
    QuerySpan *spans;
    Workspace *workspaces; /* [worker] */
} EncoderAttentionJob;

extern Task EACH_BUILD(attend_both_ways);
