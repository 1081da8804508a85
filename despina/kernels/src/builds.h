/* Each kernel is compiled once for each instruction set of its architecture. */
#pragma once

#include <stdbool.h>

#include "ort_abi.h"

/* In the order of `library.INSTRUCTION_SETS`. */
enum {
    ISA_PORTABLE, ISA_AVX2, ISA_AVX512, ISA_AVX_VNNI, ISA_VNNI, ISA_VNNI_AMD, ISA_AMX_AVX2, ISA_AMX,
    ISA_SDOT, ISA_SMMLA, NUM_ISAS
};

/* `amx` is the code of `vnni`, which hands large products to AMX. No CPU has AMX without VNNI, but
 * `amx_avx2` lets one with only AVX2 test it, by emulation. */
#if defined(BUILD_vnni) || defined(BUILD_avx2)
#define HAS_AMX 1
#else
#define HAS_AMX 0
#endif

/* `vnni_amd` has the instructions of `vnni`, and uses them as suits a Zen core. */
#ifdef BUILD_vnni_amd
#define HAS_WINOGRAD 1
#else
#define HAS_WINOGRAD 0
#endif

static inline bool is_amx(int64_t isa) { return isa == ISA_AMX || isa == ISA_AMX_AVX2; }

#ifdef __x86_64__
#define FOR_BUILDS(X, name)                                                                   \
    X(ISA_PORTABLE, name##_portable), X(ISA_AVX2, name##_avx2), X(ISA_AVX512, name##_avx512), \
        X(ISA_AVX_VNNI, name##_avx_vnni), X(ISA_VNNI, name##_vnni),                           \
        X(ISA_VNNI_AMD, name##_vnni_amd), X(ISA_AMX_AVX2, name##_avx2), X(ISA_AMX, name##_vnni)
#else
#define FOR_BUILDS(X, name) \
    X(ISA_PORTABLE, name##_portable), X(ISA_SDOT, name##_sdot), X(ISA_SMMLA, name##_smmla)
#endif

#define BUILD_NAME(isa, name) name
#define BUILD_ENTRY(isa, name) [isa] = &name

/* To declare a kernel's builds, and to list them in a table that an `isa` indexes. */
#define EACH_BUILD(name) FOR_BUILDS(BUILD_NAME, name)
#define EACH_BUILD_ADDRESS(name) FOR_BUILDS(BUILD_ENTRY, name)

/* A bit for each instruction set that both the CPU and the operating system support. */
EXPORT unsigned despina_supported_isas(void);

/* AMX counts as supported only after these three, in this order. The second returns an errno. */
EXPORT int despina_cpu_has_amx(void);
EXPORT int despina_request_amx(void);
EXPORT int despina_check_amx(void);
EXPORT extern _Atomic bool despina_amx_works;

OrtStatus *require_isa(int64_t isa);
