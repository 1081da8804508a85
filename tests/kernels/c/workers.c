/* Lets test_threads.py be threads.c's thread pool, and so decide when each worker runs. */
#include "operator.h"

EXPORT void (*start_workers)(Worker *worker, void *shared, int64_t count);

OrtStatus *call_workers(OrtKernelContext *context, Worker *worker, void *shared, int64_t count) {
    start_workers(worker, shared, count);
    return NULL;
}

EXPORT void run(int64_t threads, Task *task, int64_t num_rounds, int64_t num_panels) {
    run_for_panels(NULL, threads, task, NULL, num_rounds, num_panels);
}
