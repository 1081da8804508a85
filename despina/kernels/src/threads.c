#define _GNU_SOURCE
#include <sched.h>
#include <stdatomic.h>
#include <time.h>

#include "operator.h"

static _Thread_local const ThreadGroups *chosen_groups;

void despina_set_groups(const ThreadGroups *groups) { chosen_groups = groups; }

const ThreadGroups *current_groups(void) {
    static const ThreadGroups single_group = {.count = 1};
    return chosen_groups ? chosen_groups : &single_group;
}

/* A run of one group's items, which are numbered from 0 within the group. */
typedef struct {
    _Alignas(CACHE_LINE) _Atomic int64_t next;
    int64_t end;
} Share;

typedef struct {
    Task *task;
    const void *job;
    const ThreadGroups *groups;
    const int64_t *bounds;
    int64_t shares_per_group;
    Share *shares; /* [group][share] */
    _Alignas(CACHE_LINE) _Atomic int32_t arrivals[MAX_GROUPS];
} Queue;

static void drain_group(const Queue *queue, int64_t group, int64_t first_share, int64_t worker) {
    int64_t count = queue->shares_per_group;
    int64_t round_size = queue->bounds[queue->groups->count];
    int64_t first = queue->bounds[group], width = queue->bounds[group + 1] - first;
    for (int64_t turn = 0; turn < count; turn++) {
        Share *share = &queue->shares[group * count + (first_share + turn) % count];
        for (int64_t i; share->next < share->end && (i = share->next++) < share->end;)
            queue->task(queue->job, i / width * round_size + first + i % width, worker);
    }
}

/* A worker does a share of its own and then helps with the others, so a thread on a slow core, or
 * one that has lost its core, holds up one item at most. */
static void drain(void *shared, size_t worker) {
    Queue *queue = shared;
    const ThreadGroups *groups = queue->groups;
    int64_t group = 0, share = worker;
    if (groups->count > 1) {
        int cpu = sched_getcpu();
        group = cpu >= 0 && cpu < groups->num_cpus ? groups->group_of_cpu[cpu] : 0;
        share = queue->arrivals[group]++;
    }
    for (int64_t turn = 0; turn < groups->count; turn++)
        drain_group(queue, (group + turn) % groups->count, share, worker);
}

static OrtStatus *share_out(OrtKernelContext *context, int64_t num_workers, Queue *queue,
                            int64_t num_rounds) {
    int64_t num_groups = queue->groups->count, count = CEIL_DIV(num_workers, num_groups);
    Share shares[num_groups * count], *share = shares;
    for (int64_t group = 0; group < num_groups; group++) {
        int64_t num_items = num_rounds * (queue->bounds[group + 1] - queue->bounds[group]);
        for (int64_t i = 0; i < count; i++, share++) {
            atomic_init(&share->next, CEIL_DIV(i * num_items, count));
            share->end = CEIL_DIV((i + 1) * num_items, count);
        }
    }
    queue->shares = shares;
    queue->shares_per_group = count;
    if (num_workers > 1) return call_workers(context, drain, queue, num_workers);
    drain(queue, 0);
    return NULL;
}

_Thread_local const char *running_operator;
static _Thread_local Phase *next_phase;
static _Thread_local int64_t phases_left;

void despina_trace(Phase *phases, int64_t capacity) {
    next_phase = phases;
    phases_left = capacity;
}

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

OrtStatus *run_in_groups(OrtKernelContext *context, int64_t threads, Task *task, const void *job,
                         int64_t num_rounds, const int64_t *bounds) {
    Queue queue = {.task = task, .job = job, .groups = current_groups(), .bounds = bounds};
    int64_t num_items = num_rounds * bounds[queue.groups->count];
    if (!num_items) return NULL;
    int64_t start = phases_left ? nanoseconds() : 0;
    TRY(share_out(context, MIN(threads, num_items), &queue, num_rounds));
    if (phases_left) {
        *next_phase++ = (Phase){running_operator, threads, num_items, start, nanoseconds()};
        phases_left--;
    }
    return NULL;
}

OrtStatus *run_for_panels(OrtKernelContext *context, int64_t threads, Task *task, const void *job,
                          int64_t num_rounds, int64_t num_panels) {
    int64_t num_groups = current_groups()->count, bounds[MAX_GROUPS + 1];
    for (int64_t group = 0; group <= num_groups; group++)
        bounds[group] = group * num_panels / num_groups;
    return run_in_groups(context, threads, task, job, num_rounds, bounds);
}

OrtStatus *run_parallel(OrtKernelContext *context, int64_t threads, Task *task, const void *job,
                        int64_t num_items) {
    return run_for_panels(context, threads, task, job, 1, num_items);
}
