/* PackedMatMul: y = gate(rotate(norm(x + skip)) . W + bias), where all but x and W are optional.
 * It exists only at run time; runners/paged/packing.py lays W out:
 *
 *   weights  [panel][block]            a panel is 32 columns: with a gate, 16 gates then 16 ups
 *   block    scales  [32]              float, or float16 where that loses nothing
 *            values  [step][32][4]     a lane holds 4 bytes of one column: 4 values, or 8 nibbles
 *
 * Values are unsigned, with zero at 128 or 8. Each row of x is rounded to int8 in groups with
 * scales of their own. Either a group spans exactly one block, or, at 8 bits, one spans all. */
#pragma once

#include "operator.h"

enum { PANEL = 32, STEP_BYTES = 4 * PANEL, HADAMARD_SIZE = 64 };

/* Groups and blocks are whole strips of this many values. */
enum { STRIP = 32 };

/* Half of this many products of a 4-bit weight and an int8 value still fit an int16. */
enum { MAX_4_BIT_BLOCK = 64 };

enum { GATE_NONE, GATE_SILU, GATE_GELU_TANH };

typedef struct {
    int64_t isa, threads, offset;
    int64_t depth, columns; /* the widths of x and y */
    int64_t bits, block_size, scale_bytes, group_size;
    int64_t rotate, gate;
    float epsilon;
} MatMulConfig;

typedef struct {
    float scale;
    int32_t bias; /* cancels the weights' zero point */
} GroupScale;

typedef struct {
    MatMulConfig config;
    int64_t rows, padded_depth, num_groups;
    int64_t num_panels, panel_bytes, num_tiles, num_bands;
    const uint8_t *weights;
    const float *input, *skip, *norm, *bias;
    float *output, *sum;
    int8_t *quantized;  /* [tile][strip][row][STRIP] */
    GroupScale *scales; /* [tile][group][row] */
    float *staging;     /* [worker][padded_depth] */
} MatMulJob;

typedef struct {
    int64_t tile_rows;
    Task *quantize_row, *multiply_panel;
    void (*rotate)(float *values, int64_t count);
} MatMulKernels;

extern const MatMulKernels EACH_BUILD(matmul_kernels);
