/* Brings experts from disk, where a mixture is larger than memory. */
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include "experts.h"

/* Linux cuts a longer request to the disk's read-ahead, which by default is this. */
enum { READ_AHEAD_BYTES = 128 << 10 };

typedef struct {
    uintptr_t start, end;
} Pages;

static Pages pages_of(const Projection *projection, int64_t first_expert, int64_t num_experts) {
    const MatMulJob *matmul = &projection->matmul;
    uintptr_t first = (uintptr_t)matmul->weights, size = matmul->num_panels * matmul->panel_bytes;
    if (projection->floats) {
        first = (uintptr_t)projection->floats;
        size = all_columns(&matmul->matrix, 1) * matmul->matrix.depth * sizeof(float);
    }
    uintptr_t start = first + first_expert * size;
    return (Pages){start - start % sysconf(_SC_PAGESIZE), start + num_experts * size};
}

/* Has the disk start on one matrix of a band's expert, unless that is in memory. Page faults would
 * wait for one piece after another, and bring parts of its neighbours along. */
static void read_ahead(const void *shared, int64_t item, int64_t worker) {
    const ExpertsJob *job = shared;
    Pages pages = pages_of(item % 2 ? &job->down : &job->up, job->bands[item / 2].expert, 1);
    for (uintptr_t start = pages.start; start < pages.end; start += READ_AHEAD_BYTES)
        madvise((void *)start, MIN(READ_AHEAD_BYTES, pages.end - start), MADV_WILLNEED);
}

/* For a step that needs nearly all of them, as a prompt's does. Faults then read ahead in huge
 * pages, which costs Linux far less than asking for as many small ones. */
static void use_huge_pages(const ExpertsJob *job, int64_t num_experts, bool are_wanted) {
    Pages both[] = {pages_of(&job->up, 0, num_experts), pages_of(&job->down, 0, num_experts)};
    for (Pages *pages = both; pages < both + 2; pages++)
        madvise((void *)pages->start, pages->end - pages->start,
                are_wanted ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
}
