/* ShortConv, GatedDeltaScan and Mamba2Scan. kernels/schema.py says what they compute.
 *
 *   pool         [slot][layer], with each layer's state at its `pool_offset`
 *   convolution  [taps - 1][channel]: the latest inputs, oldest first
 *   scan         [head][panel][key_size][32 value columns]
 *
 * No column of a head's state depends on another, so a panel runs through a whole span by itself
 * and stays in the L1 cache. Tokens are taken one by one, so a span may be cut anywhere. */
#pragma once

#include "operator.h"

enum { STATE_PANEL = 32, MAX_TAPS = 16, MAX_KEY_SIZE = 1024 };

/* The channels that one work item convolves. */
enum { CONV_BAND = 1024 };

/* Where one layer's states are. The operator has checked every index. */
typedef struct {
    char *pool;
    int64_t slot_bytes, num_sequences, num_tokens;
    const int64_t *positions;
    const int32_t *starts, *sources, *targets;
} States;

/* Null for a span that starts from zeros. */
static inline const float *source_state(const States *states, int64_t sequence) {
    if (!states->positions[states->starts[sequence]]) return NULL;
    return (const float *)(states->pool + states->sources[sequence] * states->slot_bytes);
}

/* Null where the state after the token is not kept. */
static inline float *target_state(const States *states, int64_t token) {
    int64_t slot = states->targets[token];
    return slot < 0 ? NULL : (float *)(states->pool + slot * states->slot_bytes);
}

typedef struct {
    int64_t isa, threads, pool_offset;
    int64_t channels, taps, first_column, gated;
} ConvConfig;

typedef struct {
    ConvConfig config;
    States states;
    const float *rows, *weight, *bias;
    int64_t row_width;
    int32_t *sequence_of_token;
    float *output;
} ConvJob;

typedef struct {
    int64_t isa, threads, pool_offset;
    int64_t num_heads, num_key_heads, key_size, value_size;
    float epsilon, min_step, max_step;
} ScanConfig;

/* Some columns of a wider tensor. */
typedef struct {
    const float *data;
    int64_t stride;
} Columns;

/* How much of a head's state a token keeps, and how strongly it writes. */
typedef struct {
    float decay, strength;
} Step;

typedef struct {
    ScanConfig config;
    States states;
    bool is_delta;
    int64_t num_panels; /* of one head */
    Columns queries, keys, values, gates, steps, strengths;
    const float *decay_rate, *step_bias, *norm, *skip;
    float *queries_and_keys; /* [key head][token][query | key] */
    Step *prepared_steps;    /* [head][token] */
    float *panels;           /* [worker][key_size][STATE_PANEL] */
    float *output;
} ScanJob;

typedef struct {
    Task *convolve_band, *prepare_token, *scan_panel, *finish_token;
} RecurrentKernels;

extern const RecurrentKernels EACH_BUILD(recurrent_kernels);
