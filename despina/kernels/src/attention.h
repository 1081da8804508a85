/* PagedAttention: what the operator hands to its kernels, and the layout of the pool.
 *
 *   pool   [block][layer][kv head][page]       a page is 16 tokens of one head
 *   page   keys          [key_dims][16]        tokens run along the vector lanes
 *          values        [16][value_dims]
 *          key scales    float [16]            a token's key is its stored row times its scale
 *          value scales  float [16]
 *
 * Both are the head size, padded with zeros to a multiple of 16. But in latent attention the key is
 * only the part that rope turns, and the value is the latent, which has a query of its own too. */
#pragma once

#include "operator.h"

enum { PAGE = 16, MAX_HEAD_SIZE = 512 };

/* The context is cut into chunks of this many tokens, at fixed absolute positions. Each has a
 * softmax of its own, and a row merges those in one order. So any thread may take any chunk. */
enum { CHUNK = 128 };

enum { KV_FLOAT32, KV_FLOAT16, KV_INT8, KV_FP8_E4M3, KV_FP8_E5M2 };

typedef struct {
    /* Stored with the graph; schema.py explains them. */
    int64_t num_heads, num_kv_heads, head_size, rotary_interleaved, window, latent_size;
    float scale, softcap, qk_norm_epsilon;
    /* Added at load. */
    int64_t isa, threads, kv_dtype, block_size, pool_offset;
    int64_t first_seen;   /* a token sees none before this position, unless it is one of them */
    int64_t integer_math; /* multiply in int16, at twice the rate and about float16's precision */
} AttentionConfig;

/* One chunk's softmax for one query row. */
typedef struct {
    float weight_sums[PAGE]; /* the denominator, still spread over lanes */
    float max_score;
    float unit; /* what one step of the mixed values is worth */
} ChunkSoftmax;

/* All that a chunk gives a row, kept until another thread merges it. */
typedef struct {
    ChunkSoftmax softmax;
    _Alignas(CACHE_LINE) char mixed[]; /* [value_dims] lanes */
} Partial;

/* Some new tokens, as seen by the query heads of one KV head, and the part [start, end) of their
 * context. If that is only a piece of it, the tile leaves partials. The tokens are neighbours in
 * one sequence, or those of several that have the same blocks before `shared_end`. */
typedef struct {
    const int32_t *tokens;
    int64_t num_tokens, kv_head, start, end, shared_end;
    char *partials; /* [chunk][row] */
} Tile;

/* A query row whose context was split, and its partials from the first chunk that it sees on. */
typedef struct {
    int64_t token, head, stride;
    const char *partials;
} SplitRow;

/* [token][head][head_size] */
typedef struct {
    const float *data;
    int64_t stride, head_size;
} Rows;

typedef struct {
    AttentionConfig config;
    int64_t key_dims, value_dims, query_dims; /* the last includes a latent query's */
    int64_t value_size, group_size, page_bytes, block_bytes, rotary_size;
    char *pool; /* this layer's part of block 0 */
    const int64_t *positions;
    const int64_t *last_visible; /* by token: its own position, unless it sees ahead */
    Rows queries, keys, values; /* no keys or values where another layer has written them */
    Rows latent_queries;
    const float *cos, *sin, *query_norm, *key_norm, *value_norm, *sinks;
    float *output;
    const int32_t **block_table_of_token;
    Tile *tiles;
    SplitRow *split_rows;
    int64_t num_tiles, num_split_rows, max_tile_rows;
    char *workspaces;
    size_t workspace_bytes;
} AttentionJob;

typedef struct {
    Task *write_token, *attend_tile, *merge_row;
    size_t (*workspace_bytes)(const AttentionJob *job);
} AttentionKernels;

extern const AttentionKernels EACH_BUILD(attention_kernels);

/* Borrows the job's scratch, and cuts the sequences, which have been checked, into tiles. */
OrtStatus *plan_attention(AttentionJob *job, const AttentionKernels *kernels, const Tensor *starts,
                          const Tensor *block_tables);

static inline int64_t element_bytes(int64_t kv_dtype) {
    return kv_dtype == KV_FLOAT32 ? 4 : kv_dtype == KV_FLOAT16 ? 2 : 1;
}

static inline int64_t first_visible(const AttentionJob *job, int64_t position) {
    int64_t first = MIN(position, job->config.first_seen);
    return job->config.window ? MAX(first, position + 1 - job->config.window) : first;
}

static inline int64_t partial_bytes(const AttentionJob *job) {
    return sizeof(Partial) + job->value_dims * sizeof(float);
}

static inline char *find_page(const AttentionJob *job, const int32_t *block_table, int64_t kv_head,
                              int64_t position) {
    int32_t block_size = job->config.block_size;
    int64_t page = (kv_head * block_size + (int32_t)position % block_size) / PAGE;
    return job->pool + block_table[(int32_t)position / block_size] * job->block_bytes +
           page * job->page_bytes;
}

static inline float *page_scales(const AttentionJob *job, const char *page) {
    return (float *)(page + job->page_bytes) - 2 * PAGE;
}
