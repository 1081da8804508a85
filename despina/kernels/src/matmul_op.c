/* The PackedMatMul and Hadamard operators: they check their inputs and plan the work. */
#include <string.h>

#include "matmul.h"

enum { WEIGHTS, INPUT, SKIP, NORM, BIAS };
enum { MAX_WIDTH = 1 << 24, FEW_ROWS = 2 };

/* A band of quantised rows stays in a core's L2 cache while every panel passes over it. */
enum { BAND_BYTES = 320 << 10 };

static const MatMulKernels *const BUILDS[] = {EACH_BUILD_ADDRESS(matmul_kernels)};

static OrtStatus *bind_weights(MatMulJob *job, const Tensor *weights) {
    const MatMulConfig *config = &job->config;
    job->padded_depth = ROUND_UP(config->depth, config->block_size);
    job->num_groups = CEIL_DIV(job->padded_depth, config->group_size);
    int64_t num_blocks = job->padded_depth / config->block_size;
    REQUIRE(config->bits % 4 == 0 && config->scale_bytes % 2 == 0 &&
                config->block_size % STRIP == 0 && config->group_size % STRIP == 0 &&
                (config->bits == 8 || config->block_size <= MAX_4_BIT_BLOCK) &&
                (config->group_size == config->block_size || (num_blocks == 1 && config->bits == 8)),
            "the bits, scales, blocks and groups do not fit together");
    REQUIRE(!config->rotate || config->depth % HADAMARD_SIZE == 0,
            "a rotated input must be a multiple of %d wide", HADAMARD_SIZE);
    job->num_panels = CEIL_DIV(config->columns, config->gate ? PANEL / 2 : PANEL);
    job->panel_bytes =
        PANEL * (num_blocks * config->scale_bytes + job->padded_depth * config->bits / 8);
    REQUIRE(config->offset + job->num_panels * job->panel_bytes <= weights->size,
            "the packed weights are too short");
    job->weights = (const uint8_t *)weights->data + config->offset;
    return NULL;
}

static OrtStatus *bind_rows(MatMulJob *job, const Tensor *inputs, OrtKernelContext *context) {
    const MatMulConfig *config = &job->config;
    REQUIRE(last_axis(&inputs[INPUT]) == config->depth, "the input must be %ld wide",
            config->depth);
    TRY(require_size(inputs, SKIP, inputs[INPUT].size));
    TRY(require_size(inputs, NORM, config->depth));
    TRY(require_size(inputs, BIAS, config->columns));
    job->rows = inputs[INPUT].size / config->depth;
    job->input = inputs[INPUT].data;
    job->skip = inputs[SKIP].data;
    job->norm = inputs[NORM].data;
    job->bias = inputs[BIAS].data;
    if (inputs[SKIP].rank) TRY(make_output(context, 1, &inputs[INPUT], config->depth, &job->sum));
    return make_output(context, 0, &inputs[INPUT], config->columns, &job->output);
}

static OrtStatus *plan(MatMulJob *job, int64_t tile_rows) {
    job->num_tiles = CEIL_DIV(job->rows, tile_rows);
    size_t quantized = job->num_tiles * tile_rows * job->padded_depth;
    size_t scales = job->num_tiles * tile_rows * job->num_groups * sizeof(GroupScale);
    size_t staging = job->config.threads * job->padded_depth * sizeof(float);
    job->num_bands = CEIL_DIV(quantized, BAND_BYTES);
    char *scratch;
    TRY(borrow_scratch(staging + quantized + scales, &scratch));
    job->staging = (float *)scratch;
    job->quantized = (int8_t *)scratch + staging;
    job->scales = (GroupScale *)(scratch + staging + quantized);
    return NULL;
}

static OrtStatus *compute_matmul(const void *attributes, const Tensor *inputs,
                                 OrtKernelContext *context) {
    const MatMulConfig *config = attributes;
    TRY(require_isa(config->isa));
    const MatMulKernels *kernels = BUILDS[config->isa];
    MatMulJob job = {.config = *config};
    TRY(bind_weights(&job, &inputs[WEIGHTS]));
    TRY(bind_rows(&job, inputs, context));
    TRY(plan(&job, kernels->tile_rows));
    int64_t quantizers = job.rows > FEW_ROWS ? config->threads : 1;
    TRY(run_parallel(context, quantizers, kernels->quantize_row, &job, job.rows));
    return run_parallel(context, config->threads, kernels->multiply_panel, &job,
                        job.num_bands * job.num_panels);
}

const Operator packed_matmul = {
    .name = "PackedMatMul",
    .input_types = {TYPE_UINT8, TYPE_FLOAT, TYPE_FLOAT, TYPE_FLOAT, TYPE_FLOAT},
    .num_required_inputs = INPUT + 1,
    .output_types = {TYPE_FLOAT, TYPE_FLOAT},
    .config_size = sizeof(MatMulConfig),
    .attributes =
        (const Attribute[]){
            INT_ATTRIBUTE(MatMulConfig, isa, ISA_PORTABLE, ISA_VNNI),
            INT_ATTRIBUTE(MatMulConfig, threads, 1, MAX_THREADS),
            INT_ATTRIBUTE(MatMulConfig, offset, 0, INT64_MAX / 2),
            INT_ATTRIBUTE(MatMulConfig, depth, 1, MAX_WIDTH),
            INT_ATTRIBUTE(MatMulConfig, columns, 1, MAX_WIDTH),
            INT_ATTRIBUTE(MatMulConfig, bits, 4, 8),
            INT_ATTRIBUTE(MatMulConfig, block_size, STRIP, MAX_WIDTH),
            INT_ATTRIBUTE(MatMulConfig, scale_bytes, 2, 4),
            INT_ATTRIBUTE(MatMulConfig, group_size, STRIP, 1 << 14),
            INT_ATTRIBUTE(MatMulConfig, rotate, 0, 1),
            INT_ATTRIBUTE(MatMulConfig, gate, GATE_NONE, GATE_GELU_TANH),
            FLOAT_ATTRIBUTE(MatMulConfig, epsilon),
            {0},
        },
    .compute = compute_matmul,
};

/* Additions alone make up the rotation, so every build gives the same bits. */
static OrtStatus *compute_hadamard(const void *attributes, const Tensor *inputs,
                                   OrtKernelContext *context) {
    int64_t width = last_axis(inputs);
    REQUIRE(width % HADAMARD_SIZE == 0, "the input must be a multiple of %d wide", HADAMARD_SIZE);
    float *output;
    TRY(make_output(context, 0, inputs, width, &output));
    if (inputs->size) memcpy(output, inputs->data, inputs->size * sizeof(float));
    BUILDS[ISA_PORTABLE]->rotate(output, inputs->size);
    return NULL;
}

const Operator hadamard = {
    .name = "Hadamard",
    .input_types = {TYPE_FLOAT},
    .num_required_inputs = 1,
    .output_types = {TYPE_FLOAT},
    .attributes = (const Attribute[]){{0}},
    .compute = compute_hadamard,
};
