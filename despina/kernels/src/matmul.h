/* PackedMatMul: y = activate(rotate(norm(x + skip)) . W + bias); all but x and W are optional.
 * It exists only at run time; runners/paged/packing.py lays W out:
 *
 *   weights  [panel][block]              a panel is 32 columns: with a gate, 16 gates then 16 ups
 *   block    scales       [32]           float, or float16 where that loses nothing
 *            zero points  [32]           likewise, less the middle code; only if the matrix has them
 *            codes        [step][32][4]  a lane holds 4 bytes of one column
 *
 * Codes are unsigned, and have 4, 5, 6 or 8 bits. `schema.pack_codes` says which bits a lane holds.
 * Each row of x is rounded to int8 in groups with scales of their own. Either a group spans exactly
 * one block, or, at 8 bits, one block spans all. */
#pragma once

#include "operator.h"

enum { PANEL = 32, STEP_BYTES = 4 * PANEL, HADAMARD_SIZE = 64 };

/* A tile's rounded rows take turns in memory, with this many values each. */
enum { STRIP = 16 };

/* The codes that are unpacked together. Groups and blocks are whole runs. */
static inline int run_length(int bits) { return bits == 6 ? STRIP : 2 * STRIP; }

/* Half of this many products of a 4-bit weight and an int8 value still fit an int16. */
enum { MAX_4_BIT_BLOCK = 64 };

/* A band of quantised rows stays in a core's L2 cache while every panel passes over it. */
enum { BAND_BYTES = 320 << 10 };

/* In the order of `schema.ACTIVATIONS`. */
enum { NO_ACTIVATION, RELU_SQUARED, GELU, SILU_GATE, GELU_GATE, GELU_TANH_GATE, CLAMPED_SILU_GATE };

typedef struct {
    int64_t kind;
    float alpha, limit; /* of the clamped gate */
} Activation;

static inline bool has_gate(const Activation *activation) { return activation->kind >= SILU_GATE; }

/* The outputs that one panel gives. */
static inline int64_t panel_width(const Activation *activation) {
    return has_gate(activation) ? PANEL / 2 : PANEL;
}

typedef struct {
    int64_t depth, columns; /* the widths of x and y */
    Activation activation;
    int64_t offset, bits, block_size, scale_bytes, has_zero_points, group_size, rotate;
} PackedMatrix;

#define SHAPE_ATTRIBUTES(Config, m) \
    INT_ATTRIBUTE(Config, m.depth, 1, MAX_WIDTH), INT_ATTRIBUTE(Config, m.columns, 1, MAX_WIDTH)
#define ACTIVATION_ATTRIBUTES(Config, m)                                         \
    INT_ATTRIBUTE(Config, m.activation.kind, NO_ACTIVATION, CLAMPED_SILU_GATE), \
        FLOAT_ATTRIBUTE(Config, m.activation.alpha), FLOAT_ATTRIBUTE(Config, m.activation.limit)
#define PACKING_ATTRIBUTES(Config, m)                                                       \
    INT_ATTRIBUTE(Config, m.offset, 0, INT64_MAX / 2), INT_ATTRIBUTE(Config, m.bits, 4, 8), \
        INT_ATTRIBUTE(Config, m.block_size, STRIP, MAX_WIDTH),                              \
        INT_ATTRIBUTE(Config, m.scale_bytes, 2, 4),                                         \
        INT_ATTRIBUTE(Config, m.has_zero_points, 0, 1),                                     \
        INT_ATTRIBUTE(Config, m.group_size, STRIP, 1 << 14), INT_ATTRIBUTE(Config, m.rotate, 0, 1)

typedef struct {
    float scale;
    float sum;    /* of the rounded values */
    int32_t bias; /* makes the middle code stand for zero */
} GroupScale;

/* `weights` and `bias` may hold several experts' matrices, end to end. */
typedef struct {
    PackedMatrix matrix;
    float epsilon;
    int64_t padded_depth, num_groups, num_panels, panel_bytes;
    const uint8_t *weights;
    const float *input, *skip, *norm, *bias;
    float *output, *sum;
    int8_t *quantized;  /* [tile][strip][row][STRIP] */
    GroupScale *scales; /* [tile][group][row] */
    float *staging;     /* [worker][padded_depth] */
} MatMulJob;

/* What a block holds before its codes. */
static inline int64_t header_bytes(const PackedMatrix *matrix) {
    return PANEL * matrix->scale_bytes * (1 + matrix->has_zero_points);
}

/* Whether one block spans all the groups, so that its scales are applied once, at the end. */
static inline bool has_column_scales(const MatMulJob *job) {
    const PackedMatrix *matrix = &job->matrix;
    return matrix->bits == 8 && matrix->block_size == job->padded_depth && !matrix->has_zero_points;
}

/* Checks `job->matrix` against the weights, and works out the sizes that follow from it. */
OrtStatus *bind_weights(MatMulJob *job, const Tensor *weights, int64_t num_experts);

/* `rows` is a whole number of tiles. */
void take_matmul_scratch(MatMulJob *job, Arena *arena, int64_t rows, int64_t threads);

static inline const uint8_t *find_panel(const MatMulJob *job, int64_t expert, int64_t panel) {
    return job->weights + (expert * job->num_panels + panel) * job->panel_bytes;
}

/* Quantised rows, from a tile's edge on, times one panel. */
typedef struct {
    int64_t first_row, rows, expert, panel;
    const uint8_t *next; /* the panel to fetch meanwhile */
    float *output;
    int64_t output_stride;
} Piece;

typedef struct {
    int64_t tile_rows;
    void (*quantize_row)(const MatMulJob *job, int64_t input_row, int64_t row, int64_t worker);
    void (*copy_row)(const MatMulJob *job, int64_t source, int64_t target);
    void (*multiply_piece)(const MatMulJob *job, const Piece *piece);
    void (*rotate)(float *values, int64_t count);
} MatMulKernels;

extern const MatMulKernels EACH_BUILD(matmul_kernels);
