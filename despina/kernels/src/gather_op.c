/* PackedGather: the weights of some columns of a packed matrix, such as tokens' embeddings. */
#include <math.h>

#include "matmul.h"

enum { WEIGHTS, IDS };

typedef struct {
    int64_t threads;
    PackedMatrix matrix;
} GatherConfig;

typedef struct {
    MatMulJob job;
    const int64_t *ids;
} Gather;

static float read_float(const uint8_t *floats, int64_t bytes, int64_t index) {
    if (bytes == 4) return ((const float *)floats)[index];
    int half = ((const uint16_t *)floats)[index], exponent = half >> 10 & 31;
    float size = ldexpf((half & 1023) + (exponent ? 1024 : 0), MAX(exponent, 1) - 25);
    return half >> 15 ? -size : size;
}

/* `lanes` points at a column's first. */
static int read_byte(const uint8_t *lanes, int64_t index) {
    return lanes[index / 4 * LANE_STRIDE + index % 4];
}

static int read_level(const MatMulJob *job, const uint8_t *lanes, int64_t index) {
    int bits = job->matrix.bits, low_bits = low_plane_bits(bits), high_bits = bits - low_bits;
    if (bits == 8) return read_byte(lanes, index) + job->lowest_level;
    const uint8_t *run = lanes + index / RUN * bits * LANE_STRIDE + index % 8 / 2;
    int quad = index % RUN / 8 * 2 + index % 2;
    int code = run[low_lane(bits, quad) * LANE_STRIDE] >> quad * low_bits % 8;
    code &= (1 << low_bits) - 1;
    if (high_bits) code |= run[high_lane(bits, quad) * LANE_STRIDE] >> quad * high_bits % 8
                           << low_bits;
    code &= (1 << bits) - 1;
    return job->has_table ? ((const int8_t *)job->matrix.table)[code] : code + job->lowest_level;
}

static void read_span(float *values, const MatMulJob *job, const uint8_t *header, int column) {
    const PackedMatrix *matrix = &job->matrix;
    const uint8_t *steps = header + floats_bytes(matrix) + 4 * column;
    const uint8_t *lanes = header + header_bytes(matrix) + 4 * column;
    bool has_second = matrix->has_zero_points || matrix->has_minimums;
    float scale = read_float(header, matrix->scale_bytes, column) * matrix->unit;
    float second = has_second ? read_float(header, matrix->scale_bytes, PANEL + column) : 0;
    int64_t size = matrix->block_size, num_blocks = span_length(matrix) / size;
    for (int64_t block = 0; block < num_blocks; block++) {
        int step = matrix->has_steps ? (int8_t)read_byte(steps, block) : 1, minimum = 0;
        if (matrix->has_minimums && matrix->bits == 2)
            minimum = step >> 4 & 15, step &= 15;
        else if (matrix->has_minimums)
            minimum = read_byte(steps, num_blocks + block);
        for (int64_t i = block * size; i < (block + 1) * size; i++) {
            float level = read_level(job, lanes, i);
            values[i] = matrix->has_steps ? level * (step * scale) - minimum * second * matrix->unit
                                          : (level - second) * scale;
        }
    }
}

static void gather_row(const void *shared, int64_t row, int64_t worker) {
    const Gather *gather = shared;
    const MatMulJob *job = &gather->job;
    int64_t id = gather->ids[row], depth = job->matrix.depth, length = span_length(&job->matrix);
    const uint8_t *header = find_panel(job, 0, id / PANEL);
    for (int64_t start = 0; start < depth; start += length, header += span_bytes(&job->matrix))
        read_span(job->output + row * depth + start, job, header, id % PANEL);
}

static OrtStatus *compute_gather(const void *attributes, const Tensor *inputs,
                                 OrtKernelContext *context) {
    const GatherConfig *config = attributes;
    const PackedMatrix *matrix = &config->matrix;
    Gather gather = {.job.matrix = *matrix, .ids = inputs[IDS].data};
    TRY(bind_weights(&gather.job, &inputs[WEIGHTS], 1));
    REQUIRE(gather.job.padded_depth == matrix->depth, "the last block is not whole");
    Tensor rows = {.rank = 2, .shape = {inputs[IDS].size}};
    for (int64_t i = 0; i < inputs[IDS].size; i++)
        REQUIRE(gather.ids[i] >= 0 && gather.ids[i] < matrix->columns, "there is no row %ld",
                gather.ids[i]);
    TRY(make_output(context, 0, &rows, matrix->depth, &gather.job.output));
    return run_for_rows(context, config->threads, gather_row, &gather, inputs[IDS].size);
}

const Operator packed_gather = {
    .name = "PackedGather",
    .input_types = {TYPE_UINT8, TYPE_INT64},
    .num_required_inputs = IDS + 1,
    .output_types = {TYPE_FLOAT},
    .config_size = sizeof(GatherConfig),
    .attributes =
        (const Attribute[]){
            INT_ATTRIBUTE(GatherConfig, threads, 1, MAX_THREADS),
            SHAPE_ATTRIBUTES(GatherConfig, matrix),
            PACKING_ATTRIBUTES(GatherConfig, matrix),
            {0},
        },
    .compute = compute_gather,
};
