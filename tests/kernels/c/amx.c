/* Emulates AMX on a CPU that lacks it. Each tile instruction faults there, and is carried out here.
 * So the tests run the machine code that is shipped, with whatever the compiler left in memory.
 * What would fault on a real CPU, by Intel's manual, still does. */
#define _GNU_SOURCE
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define EXPORT __attribute__((visibility("default")))

EXPORT _Atomic int64_t num_products;
/* Added to every sum, to stand for a CPU that is wrong. */
EXPORT int32_t added_error;

static _Thread_local struct {
    struct {
        uint8_t palette, zeros[15];
        uint16_t bytes[16];
        uint8_t rows[16];
    } shapes;
    union {
        uint8_t bytes[16][64];
        uint32_t sums[16][16];
    } tiles[8];
} amx;

static bool configure(const void *shapes) {
    memset(&amx, 0, sizeof amx);
    memcpy(&amx.shapes, shapes, 64);
    bool is_valid = amx.shapes.palette == 1;
    for (int i = 0; i < 15; i++) is_valid &= !amx.shapes.zeros[i];
    for (int i = 0; i < 16; i++) {
        int bytes = amx.shapes.bytes[i], rows = amx.shapes.rows[i];
        is_valid &= i < 8 ? bytes <= 64 && rows <= 16 && !bytes == !rows : !bytes && !rows;
    }
    return is_valid;
}

static bool is_tile(int tile) {
    return tile < 8 && amx.shapes.rows[tile] && amx.shapes.bytes[tile] % 4 == 0;
}

static bool move(int tile, char *memory, int64_t stride, bool is_load) {
    if (!is_tile(tile)) return false;
    for (int r = 0; r < amx.shapes.rows[tile]; r++, memory += stride) {
        void *row = amx.tiles[tile].bytes[r];
        memcpy(is_load ? row : memory, is_load ? memory : row, amx.shapes.bytes[tile]);
    }
    return true;
}

static bool multiply(int sums, int left, int right, bool is_left_signed, bool is_right_signed) {
    const uint16_t *bytes = amx.shapes.bytes;
    const uint8_t *rows = amx.shapes.rows;
    if (!is_tile(sums) || !is_tile(left) || !is_tile(right)) return false;
    if (sums == left || sums == right || left == right) return false;
    if (rows[sums] != rows[left] || bytes[sums] != bytes[right] || bytes[left] != 4 * rows[right])
        return false;
    int16_t a[64], b[16][64] = {0};
    for (int k = 0; k < bytes[left]; k++)
        for (int n = 0; n < 16; n++) {
            uint8_t byte = amx.tiles[right].bytes[k / 4][4 * n + k % 4];
            b[n][k] = is_right_signed ? (int8_t)byte : byte;
        }
    for (int m = 0; m < rows[sums]; m++) {
        const uint8_t *row = amx.tiles[left].bytes[m];
        for (int k = 0; k < 64; k++) a[k] = is_left_signed ? (int8_t)row[k] : row[k];
        for (int n = 0; n < bytes[sums] / 4; n++) {
            int32_t sum = added_error;
            for (int k = 0; k < 64; k++) sum += a[k] * b[n][k];
            amx.tiles[sums].sums[m][n] += sum;
        }
    }
    num_products++;
    return true;
}

/* The bytes are: C4, inverted R X B and the map, W and an inverted operand and L and the prefix,
 * the opcode, ModRM, and for memory perhaps SIB and a displacement. */
static bool execute(greg_t *registers) {
    static const int numbered[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP,
                                   REG_RSI, REG_RDI, REG_R8,  REG_R9,  REG_R10, REG_R11,
                                   REG_R12, REG_R13, REG_R14, REG_R15};
    enum { NO_PREFIX, PREFIX_66, PREFIX_F3, PREFIX_F2 };
    const uint8_t *code = (const uint8_t *)registers[REG_RIP], *end = code + 5;
    if (code[0] != 0xc4 || (code[1] & 31) != 2 || code[2] & 0x84) return false;
    int prefix = code[2] & 3, third = ~code[2] >> 3 & 15, opcode = code[3], mode = code[4] >> 6;
    int tile = (code[4] >> 3 & 7) | (~code[1] >> 4 & 8), base = code[4] & 7;
    bool is_memory = mode != 3, has_sib = is_memory && base == 4;
    int64_t stride = 0, offset = 0;
    if (has_sib) {
        int sib = *end++, index = (sib >> 3 & 7) | (~code[1] >> 3 & 8);
        if (index != 4) stride = registers[numbered[index]] << (sib >> 6);
        base = sib & 7;
    }
    if (mode == 2 || (mode == 0 && base == 5)) return false; /* amx.h has no long displacement */
    if (mode == 1) offset = (int8_t)*end++;
    base |= ~code[1] >> 2 & 8;
    char *memory = (char *)registers[numbered[base]] + offset;
    registers[REG_RIP] = (greg_t)end;
    if (opcode == 0x5e && !is_memory) return multiply(tile, base, third, prefix & 2, prefix & 1);
    if (third) return false;
    if (opcode == 0x4b && has_sib && prefix) return move(tile, memory, stride, prefix != PREFIX_F3);
    if (opcode != 0x49) return false;
    if (prefix == NO_PREFIX && is_memory) return configure(memory + stride);
    if (prefix == NO_PREFIX) return memset(&amx, 0, sizeof amx);
    return prefix == PREFIX_F2 && !is_memory && is_tile(tile) && memset(&amx.tiles[tile], 0, 1024);
}

static struct sigaction earlier;

EXPORT void stop(void) { sigaction(SIGILL, &earlier, NULL); }

static void on_fault(int signal, siginfo_t *info, void *context) {
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs, at = registers[REG_RIP];
    if (execute(registers)) return;
    registers[REG_RIP] = at;
    stop();
}

EXPORT void start(void) {
    sigaction(SIGILL, &(struct sigaction){.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO},
              &earlier);
}
