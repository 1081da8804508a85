/* Cuts a step's attention into enough tiles for every thread. No cut changes a row's bits. */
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
    AttentionJob *job;
    int64_t tile_tokens, wanted_tiles, num_whole;
    Tile *whole; /* each with all of its context */
    Arena partials;
} Plan;

static size_t lay_out_scratch(Plan *plan, int64_t num_tokens, char *memory) {
    AttentionJob *job = plan->job;
    Arena arena = {memory, 0};
    int64_t most_whole = num_tokens * job->config.num_kv_heads;
    job->workspaces = take(&arena, job->config.threads * job->workspace_bytes);
    job->block_table_of_token = take(&arena, num_tokens * sizeof(int32_t *));
    plan->whole = take(&arena, most_whole * sizeof(Tile));
    job->tiles = take(&arena, (most_whole + plan->wanted_tiles) * sizeof(Tile));
    job->split_rows = take(&arena, num_tokens * job->config.num_heads * sizeof(SplitRow));
    plan->partials.memory = take(&arena, MOST_PARTIAL_BYTES);
    return arena.used;
}

/* Later tokens see more, so they go first and the threads finish together. */
static void cut_sequence(Plan *plan, const int32_t *table, int64_t first, int64_t end) {
    AttentionJob *job = plan->job;
    for (int64_t token = first; token < end; token++) job->block_table_of_token[token] = table;
    for (; end > first; end -= plan->tile_tokens) {
        int64_t count = MIN(plan->tile_tokens, end - first), position = job->positions[end - count];
        int64_t start = first_visible(job, position) / CHUNK * CHUNK;
        int64_t seen_end = job->last_visible[end - 1] + 1;
        for (int64_t head = 0; head < job->config.num_kv_heads; head++)
            plan->whole[plan->num_whole++] =
                (Tile){table, end - count, count, head, start, seen_end, NULL};
    }
}

static int64_t count_chunks(const Tile *tile) { return CEIL_DIV(tile->end - tile->start, CHUNK); }

static int64_t cost(const AttentionJob *job, const Tile *tile) {
    return count_chunks(tile) * (READING_ROWS + tile->num_tokens * job->group_size);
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
        int64_t token = tile->first_token + row / group;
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
    job->max_tile_rows = plan.tile_tokens * job->group_size;
    job->workspace_bytes = ROUND_UP(kernels->workspace_bytes(job), CACHE_LINE);
    char *scratch;
    TRY(borrow_scratch(lay_out_scratch(&plan, num_tokens, NULL), &scratch));
    lay_out_scratch(&plan, num_tokens, scratch);
    for (int64_t s = 0; s < num_sequences; s++)
        cut_sequence(&plan, tables + s * last_axis(block_tables), firsts[s], firsts[s + 1]);
    split_long_tiles(&plan);
    return NULL;
}
