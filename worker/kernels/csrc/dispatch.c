/* This file detects which instruction sets this CPU and its operating system can run. */
#include "isa.h"

extern const tw_isa tw_portable;
extern const tw_isa tw_avx2;
extern const tw_isa tw_avx512;
extern const tw_isa tw_avx512_bf16;
extern const tw_isa tw_neon;
extern const tw_isa tw_neon_dot;

/* An ISA list holds the instruction sets that can run here, best first. */
typedef struct {
    const tw_isa *isas[4];
    int count;
} isa_list;

/* Adds an instruction set to the end of a list. */
static void append(isa_list *list, const tw_isa *isa) {
    list->isas[list->count] = isa;
    list->count++;
}

#if defined(TW_X86)
#if defined(_MSC_VER)
#include <intrin.h>
#define cpuid(registers, leaf, subleaf) __cpuidex((int *)(registers), leaf, subleaf)
#define os_saved_registers() ((unsigned)_xgetbv(0))
#else
#include <cpuid.h>
#define cpuid(registers, leaf, subleaf)                                                \
    __cpuid_count(leaf, subleaf, (registers)[EAX], (registers)[EBX], (registers)[ECX], \
                  (registers)[EDX])

/* Returns XCR0, whose bits say which registers the operating system saves for each thread. */
static unsigned os_saved_registers(void) {
    unsigned low;
    unsigned high;
    __asm__("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
}
#endif

enum { EAX, EBX, ECX, EDX };

/* Returns whether all of `bits` are set in `word`. */
static bool has_all(unsigned word, unsigned bits) {
    return (word & bits) == bits;
}

/* Appends the x86 vector instruction sets that can run here. */
static void detect_vector_isas(isa_list *list) {
    const unsigned fma_osxsave_f16c = 1u << 12 | 1u << 27 | 1u << 29;
    const unsigned avx2 = 1u << 5;
    const unsigned avx512_f_dq_bw_vl = 1u << 16 | 1u << 17 | 1u << 30 | 1u << 31;
    const unsigned avx512_vnni = 1u << 11;
    const unsigned avx512_bf16 = 1u << 5;
    const unsigned ymm_registers = 0x06;
    const unsigned zmm_registers = 0xe6;

    unsigned leaf_0[4];
    unsigned leaf_1[4];
    cpuid(leaf_0, 0, 0);
    cpuid(leaf_1, 1, 0);
    unsigned highest_leaf = leaf_0[EAX];
    if (highest_leaf < 7 || !has_all(leaf_1[ECX], fma_osxsave_f16c)) {
        return;
    }

    unsigned leaf_7[4];
    unsigned leaf_7_subleaf_1[4];
    cpuid(leaf_7, 7, 0);
    cpuid(leaf_7_subleaf_1, 7, 1);
    unsigned highest_subleaf = leaf_7[EAX];
    bool cpu_has_avx512 =
        has_all(leaf_7[EBX], avx512_f_dq_bw_vl) && has_all(leaf_7[ECX], avx512_vnni);
    if (cpu_has_avx512 && has_all(os_saved_registers(), zmm_registers)) {
        if (highest_subleaf >= 1 && has_all(leaf_7_subleaf_1[EAX], avx512_bf16)) {
            append(list, &tw_avx512_bf16);
        }
        append(list, &tw_avx512);
    }
    if (has_all(leaf_7[EBX], avx2) && has_all(os_saved_registers(), ymm_registers)) {
        append(list, &tw_avx2);
    }
}

#elif defined(TW_ARM)
#if defined(TW_ARM_DOT) && !defined(__ARM_FEATURE_DOTPROD)
#include <sys/auxv.h>
#endif

/* Appends the Arm vector instruction sets that can run here. */
static void detect_vector_isas(isa_list *list) {
#if defined(__ARM_FEATURE_DOTPROD)
    append(list, &tw_neon_dot);
#elif defined(TW_ARM_DOT)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) {
        append(list, &tw_neon_dot);
    }
#endif
    append(list, &tw_neon);
}

#else
/* Appends nothing, because this architecture has only the portable kernels. */
static void detect_vector_isas(isa_list *list) {
    (void)list;
}
#endif

const tw_isa *tw_isa_at(int index) {
    isa_list list = {.count = 0};
    detect_vector_isas(&list);
    append(&list, &tw_portable);
    if (index < 0 || index >= list.count) {
        return NULL;
    }
    return list.isas[index];
}

const char *tw_isa_name(const tw_isa *isa) {
    return isa->name;
}

int tw_isa_max_codebook_value(const tw_isa *isa) {
    return isa->max_codebook_value;
}

#if defined(_WIN32)
/* setuptools makes the linker export this name. The library is loaded by ctypes, never imported. */
void *PyInit__native(void) {
    return NULL;
}
#endif
