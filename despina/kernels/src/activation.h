/* What follows an MLP's first matmul. */
#pragma once

#include "matmul.h"
#include "simd.h"

/* x times the normal distribution's share below x, within 1e-6. The polynomial is fitted to the
 * base-2 logarithm of the share beyond |x|, of which nothing is left at 6. */
INLINE Floats gelu(Floats x) {
    Floats distance = -larger(splat(-6), -absolute(x));
    Floats tail = fused(distance, splat(-4.73317194e-4f), splat(7.08456999e-3f));
    tail = fused(distance, tail, splat(-5.18272970e-2f));
    tail = fused(distance, tail, splat(-4.59992679e-1f));
    tail = fused(distance, tail, splat(-1.15078766f));
    tail = fused(distance, tail, splat(-1.00003766f));
    return fused(-distance, power_of_two(tail), larger(splat(0), x));
}

INLINE Floats gelu_tanh(Floats x) {
    return x * sigmoid(x * fused(x * x, splat(0.0713548163f), splat(1.59576912f)));
}

/* `up` is the gate's partner, and is not read by an activation that has no gate. */
INLINE Floats activate(const Activation *activation, Floats x, Floats up) {
    switch (activation->kind) {
    case SILU_GATE:
        return x * sigmoid(x) * up;
    case GELU:
        return gelu(x);
    case GELU_TANH:
        return gelu_tanh(x);
    case GELU_GATE:
        return gelu(x) * up;
    case GELU_TANH_GATE:
        return gelu_tanh(x) * up;
    case CLAMPED_SILU_GATE: {
        Floats floor = splat(-activation->limit);
        x = -larger(floor, -x);
        up = -larger(floor, -larger(floor, up));
        return x * sigmoid(x * activation->alpha) * (up + 1);
    }
    case RELU_SQUARED:
        x = larger(splat(0), x);
        return x * x;
    default:
        return x;
    }
}

/* Stores the first `count` outputs of one row of a panel, after their bias and activation.
 * `bias` may be null. With a gate, the ups' biases are `columns` after the gates'. */
INLINE void finish_row(float *output, const float *totals, int64_t count,
                       const Activation *activation, const float *bias, int64_t columns) {
    bool gated = has_gate(activation);
    ROLLED for (int64_t c = 0; c < count; c += LANES) {
        Floats x = AT(Floats, totals + c), up = gated ? AT(Floats, totals + PANEL / 2 + c) : x;
        if (bias) x += load_some(bias + c, count - c);
        if (bias && gated) up += load_some(bias + columns + c, count - c);
        store_some(output + c, activate(activation, x, up), count - c);
    }
}
