/* Finds the widest build of the kernels that both the CPU and the operating system support. */
#include "operator.h"

#ifdef __x86_64__
#include <cpuid.h>

enum { SAVES_YMM = 0x06, SAVES_ZMM = 0xe6 };

static bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

int despina_best_isa(void) {
    unsigned a, b, c, d, saved;
    if (!__get_cpuid(1, &a, &b, &c, &d) || !has_all(c, bit_OSXSAVE | bit_FMA | bit_F16C))
        return ISA_PORTABLE;
    __asm__ volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
    if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || !has_all(b, bit_AVX2) ||
        !has_all(saved, SAVES_YMM))
        return ISA_PORTABLE;
    if (!has_all(b, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL) ||
        !has_all(saved, SAVES_ZMM))
        return ISA_AVX2;
    return has_all(c, bit_AVX512VNNI) ? ISA_VNNI : ISA_AVX512;
}
#else
int despina_best_isa(void) { return ISA_PORTABLE; }
#endif
