/* What an operator needs from ONNX Runtime: attributes, tensors, threads, scratch and errors. */
#pragma once

#include <stdbool.h>

#include "builds.h"
#include "threads.h"

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define ROUND_UP(a, b) (CEIL_DIV(a, b) * (b))

#define TRY(call)                    \
    do {                             \
        OrtStatus *failure = (call); \
        if (failure) return failure; \
    } while (0)

#define REQUIRE(condition, ...) TRY((condition) ? NULL : fail(__VA_ARGS__))

enum { MAX_RANK = 8, MAX_INPUTS = 16, MAX_OUTPUTS = 2, MAX_THREADS = 1024, CACHE_LINE = 64 };
enum { MAX_WIDTH = 1 << 24 };

/* An optional input that was left out is all zeros. */
typedef struct {
    void *data;
    int64_t size, rank, shape[MAX_RANK];
} Tensor;

/* A field of an operator's config that is read from the node attribute of the same name. */
typedef struct {
    const char *name;
    size_t offset;
    bool is_float;
    int64_t min, max;
} Attribute;

#define INT_ATTRIBUTE(Config, field, min, max) {#field, offsetof(Config, field), false, min, max}
#define FLOAT_ATTRIBUTE(Config, field) {#field, offsetof(Config, field), true, 0, 0}

/* Which build runs, and on how many threads. The runner adds them at load. */
#define TARGET_ATTRIBUTES(Config) \
    INT_ATTRIBUTE(Config, isa, 0, NUM_ISAS - 1), INT_ATTRIBUTE(Config, threads, 1, MAX_THREADS)

typedef struct {
    const char *name;
    int input_types[MAX_INPUTS + 1]; /* ends with 0 */
    size_t num_required_inputs;
    int output_types[MAX_OUTPUTS + 1]; /* likewise */
    size_t config_size;
    const Attribute *attributes; /* ends with an entry that has no name */
    OrtStatus *(*compute)(const void *config, const Tensor *inputs, OrtKernelContext *context);
} Operator;

OrtStatus *fail(const char *format, ...) __attribute__((format(printf, 1, 2)));

static inline int64_t last_axis(const Tensor *tensor) {
    return tensor->rank ? tensor->shape[tensor->rank - 1] : 0;
}

/* Both name the input in their error. An optional input may also be left out. */
OrtStatus *require_size(const Tensor *inputs, int index, int64_t size);
OrtStatus *require_rows(const Tensor *inputs, int index, int64_t rows, int64_t width);

/* Allocates an output with the shape of `like`, but for its last axis. */
OrtStatus *make_output(OrtKernelContext *context, size_t index, const Tensor *like, int64_t width,
                       float **data);

/* Cache-aligned memory that is the calling thread's until it next asks. */
OrtStatus *borrow_scratch(size_t bytes, char **scratch);

/* Hands out cache-aligned parts of `memory`. While that is null, it only adds up their sizes. */
typedef struct {
    char *memory;
    size_t used;
} Arena;

static inline void *take(Arena *arena, size_t bytes) {
    char *part = arena->memory ? arena->memory + arena->used : NULL;
    arena->used += ROUND_UP(bytes, CACHE_LINE);
    return part;
}
