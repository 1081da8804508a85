/* Cuts a step's attention into enough tiles for every thread. No cut changes a row's bits. */
#include <stdlib.h>

#include "attention.h"

/* With several tiles for each thread, a slow core simply takes fewer. */
enum { TILES_PER_THREAD = 4 };

/* A tile's query rows (tokens times grouped heads) share each chunk, so more are better. Once tiles
 * have the fewest rows and are still too few, they are split along the context. */
enum { MOST_ROWS = 384, FEWEST_ROWS = 48, FEWEST_CHUNKS = 2 };

/* Reading a chunk from memory takes about as long as attending to it with this many rows. */
enum { READING_ROWS = 24 };

/* Enough for 64 heads of 128 at a context of 200,000. Only what is used costs memory. */
enum { MOST_PARTIAL_BYTES = 64 << 20 };

typedef struct {
    const int32_t *table;
    int64_t first_token, num_tokens;
    int64_t num_old_blocks; /* before its first new token; none if it has no use for sharing */
} Sequence;

typedef struct {
    AttentionJob *job;
    int64_t tile_tokens, sharing_tokens, wanted_tiles, num_whole;
    Sequence *sequences;
    int32_t *tokens, *tokens_end; /* in the order of the sequences */
    Tile *whole; /* each with all of its context */
    Arena partials;
} Plan;

static size_t lay_out_scratch(Plan *plan, int64_t num_tokens, char *memory) {
    AttentionJob *job = plan->job;
    Arena arena = {memory, 0};
    int64_t most_whole = num_tokens * job->config.num_kv_heads;
    job->workspaces = take(&arena, job->config.threads * job->workspace_bytes);
    job->block_table_of_token = take(&arena, num_tokens * sizeof(int32_t *));
    plan->sequences = take(&arena, num_tokens * sizeof(Sequence));
    plan->tokens = plan->tokens_end = take(&arena, num_tokens * sizeof(int32_t));
    plan->whole = take(&arena, most_whole * sizeof(Tile));
    job->tiles = take(&arena, (most_whole + plan->wanted_tiles) * sizeof(Tile));
    job->split_rows = take(&arena, num_tokens * job->config.num_heads * sizeof(SplitRow));
    plan->partials.memory = take(&arena, MOST_PARTIAL_BYTES);
    return arena.used;
}

/* Sequences that share a prefix */

static int64_t count_common_blocks(const Sequence *a, const Sequence *b) {
    int64_t most = MIN(a->num_old_blocks, b->num_old_blocks), count = 0;
    while (count < most && a->table[count] == b->table[count]) count++;
    return count;
}

static int compare_tables(const void *left, const void *right) {
    const Sequence *a = left, *b = right;
    int64_t common = count_common_blocks(a, b);
    if (common < MIN(a->num_old_blocks, b->num_old_blocks))
        return a->table[common] < b->table[common] ? -1 : 1;
    return (a->num_old_blocks > b->num_old_blocks) - (a->num_old_blocks < b->num_old_blocks);
}

/* In whole chunks. A small part of the context is not worth tying two sequences to one thread. */
static int64_t shared_length(const AttentionJob *job, const Sequence *a, const Sequence *b) {
    int64_t common = count_common_blocks(a, b);
    if (4 * common < MAX(a->num_old_blocks, b->num_old_blocks)) return 0;
    return common * job->config.block_size / CHUNK * CHUNK;
}

/* How many sorted sequences go together. One is left out if it would halve what the others share,
 * or if it shares twice as much with the next. */
static int64_t count_sharing(const AttentionJob *job, const Sequence *first, const Sequence *end,
                             int64_t *shared_end) {
    const Sequence *next = first + 1;
    for (*shared_end = 0; next < end; next++) {
        int64_t length = shared_length(job, next - 1, next);
        int64_t onward = next + 1 < end ? shared_length(job, next, next + 1) : 0;
        if (2 * length <= MAX(*shared_end, onward)) break;
        *shared_end = *shared_end ? MIN(*shared_end, length) : length;
    }
    return next - first;
}

/* Tiles */

static void add_tile(Plan *plan, const int32_t *tokens, int64_t count, int64_t head,
                     int64_t shared_end) {
    AttentionJob *job = plan->job;
    int64_t start = first_visible(job, job->positions[tokens[0]]) / CHUNK * CHUNK, end = 0;
    for (int64_t i = 0; i < count; i++) end = MAX(end, job->last_visible[tokens[i]] + 1);
    plan->whole[plan->num_whole++] = (Tile){tokens, count, head, start, end, shared_end, NULL};
}

/* A head's tiles are neighbours, so that one thread reads its KV from the cache. Later tokens see
 * more, so they go first and the threads finish together. */
static void cut_sequences(Plan *plan, const Sequence *sequences, int64_t num_sequences,
                          int64_t shared_end) {
    int32_t *tokens = plan->tokens_end;
    for (const Sequence *each = sequences; each < sequences + num_sequences; each++)
        for (int64_t i = 0; i < each->num_tokens; i++) {
            *plan->tokens_end++ = each->first_token + i;
            plan->job->block_table_of_token[each->first_token + i] = each->table;
        }
    int64_t count = plan->tokens_end - tokens, size = plan->tile_tokens;
    if (shared_end) size = CEIL_DIV(count, CEIL_DIV(count, plan->sharing_tokens));
    for (int64_t head = 0; head < plan->job->config.num_kv_heads; head++)
        for (int64_t end = count; end > 0; end -= size)
            add_tile(plan, tokens + MAX(0, end - size), MIN(size, end), head, shared_end);
}

static int64_t count_chunks(const Tile *tile) { return CEIL_DIV(tile->end - tile->start, CHUNK); }

static int64_t cost(const AttentionJob *job, const Tile *tile) {
    int64_t own_chunks = tile->shared_end ? count_chunks(tile) - tile->shared_end / CHUNK : 0;
    return count_chunks(tile) * (READING_ROWS + tile->num_tokens * job->group_size) +
           own_chunks * READING_ROWS * (tile->num_tokens - 1);
}

static void split_tile(AttentionJob *job, const Tile *tile, int64_t pieces, char *partials) {
    int64_t group = job->group_size, rows = tile->num_tokens * group, chunks = count_chunks(tile);
    int64_t stride = rows * partial_bytes(job);
    for (int64_t i = 0; i < pieces; i++) {
        Tile *piece = &job->tiles[job->num_tiles++];
        *piece = *tile;
        piece->start += i * chunks / pieces * CHUNK;
        piece->end = MIN(tile->end, tile->start + (i + 1) * chunks / pieces * CHUNK);
        piece->partials = partials + i * chunks / pieces * stride;
    }
    for (int64_t row = 0; row < rows; row++) {
        int64_t token = tile->tokens[row / group];
        int64_t unseen = (first_visible(job, job->positions[token]) - tile->start) / CHUNK;
        job->split_rows[job->num_split_rows++] =
            (SplitRow){token, tile->kv_head * group + row % group, stride,
                       partials + unseen * stride + row * partial_bytes(job)};
    }
}

/* Each tile gets pieces for its part of the step's cost. */
static void split_long_tiles(Plan *plan) {
    AttentionJob *job = plan->job;
    int64_t total = 0;
    for (int64_t i = 0; i < plan->num_whole; i++) total += cost(job, &plan->whole[i]);
    for (const Tile *tile = plan->whole; tile < plan->whole + plan->num_whole; tile++) {
        int64_t rows = tile->num_tokens * job->group_size, chunks = count_chunks(tile);
        int64_t deserved = (cost(job, tile) * plan->wanted_tiles + total / 2) / total;
        int64_t pieces = MIN(deserved, chunks / FEWEST_CHUNKS);
        size_t bytes = chunks * rows * partial_bytes(job);
        if (pieces > 1 && rows <= MAX(FEWEST_ROWS, job->group_size) &&
            plan->partials.used + bytes <= MOST_PARTIAL_BYTES)
            split_tile(job, tile, pieces, take(&plan->partials, bytes));
        else
            job->tiles[job->num_tiles++] = *tile;
    }
}

OrtStatus *plan_attention(AttentionJob *job, const AttentionKernels *kernels, const Tensor *starts,
                          const Tensor *block_tables) {
    const int32_t *firsts = starts->data, *tables = block_tables->data;
    int64_t num_sequences = starts->size - 1, num_tokens = firsts[num_sequences];
    int64_t threads = job->config.threads;
    Plan plan = {.job = job, .wanted_tiles = threads > 1 ? threads * TILES_PER_THREAD : 1};
    int64_t rows = num_tokens * job->config.num_heads / plan.wanted_tiles;
    plan.tile_tokens = MAX(1, MIN(MAX(rows, FEWEST_ROWS), MOST_ROWS) / job->group_size);
    plan.sharing_tokens = MAX(1, MIN(MAX(rows, READING_ROWS), MOST_ROWS) / job->group_size);
    job->max_tile_rows = plan.tile_tokens * job->group_size;
    job->workspace_bytes = ROUND_UP(kernels->workspace_bytes(job), CACHE_LINE);
    char *scratch;
    TRY(borrow_scratch(lay_out_scratch(&plan, num_tokens, NULL), &scratch));
    lay_out_scratch(&plan, num_tokens, scratch);
    Sequence *end = plan.sequences;
    for (int64_t s = 0; s < num_sequences; s++) {
        int64_t count = firsts[s + 1] - firsts[s];
        if (!count) continue;
        bool shares = count < plan.sharing_tokens && !job->config.window;
        *end++ = (Sequence){tables + s * last_axis(block_tables), firsts[s], count,
                            shares ? job->positions[firsts[s]] / job->config.block_size : 0};
    }
    qsort(plan.sequences, end - plan.sequences, sizeof(Sequence), compare_tables);
    for (Sequence *first = plan.sequences; first < end;) {
        int64_t shared_end, count = count_sharing(job, first, end, &shared_end);
        cut_sequences(&plan, first, count, shared_end);
        first += count;
    }
    split_long_tiles(&plan);
    return NULL;
}
