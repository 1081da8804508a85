/* Attention over the pool. Prefill and decode are one algorithm: a decode is a tile of one token.
 *
 * A tile walks its context chunk by chunk. Each query row takes the softmax of the part of a chunk
 * that it may see, and merges that into a running one. What a row may not see adds exact zeros, so
 * the row's result is the same in any tile. */
#include "chunk.h"
#include "heads.h"

/* Lower than any score, and finite, so that the difference of two of them is zero. */
#define NO_SCORE -1e30f

typedef struct {
    Floats weight_sums; /* the softmax denominator, still spread over lanes */
    int64_t first, last; /* the positions that it sees */
    float max_score, query_scale, latent_query_scale;
    char padding[CACHE_LINE - 28];
} RowState;

/* For the few rows that are being folded. */
typedef struct {
    float scores[PRODUCT_ROWS][CHUNK], latent_scores[PRODUCT_ROWS][CHUNK];
    Lane weights[PRODUCT_ROWS][CHUNK];
    Lane mixed[PRODUCT_ROWS * MAX_HEAD_SIZE];
} Staging;

/* A thread's working memory. */
typedef struct {
    const AttentionJob *job;
    Staging *staging;
    Lane *keys;    /* [query_dims][KEY_STRIDE], or half as many rows of pairs */
    Lane *values;  /* [CHUNK][value_dims], likewise */
    Lane *queries; /* [rows][query_dims] */
    float *totals; /* [rows][value_dims] */
    RowState *rows;
} Workspace;

static size_t workspace_bytes(const AttentionJob *job) {
    int64_t rows = job->max_tile_rows;
    int64_t lanes = (KEY_STRIDE + rows) * job->query_dims + (CHUNK + rows) * job->value_dims;
    return sizeof(Staging) + rows * sizeof(RowState) + lanes * sizeof(Lane);
}

static Workspace open_workspace(const AttentionJob *job, int64_t worker) {
    Workspace w = {.job = job};
    w.staging = (Staging *)(job->workspaces + worker * job->workspace_bytes);
    w.keys = (Lane *)(w.staging + 1);
    w.values = w.keys + KEY_STRIDE * job->query_dims;
    w.queries = w.values + CHUNK * job->value_dims;
    w.totals = (float *)(w.queries + job->max_tile_rows * job->query_dims);
    w.rows = (RowState *)(w.totals + job->max_tile_rows * job->value_dims);
    return w;
}

INLINE void store_shorts(Lane *lanes, const float *values, int64_t count, float factor) {
    for (int64_t i = 0; i < count; i += LANES)
        AT(Shorts, lanes + i / 2) = CONVERT(round_low(AT(Floats, values + i), factor), Shorts);
}

/* Returns what a step of the lanes is worth. With integers, a query is scaled as far as its values
 * fit int16 and its product with any key fits int32. */
static float store_query(Lane *lanes, const float *query, int64_t dims, bool integer) {
    if (!integer) {
        memcpy(lanes, query, dims * sizeof(float));
        return 1;
    }
    Floats magnitudes = {0};
    for (int64_t d = 0; d < dims; d += LANES) magnitudes += absolute(AT(Floats, query + d));
    float scale = MAX(largest_magnitude(query, dims) / INT16_MAX,
                      sum_lanes(magnitudes) / (INT32_MAX / (int32_t)KV_LIMIT - MAX_HEAD_SIZE));
    store_shorts(lanes, query, dims, 1 / MAX(scale, 1e-30f));
    return scale;
}

static void start_row(const Workspace *w, int64_t row, int64_t token, int64_t head) {
    const AttentionJob *job = w->job;
    memset(w->totals + row * job->value_dims, 0, job->value_dims * sizeof(float));
    w->rows[row] = (RowState){.max_score = NO_SCORE,
                              .first = first_visible(job, job->positions[token]),
                              .last = job->last_visible[token]};
    if (job->sinks) { /* as if the row had already seen one token, whose value is zero */
        w->rows[row].max_score = job->sinks[head] * LOG2_E;
        w->rows[row].weight_sums[0] = 1;
    }
}

static void load_query(const Workspace *w, int64_t row, int64_t token, int64_t head) {
    const AttentionJob *job = w->job;
    float query[MAX_HEAD_SIZE], scale = job->config.scale * LOG2_E;
    Lane *lanes = w->queries + row * job->query_dims;
    bool integer = job->config.integer_math;
    read_head(query, job, job->queries, token, head, job->query_norm);
    rotate_head(query, job, token);
    w->rows[row].query_scale = scale * store_query(lanes, query, job->key_dims, integer);
    if (!job->config.latent_size) return;
    read_head(query, job, job->latent_queries, token, head, NULL);
    w->rows[row].latent_query_scale =
        scale * store_query(lanes + job->key_dims, query, job->value_dims, integer);
}

/* A row's view of a chunk. Slots outside [first, end) may hold anything, even NaN. A `plain` view
 * sees them all and has no soft cap or latent, which is the case worth its own code. */
typedef struct {
    const Chunk *chunk;
    int32_t first, end, count;
    bool plain, integer;
} View;

/* Turns a row's sums into scores, in powers of two, and returns the largest. */
INLINE float scale_scores(const Workspace *w, const RowState *row, int64_t staged, View view) {
    float *scores = w->staging->scores[staged], *latent_scores = w->staging->latent_scores[staged];
    float cap = view.plain ? 0 : w->job->config.softcap * LOG2_E, query_scale = row->query_scale;
    Floats best = splat(NO_SCORE);
    ROLLED for (int32_t i = 0; i < view.count; i += LANES) {
        Floats sums = read_sums(scores + i, view.integer);
        Floats score = sums * key_scales(view.chunk, i) * query_scale;
        if (!view.plain && w->job->config.latent_size)
            score += read_sums(latent_scores + i, view.integer) * value_scales(view.chunk, i) *
                     row->latent_query_scale;
        if (cap) score = cap * (2 * sigmoid(score * (2 / cap)) - 1);
        Ints slots = lane_numbers() + i, seen = (slots >= view.first) & (slots < view.end);
        if (!view.plain) score = choose(seen, score, splat(-INFINITY));
        best = larger(best, AT(Floats, scores + i) = score);
    }
    return max_lanes(best);
}

/* Writes each slot's weight times its value's scale. Integer weights will sum to INT16_MAX. */
INLINE void weigh(ChunkSoftmax *found, const float *scores, float *weights, View view) {
    float max_score = found->max_score;
    Floats sums = {0}, mass = {0};
    ROLLED for (int32_t i = 0; i < view.count; i += LANES) {
        Floats weight = power_of_two(AT(Floats, scores + i) - max_score);
        sums += weight;
        weight *= value_scales(view.chunk, i);
        if (!view.plain) weight = choose(lane_numbers() + i < view.end, weight, splat(0));
        mass += AT(Floats, weights + i) = weight;
    }
    AT(Floats, found->weight_sums) = sums;
    found->unit = view.integer ? sum_lanes(mass) * (1.0f / INT16_MAX) : 1;
}

/* Each stage ends by reducing a vector, so the rows go through it together to hide the wait. */
INLINE void softmax(const Workspace *w, const RowState *rows, int64_t num_rows, const Chunk *chunk,
                    ChunkSoftmax *found, int32_t count, bool plain, bool integer) {
    Staging *staging = w->staging;
    View view = {chunk, 0, 0, count, plain, integer};
    ROLLED for (int64_t r = 0; r < num_rows; r++) {
        view.first = rows[r].first - chunk->start;
        view.end = rows[r].last + 1 - chunk->start;
        found[r].max_score = scale_scores(w, &rows[r], r, view);
    }
    ROLLED for (int64_t r = 0; r < num_rows; r++) {
        float *weights = integer ? staging->scores[r] : (float *)staging->weights[r];
        view.end = rows[r].last + 1 - chunk->start;
        weigh(&found[r], staging->scores[r], weights, view);
    }
    ROLLED for (int64_t r = 0; integer && r < num_rows; r++)
        store_shorts(staging->weights[r], staging->scores[r], count, 1 / (found[r].unit + 1e-30f));
}

INLINE void merge(const Workspace *w, int64_t row, const ChunkSoftmax *found, const Lane *mixed,
                  bool integer) {
    RowState *state = &w->rows[row];
    float max_score = MAX(state->max_score, found->max_score);
    Floats keep = power_of_two(splat(state->max_score - max_score));
    Floats gain = power_of_two(splat(found->max_score - max_score)), unit = gain * found->unit;
    state->max_score = max_score;
    state->weight_sums = fused(AT(Floats, found->weight_sums), gain, state->weight_sums * keep);
    int64_t dims = w->job->value_dims;
    float *totals = w->totals + row * dims;
    ROLLED for (int64_t d = 0; d < dims; d += LANES)
        AT(Floats, totals + d) =
            fused(read_sums(mixed + d, integer), unit, AT(Floats, totals + d) * keep);
}

static void keep_partial(const AttentionJob *job, char *partials, int64_t row,
                         const ChunkSoftmax *found, const Lane *mixed) {
    Partial *partial = (Partial *)(partials + row * partial_bytes(job));
    partial->softmax = *found;
    memcpy(partial->mixed, mixed, job->value_dims * sizeof(Lane));
}

/* Multiplies `dims` of some rows' queries, from `first_dim` on, with the unpacked keys. */
INLINE void score_unpacked(const Workspace *w, const Lane *queries, int64_t first_dim, int64_t dims,
                           void *scores, int64_t rows, int64_t count, bool integer) {
    multiply(&(Product){queries + first_dim, w->keys + first_dim * KEY_STRIDE, scores,
                        w->job->query_dims, KEY_STRIDE, CHUNK, rows, count, dims / (integer + 1)},
             integer);
}

/* Folds a chunk into a few neighbouring rows, or into their `partials` if there are any. */
INLINE void fold(const Workspace *w, const Chunk *chunk, char *partials, int64_t first_row,
                 int64_t num_rows, bool is_unpacked, bool integer) {
    Staging *staging = w->staging;
    RowState *rows = w->rows + first_row;
    int64_t dims = w->job->value_dims, per_lane = integer + 1, start = chunk->start;
    int64_t count = MIN(CHUNK, rows[num_rows - 1].last + 1 - start);
    if (count <= 0) return;
    Lane *queries = w->queries + first_row * w->job->query_dims;
    Lane *weights = (Lane *)staging->weights;
    int64_t key_dims = w->job->key_dims, is_latent = w->job->config.latent_size;
    if (is_unpacked)
        score_unpacked(w, queries, 0, key_dims, staging->scores, num_rows, count, integer);
    else
        score_chunk(chunk, queries, (Lane *)staging->scores, num_rows, integer);
    if (is_latent)
        score_unpacked(w, queries, key_dims, dims, staging->latent_scores, num_rows, count, integer);

    ChunkSoftmax found[PRODUCT_ROWS];
    if (rows[num_rows - 1].first <= start && rows[0].last + 1 >= start + CHUNK &&
        !w->job->config.softcap && !is_latent)
        softmax(w, rows, num_rows, chunk, found, CHUNK, true, integer);
    else
        softmax(w, rows, num_rows, chunk, found, count, false, integer);

    if (is_unpacked)
        multiply(&(Product){weights, w->values, staging->mixed, CHUNK, dims, dims, num_rows, dims,
                            CEIL_DIV(count, per_lane)},
                 integer);
    else
        mix_chunk(chunk, weights, staging->mixed, num_rows, integer);

    ROLLED for (int64_t r = 0; r < num_rows; r++)
        if (partials)
            keep_partial(w->job, partials, first_row + r, &found[r], staging->mixed + r * dims);
        else
            merge(w, first_row + r, &found[r], staging->mixed + r * dims, integer);
}

INLINE void fold_chunks(const Workspace *w, const Tile *tile, int64_t rows, bool integer) {
    bool is_latent = w->job->config.latent_size, is_unpacked = rows > PRODUCT_ROWS || is_latent;
    char *partials = tile->partials;
    for (int64_t start = tile->start; start < tile->end; start += CHUNK) {
        Chunk chunk;
        find_chunk(&chunk, w->job, tile, start);
        if (is_unpacked) unpack_chunk(&chunk, w->keys, w->values, integer);
        if (is_latent)
            values_as_keys(&chunk, w->values, w->keys + chunk.key_dims * KEY_STRIDE, integer);
        for (int64_t row = 0; row < rows; row += PRODUCT_ROWS)
            fold(w, &chunk, partials, row, MIN(PRODUCT_ROWS, rows - row), is_unpacked, integer);
        if (partials) partials += rows * partial_bytes(w->job);
    }
}

static void finish_row(const Workspace *w, int64_t row, int64_t token, int64_t head) {
    int64_t size = w->job->value_size;
    float *output = w->job->output + (token * w->job->config.num_heads + head) * size;
    const float *totals = w->totals + row * w->job->value_dims;
    float factor = 1 / sum_lanes(w->rows[row].weight_sums);
    for (int64_t d = 0; d < size; d++) output[d] = totals[d] * factor;
}

static void attend_tile(const void *shared, int64_t index, int64_t worker) {
    const AttentionJob *job = shared;
    const Tile *tile = &job->tiles[index];
    Workspace w = open_workspace(job, worker);
    int64_t group = job->group_size, rows = tile->num_tokens * group;
    int64_t token = tile->first_token, head = tile->kv_head * group;
    for (int64_t row = 0; row < rows; row++) {
        start_row(&w, row, token + row / group, head + row % group);
        load_query(&w, row, token + row / group, head + row % group);
    }
    if (job->config.integer_math)
        fold_chunks(&w, tile, rows, true);
    else
        fold_chunks(&w, tile, rows, false);
    for (int64_t row = 0; row < rows && !tile->partials; row++)
        finish_row(&w, row, token + row / group, head + row % group);
}

static void merge_row(const void *shared, int64_t index, int64_t worker) {
    const AttentionJob *job = shared;
    const SplitRow *row = &job->split_rows[index];
    Workspace w = open_workspace(job, worker);
    start_row(&w, 0, row->token, row->head);
    int64_t num_chunks = w.rows->last / CHUNK + 1 - w.rows->first / CHUNK;
    for (int64_t i = 0; i < num_chunks; i++) {
        const Partial *partial = (const Partial *)(row->partials + i * row->stride);
        merge(&w, 0, &partial->softmax, (const Lane *)partial->mixed, job->config.integer_math);
    }
    finish_row(&w, 0, row->token, row->head);
}

const AttentionKernels THIS_BUILD(attention_kernels) = {write_token, attend_tile, merge_row,
                                                        workspace_bytes};
