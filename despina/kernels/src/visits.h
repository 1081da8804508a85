/* The order in which a tile visits its chunks: the context's opening, then each sequence's own from
 * the newest back, and then likewise those that the sequences share. So a row has one order in any
 * tile, and it soon meets its largest scores, which are mostly at the two ends. */
#pragma once

#include "chunk.h"

/* A chunk, for some of a tile's tokens. It has none once the tile is done. */
typedef struct {
    int64_t first_token, num_tokens, start;
    enum { OPENING, OWN, SHARED } stage;
} Visit;

INLINE int64_t last_chunk(int64_t end) { return (end - 1) / CHUNK * CHUNK; }

/* Goes on to the next sequence's own chunks, and after the last to those that they share. */
static Visit next_run(const AttentionJob *job, const Tile *tile, int64_t first) {
    if (first == tile->num_tokens)
        return (Visit){0, first, last_chunk(MIN(tile->end, MAX(1, tile->shared_end))), SHARED};
    const int32_t *table = job->block_table_of_token[tile->tokens[first]];
    int64_t end = first + 1;
    while (end < tile->num_tokens && job->block_table_of_token[tile->tokens[end]] == table) end++;
    int64_t seen_end = MIN(tile->end, job->last_visible[tile->tokens[end - 1]] + 1);
    return (Visit){first, end - first, last_chunk(seen_end), OWN};
}

static Visit next_visit(const AttentionJob *job, const Tile *tile, Visit visit) {
    visit.start -= CHUNK;
    if (visit.stage == OPENING) visit = next_run(job, tile, 0);
    int64_t lowest = MAX(tile->start, CHUNK);
    while (visit.stage == OWN && visit.start < MAX(lowest, tile->shared_end))
        visit = next_run(job, tile, visit.first_token + visit.num_tokens);
    return visit.start < lowest ? (Visit){0} : visit;
}

static Visit first_visit(const AttentionJob *job, const Tile *tile) {
    Visit opening = {0, tile->num_tokens, 0, OPENING};
    return tile->start ? next_visit(job, tile, opening) : opening;
}

static Place place_of(const AttentionJob *job, const Tile *tile, Visit visit) {
    const int32_t *tokens = tile->tokens + visit.first_token;
    int64_t end = MIN(visit.start + CHUNK, job->last_visible[tokens[visit.num_tokens - 1]] + 1);
    return (Place){tokens[0], tile->kv_head, visit.start, end};
}
