/* How an operator's work is divided. Threads take whole items, so no division changes a bit.
 *
 * With tensor parallelism the threads form groups, each on CPUs of its own and near its own part of
 * the weights. A group does its own items first, and then helps the others. */
#pragma once

#include <stdbool.h>

#include "ort_abi.h"

enum { MAX_GROUPS = 64 };

/* No two calls that overlap in time have the same `worker`, which is under `threads`. */
typedef void Task(const void *job, int64_t item, int64_t worker);

/* Shares items out over ONNX Runtime's threads. A worker mostly gets neighbours, in order. */
OrtStatus *run_parallel(OrtKernelContext *context, int64_t threads, Task *task, const void *job,
                        int64_t num_items);

/* For light work on each row: a row or two is done before another thread could start on it. */
static inline OrtStatus *run_for_rows(OrtKernelContext *context, int64_t threads, Task *task,
                                      const void *job, int64_t num_rows) {
    return run_parallel(context, num_rows > 2 ? threads : 1, task, job, num_rows);
}

/* The items are `round * num_panels + panel`, and a group has the same panels in every round. */
OrtStatus *run_for_panels(OrtKernelContext *context, int64_t threads, Task *task, const void *job,
                          int64_t num_rounds, int64_t num_panels);

/* Likewise, but group g has [bounds[g], bounds[g + 1]) of each round. */
OrtStatus *run_in_groups(OrtKernelContext *context, int64_t threads, Task *task, const void *job,
                         int64_t num_rounds, const int64_t *bounds);

/* runners/paged/thread_groups.py fills this in. */
typedef struct {
    int32_t count, has_whole_experts, num_cpus;
    const uint8_t *group_of_cpu;
} ThreadGroups;

/* It holds for the operators that the calling thread runs. Null stands for a single group. */
EXPORT void despina_set_groups(const ThreadGroups *groups);
const ThreadGroups *current_groups(void);

/* One division of work, for a profile. Times are of the calling thread's CPU. */
typedef struct {
    const char *operator_name;
    int64_t threads, num_items, start_nanoseconds, end_nanoseconds;
} Phase;

/* Notes the calling thread's next phases, up to `capacity` of them. */
EXPORT void despina_trace(Phase *phases, int64_t capacity);
extern _Thread_local const char *running_operator;

/* Calls `worker` once with each number under `count`, on as many threads as are free. */
typedef void Worker(void *shared, size_t number);
OrtStatus *call_workers(OrtKernelContext *context, Worker *worker, void *shared, int64_t count);
