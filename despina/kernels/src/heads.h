/* Takes new tokens' heads from the operator's inputs, and writes keys and values into the pool. */
#pragma once

#include "kv_codec.h"

/* Copies a head, pads it, and normalises it if there is a `norm`. */
static void read_head(float *head, const AttentionJob *job, Rows rows, int64_t token, int64_t index,
                      const float *norm) {
    int64_t size = rows.head_size, dims = ROUND_UP(size, PAGE);
    memcpy(head, rows.data + token * rows.stride + index * size, size * sizeof(float));
    for (int64_t d = size; d < dims; d++) head[d] = 0;
    if (!norm) return;
    float factor = 1 / sqrtf(sum_of_squares(head, dims) / size + job->config.qk_norm_epsilon);
    for (int64_t d = 0; d < size; d++) head[d] = head[d] * factor * norm[d];
}

INLINE void turn_pairs(float *restrict xs, float *restrict ys, int step, const float *cos,
                   const float *sin, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        float x = xs[i * step], y = ys[i * step];
        xs[i * step] = x * cos[i] - y * sin[i];
        ys[i * step] = y * cos[i] + x * sin[i];
    }
}

static void rotate_head(float *head, const AttentionJob *job, int64_t token) {
    int64_t count = job->rotary_size;
    if (!count) return;
    const float *cos = job->cos + token * count, *sin = job->sin + token * count;
    if (job->config.rotary_interleaved)
        turn_pairs(head, head + 1, 2, cos, sin, count);
    else
        turn_pairs(head, head + count, 1, cos, sin, count);
}

INLINE void write_head(const AttentionJob *job, int64_t token, int64_t kv_head, int dtype) {
    int64_t position = job->positions[token], slot = position % PAGE;
    int64_t size = element_bytes(dtype);
    char *page = find_page(job, job->block_table_of_token[token], kv_head, position);
    float head[MAX_HEAD_SIZE], *scales = page_scales(job, page);
    read_head(head, job, job->keys, token, kv_head, job->key_norm);
    rotate_head(head, job, token);
    scales[slot] = store_head(page + slot * size, PAGE, head, job->key_dims, dtype);
    read_head(head, job, job->values, token, kv_head, job->value_norm);
    char *value = page + (PAGE * job->key_dims + slot * job->value_dims) * size;
    scales[PAGE + slot] = store_head(value, 1, head, job->value_dims, dtype);
}

static void write_token(const void *shared, int64_t token, int64_t worker) {
    const AttentionJob *job = shared;
    for (int64_t kv_head = 0; kv_head < job->config.num_kv_heads; kv_head++)
        WITH_KV_DTYPE(job->config.kv_dtype, write_head(job, token, kv_head, dtype))
}
