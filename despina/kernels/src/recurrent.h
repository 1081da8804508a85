/* ShortConv, GatedDeltaScan and Mamba2Scan. kernels/schema.py says what they compute.
 *
 *   pool         [slot][layer], with each layer's state at its `pool_offset`
 *   convolution  [taps - 1 + MAX_LOGGED][channel]: the latest inputs, oldest first, then the log
 *   scan         [head][panel][key_size][32 value columns], then the log
 *   scan's log   [MAX_LOGGED] of: updates [head][panel][32], keys [key head][key_size], decays [head]
 *
 * A log has what the next few tokens did to the state, in about a fortieth of its size for each. So
 * a draft is undone by replaying only its accepted tokens, which gives the very same bits.
 *
 * No column of a head's state depends on another, so a panel runs through a whole span by itself
 * and stays in the L1 cache. Tokens are taken one by one, so a span may be cut anywhere. */
#pragma once

#include "operator.h"

enum { STATE_PANEL = 32, MAX_TAPS = 16, MAX_KEY_SIZE = 1024 };

/* A target that sends a token to the log of the slot before it, and how many a log holds. */
enum { LOGGED = -2, MAX_LOGGED = 4 };

/* The channels that one work item convolves. */
enum { CONV_BAND = 1024 };

/* Where one layer's states are. The operator has checked every index. */
typedef struct {
    char *pool;
    int64_t slot_bytes, num_sequences, num_tokens;
    const int64_t *positions;
    const int32_t *starts, *sources, *targets;
    bool has_replays; /* each source is then a pair: the slot, and how many tokens of its log */
} States;

static inline int64_t source_slot(const States *states, int64_t sequence) {
    return states->sources[sequence << states->has_replays];
}

static inline int64_t num_replayed(const States *states, int64_t sequence) {
    return states->has_replays ? states->sources[2 * sequence + 1] : 0;
}

/* Null for a span that starts from zeros. */
static inline const float *source_state(const States *states, int64_t sequence) {
    if (!states->positions[states->starts[sequence]]) return NULL;
    return (const float *)(states->pool + source_slot(states, sequence) * states->slot_bytes);
}

/* Null where the state after the token is not kept. */
static inline float *target_state(const States *states, int64_t token) {
    int64_t slot = states->targets[token];
    return slot < 0 ? NULL : (float *)(states->pool + slot * states->slot_bytes);
}

/* A token's entry in a log that begins `offset` floats into the state. Null if it has none. */
static inline float *log_entry(const States *states, int64_t token, int64_t offset, int64_t size) {
    int64_t age = 0;
    while (states->targets[token - age] == LOGGED) age++;
    return age ? target_state(states, token - age) + offset + (age - 1) * size : NULL;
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
    /* In floats: where the log is in a slot, and where the keys and decays are in an entry. */
    int64_t log_offset, entry_size, logged_keys, logged_decays;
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
