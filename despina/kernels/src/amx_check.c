/* Whether AMX works here: Linux must allow it, and it must give the bits that vectors give. */
#define _GNU_SOURCE
#include <errno.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "amx_check.h"
#include "matmul.h"

#ifdef __x86_64__
enum { ARCH_REQ_XCOMP_PERM = 0x1023, TILE_DATA = 18 };

int despina_request_amx(void) {
    return syscall(SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, TILE_DATA) ? errno : 0;
}

/* A whole block and part of one, and every depth that an instruction may take. */
enum { ROWS = 48, DEPTH = 2 * SUPERBLOCK };
static const PackedMatrix SAMPLES[] = {
    {.bits = 8, .block_size = DEPTH, .group_size = 128},
    {.bits = 4, .block_size = RUN, .group_size = RUN, .has_zero_points = 1},
    {.bits = 6, .block_size = STRIP, .group_size = STRIP},
    {.bits = 4, .block_size = RUN, .group_size = SUPERBLOCK, .has_steps = 1, .has_minimums = 1},
};

static bool multiply(float output[ROWS][PANEL], PackedMatrix matrix, int64_t isa) {
    static const MatMulKernels *const builds[] = {EACH_BUILD_ADDRESS(matmul_kernels)};
    static _Alignas(CACHE_LINE) char scratch[8 * ROWS * DEPTH];
    static uint8_t weights[2 * PANEL * DEPTH];
    static float input[ROWS * DEPTH];
    fill_with_noise(weights, sizeof weights, 1);
    for (size_t i = 1; i < sizeof weights; i += 2) weights[i] &= ~4; /* so no float16 is a NaN */
    for (size_t i = 0; i < ROWS * DEPTH; i++) input[i] = (int8_t)weights[i] + 0.5f;
    matrix.depth = DEPTH, matrix.columns = PANEL, matrix.scale_bytes = 2, matrix.unit = 1;
    MatMulJob job = {.matrix = matrix, .input = input};
    if (bind_weights(&job, &(Tensor){.data = weights, .size = sizeof weights}, 1)) return false;
    choose_amx(&job, isa, ROWS);
    take_matmul_scratch(&job, &(Arena){.memory = scratch}, ROWS, 1);
    for (int64_t row = 0; row < ROWS; row++) builds[isa]->quantize_row(&job, row, row, 0);
    Piece piece = {.rows = ROWS, .next = weights, .output = *output, .output_stride = PANEL};
    builds[isa]->multiply_piece(&job, &piece);
    return true;
}

static bool gives_the_same_bits(int64_t isa, int64_t without_amx) {
    for (size_t i = 0; i < sizeof SAMPLES / sizeof *SAMPLES; i++) {
        float found[ROWS][PANEL], expected[ROWS][PANEL];
        if (!multiply(found, SAMPLES[i], isa) || !multiply(expected, SAMPLES[i], without_amx) ||
            memcmp(found, expected, sizeof found))
            return false;
    }
    return isa == ISA_AMX ? check_amx_attention_vnni() : check_amx_attention_avx2();
}

/* A child process tries it, so that not even a fault stops the server. Unlike `fork`, this runs
 * no library's handlers, and sends no SIGCHLD. */
int despina_check_amx(void) {
    bool has_vnni = despina_supported_isas() >> ISA_VNNI & 1;
    pid_t child = syscall(SYS_clone, 0L, 0L, 0L, 0L, 0L);
    if (!child) {
        prctl(PR_SET_DUMPABLE, 0L);
        _exit(has_vnni ? !gives_the_same_bits(ISA_AMX, ISA_VNNI)
                       : !gives_the_same_bits(ISA_AMX_AVX2, ISA_AVX2));
    }
    int status = -1;
    if (child > 0) (void)TEMP_FAILURE_RETRY(waitpid(child, &status, __WALL));
    return despina_amx_works = !status;
}
#endif
