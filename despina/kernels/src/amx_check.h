/* The parts of `despina_check_amx` that are compiled for a build. */
#pragma once

#include "operator.h"

static inline void fill_with_noise(void *bytes, size_t count, uint32_t state) {
    for (size_t i = 0; i < count; i++)
        ((uint8_t *)bytes)[i] = (state = state * 1664525 + 1013904223) >> 24;
}

bool check_amx_attention_avx2(void), check_amx_attention_vnni(void);
