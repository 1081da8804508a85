/* Asks which builds of the kernels this CPU can run. */
#include "operator.h"

static bool has_all(unsigned long bits, unsigned long wanted) { return (bits & wanted) == wanted; }

_Atomic bool despina_amx_works;

#ifdef __x86_64__
#include <cpuid.h>

enum { SAVES_YMM = 0x06, SAVES_ZMM = 0xe6, SAVES_TILES = 3 << 17 };
enum { HAS_AVX_VNNI = 1 << 4, HAS_AMX_TILE = 1 << 24, HAS_AMX_INT8 = 1 << 25 };

static unsigned saved_registers(void) {
    unsigned low, high;
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
}

static unsigned ask_cpu(void) {
    unsigned a, b, c, d, isas = 1 << ISA_PORTABLE;
    if (!__get_cpuid(1, &a, &b, &c, &d) || !has_all(c, bit_OSXSAVE | bit_FMA | bit_F16C))
        return isas;
    unsigned saved = saved_registers();
    if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || !has_all(b, bit_AVX2) ||
        !has_all(saved, SAVES_YMM))
        return isas;
    isas |= 1 << ISA_AVX2;
    if (has_all(b, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL) &&
        has_all(saved, SAVES_ZMM))
        isas |= 1 << ISA_AVX512 | has_all(c, bit_AVX512VNNI) << ISA_VNNI;
    unsigned last_subleaf = a;
    __get_cpuid(0, &a, &b, &c, &d);
    if (b == signature_AMD_ebx) isas |= (isas >> ISA_VNNI & 1) << ISA_VNNI_AMD;
    if (last_subleaf >= 1 && __get_cpuid_count(7, 1, &a, &b, &c, &d))
        isas |= has_all(a, HAS_AVX_VNNI) << ISA_AVX_VNNI;
    return isas;
}

int despina_cpu_has_amx(void) {
    unsigned a, b, c, d;
    return ask_cpu() >> ISA_VNNI & 1 && has_all(saved_registers(), SAVES_TILES) &&
           __get_cpuid_count(7, 0, &a, &b, &c, &d) && has_all(d, HAS_AMX_TILE | HAS_AMX_INT8);
}
#else
#include <sys/auxv.h>

/* Linux's HWCAP_ASIMDDP and HWCAP2_I8MM, which older headers lack. */
enum { HAS_SDOT = 1 << 20, HAS_SMMLA = 1 << 13 };

static unsigned ask_cpu(void) {
    bool has_sdot = has_all(getauxval(AT_HWCAP), HAS_SDOT);
    bool has_smmla = has_sdot && has_all(getauxval(AT_HWCAP2), HAS_SMMLA);
    return 1 << ISA_PORTABLE | has_sdot << ISA_SDOT | has_smmla << ISA_SMMLA;
}

int despina_cpu_has_amx(void) { return false; }
#endif

unsigned despina_supported_isas(void) {
    static _Atomic unsigned isas; /* asking the CPU traps to the hypervisor, so ask once */
    if (!isas) isas = ask_cpu();
    return despina_amx_works ? isas | 1 << ISA_AMX_AVX2 | (isas >> ISA_VNNI & 1) << ISA_AMX : isas;
}

OrtStatus *require_isa(int64_t isa) {
    REQUIRE(despina_supported_isas() >> isa & 1, "this CPU lacks instruction set %ld", isa);
    return NULL;
}
