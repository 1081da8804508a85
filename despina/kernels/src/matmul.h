/* PackedMatMul: y = activate(rotate(norm(x + skip)) . W + bias); all but x and W are optional.
 * kernels/panels.py says what W's format means, and lays it out:
 *
 *   weights  [panel][span]                 a panel is 32 columns: with a gate, 16 gates then 16 ups
 *   span     scales         [32]           float or float16
 *            second floats  [32]           zero points less the middle code, or minimums' scales
 *            steps          [lane][32][4]  a byte for each block; a lane is 4 bytes of one column
 *            minimums       [lane][32][4]  likewise; with 2-bit codes, in the steps' high halves
 *            codes          [lane][32][4]
 *
 * A span is one block, or with steps a superblock. A format has only the parts that it needs.
 * Each row of x is rounded to int8 in groups with scales of their own. Either a group is exactly
 * one span, or, at 8 bits, one block spans all. */
#pragma once

#include "operator.h"

enum { PANEL = 32, LANE_STRIDE = 4 * PANEL, HADAMARD_SIZE = 64 };

/* A tile's rounded rows take turns in memory, with this many values each. */
enum { STRIP = 16 };

enum { RUN = 2 * STRIP, SUPERBLOCK = 256, MAX_BLOCKS = SUPERBLOCK / STRIP };

/* The bits, the block size, and whether there is a table. */
#define FOR_TWO_LEVEL_FORMATS(X)                                                   \
    X(2, 16, false) X(3, 16, false) X(4, 32, false) X(5, 32, false) X(6, 16, false) \
    X(3, 16, true) X(3, 32, true) X(4, 32, true)

/* A code is cut into a low plane of 1, 2, 4 or 8 bits, and perhaps a high plane with the rest.
 * These give the lanes of a run that hold a quad: four codes that are multiplied together. */
static inline int low_plane_bits(int bits) { return bits == 8 ? 8 : bits >= 4 ? 4 : MIN(bits, 2); }
static inline int low_lane(int bits, int quad) {
    return quad * low_plane_bits(bits) / 8 + (bits == 6 ? quad / 4 : 0);
}
static inline int high_lane(int bits, int quad) { return bits == 6 ? 2 + quad / 4 * 3 : bits - 1; }

/* With a block's size times its largest level up to this, half of its products fit an int16. */
enum { MAX_NARROW_SUM = 512 };

/* A band of quantised rows stays in a core's L2 cache while every panel passes over it. */
enum { BAND_BYTES = 320 << 10 };

/* In the order of `schema.ACTIVATIONS`. */
enum { NO_ACTIVATION, RELU_SQUARED, GELU, GELU_TANH,
       SILU_GATE, GELU_GATE, GELU_TANH_GATE, CLAMPED_SILU_GATE };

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
    int64_t offset, bits, block_size, scale_bytes, has_zero_points, has_steps, has_minimums;
    int64_t table[2]; /* an int8 level for each code, or all zeros */
    float unit;       /* multiplies every scale */
    int64_t group_size, rotate;
} PackedMatrix;

#define SHAPE_ATTRIBUTES(Config, m) \
    INT_ATTRIBUTE(Config, m.depth, 1, MAX_WIDTH), INT_ATTRIBUTE(Config, m.columns, 1, MAX_WIDTH)
#define ACTIVATION_ATTRIBUTES(Config, m)                                         \
    INT_ATTRIBUTE(Config, m.activation.kind, NO_ACTIVATION, CLAMPED_SILU_GATE), \
        FLOAT_ATTRIBUTE(Config, m.activation.alpha), FLOAT_ATTRIBUTE(Config, m.activation.limit)
#define PACKING_ATTRIBUTES(Config, m)                                                         \
    INT_ATTRIBUTE(Config, m.offset, 0, INT64_MAX / 2), INT_ATTRIBUTE(Config, m.bits, 1, 8),   \
        INT_ATTRIBUTE(Config, m.block_size, STRIP, MAX_WIDTH),                                \
        INT_ATTRIBUTE(Config, m.scale_bytes, 2, 4),                                           \
        INT_ATTRIBUTE(Config, m.has_zero_points, 0, 1),                                       \
        INT_ATTRIBUTE(Config, m.has_steps, 0, 1), INT_ATTRIBUTE(Config, m.has_minimums, 0, 1), \
        INT_ATTRIBUTE(Config, m.table[0], INT64_MIN, INT64_MAX),                              \
        INT_ATTRIBUTE(Config, m.table[1], INT64_MIN, INT64_MAX), FLOAT_ATTRIBUTE(Config, m.unit), \
        INT_ATTRIBUTE(Config, m.group_size, STRIP, 1 << 14), INT_ATTRIBUTE(Config, m.rotate, 0, 1)

typedef struct {
    float scale;
    float sum;    /* of the rounded values */
    int32_t bias; /* makes up for the weights' bytes being unsigned */
    int32_t winograd_bias;
} GroupScale;

/* The same, for each block of a superblock. Winograd's biases follow the others. */
typedef struct {
    int32_t biases[MAX_BLOCKS];
    int16_t sums[MAX_BLOCKS]; /* in the order 0 2 1 3, 4 6 5 7 ... */
} BlockSums;

/* The rounded rows again, in AMX's order. */
typedef struct {
    bool is_used;
    int64_t rows;
    int8_t *quantized;  /* [group][row][group_size] */
    GroupScale *scales; /* [group][row] */
} AmxRows;

/* Fewer rows stay on vectors, which have nothing to unpack or set up. So do longer groups. */
enum { AMX_MIN_ROWS = 13, AMX_MAX_GROUP = SUPERBLOCK };

/* A rounded value plus a level from -8 to 7 must fit a byte. */
enum { WINOGRAD_PEAK = 120, WINOGRAD_MIN_ROWS = 13 };

/* `weights` and `bias` may hold several experts' matrices, end to end. */
typedef struct {
    PackedMatrix matrix;
    float epsilon;
    int64_t padded_depth, num_groups, num_panels, panel_bytes;
    bool has_table;
    int lowest_level, largest_level; /* the second is a magnitude */
    const uint8_t *weights;
    const float *input, *skip, *norm, *bias;
    float *output, *sum;
    int8_t *quantized;     /* [tile][strip][row][STRIP] */
    GroupScale *scales;    /* [tile][group][row] */
    BlockSums *block_sums; /* likewise, if there are steps */
    float *staging;        /* [worker][padded_depth] */
    AmxRows amx;
} MatMulJob;

static inline int64_t span_length(const PackedMatrix *matrix) {
    return matrix->has_steps ? SUPERBLOCK : matrix->block_size;
}

/* What a span holds before its steps. */
static inline int64_t floats_bytes(const PackedMatrix *matrix) {
    return PANEL * matrix->scale_bytes * (1 + matrix->has_zero_points + matrix->has_minimums);
}

/* What a span holds before its codes. */
static inline int64_t header_bytes(const PackedMatrix *matrix) {
    int64_t bytes_of_block = matrix->has_steps + (matrix->has_minimums && matrix->bits != 2);
    int64_t num_blocks = matrix->block_size == STRIP ? MAX_BLOCKS : MAX_BLOCKS / 2;
    return floats_bytes(matrix) + PANEL * num_blocks * bytes_of_block;
}

static inline int64_t span_bytes(const PackedMatrix *matrix) {
    return header_bytes(matrix) + PANEL * span_length(matrix) * matrix->bits / 8;
}

static inline bool is_format(const MatMulJob *job, int bits, int block_size, bool has_table) {
    return job->matrix.bits == bits && job->matrix.block_size == block_size &&
           job->has_table == has_table;
}

/* Whether one block spans all the groups, so that its scales are applied once, at the end. */
static inline bool has_column_scales(const MatMulJob *job) {
    const PackedMatrix *matrix = &job->matrix;
    return matrix->bits == 8 && matrix->block_size == job->padded_depth && !matrix->has_zero_points;
}

/* Checks `job->matrix` against the weights, and works out the sizes that follow from it. */
OrtStatus *bind_weights(MatMulJob *job, const Tensor *weights, int64_t num_experts);

/* No piece will have more than `most_rows`. */
static inline void choose_amx(MatMulJob *job, int64_t isa, int64_t most_rows) {
    job->amx.is_used =
        is_amx(isa) && most_rows >= AMX_MIN_ROWS && job->matrix.group_size <= AMX_MAX_GROUP;
}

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
