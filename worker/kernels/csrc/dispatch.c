/* Which instruction sets this CPU and operating system can run. */
#include "internal.h"

extern const tw_isa tw_portable, tw_avx2, tw_avx512, tw_avx512_bf16, tw_neon, tw_neon_dot;

#if defined(TW_X86)
#if defined(_MSC_VER)
#include <intrin.h>
#define cpuid(r, leaf, sub) __cpuidex((int *)(r), leaf, sub)
#define saved_registers() ((unsigned)_xgetbv(0))
#else
#include <cpuid.h>
#define cpuid(r, leaf, sub) __cpuid_count(leaf, sub, (r)[0], (r)[1], (r)[2], (r)[3])
static unsigned saved_registers(void) {
    unsigned low, high;
    __asm__("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
}
#endif

#define HAS(word, bits) (((word) & (bits)) == (bits))

static int detect(const tw_isa **found) {
    const unsigned fma_osxsave_f16c = 1u << 12 | 1u << 27 | 1u << 29;
    const unsigned avx512_f_dq_bw_vl = 1u << 16 | 1u << 17 | 1u << 30 | 1u << 31;
    const unsigned avx2 = 1u << 5, vnni = 1u << 11, bf16 = 1u << 5, ymm = 0x06, zmm = 0xe6;
    unsigned top[4], basic[4], extended[4], more[4];
    int n = 0;
    cpuid(top, 0, 0);
    cpuid(basic, 1, 0);
    if (top[0] < 7 || !HAS(basic[2], fma_osxsave_f16c)) return 0;
    cpuid(extended, 7, 0);
    cpuid(more, 7, 1);
    if (HAS(saved_registers(), zmm) && HAS(extended[1], avx512_f_dq_bw_vl) &&
        HAS(extended[2], vnni)) {
        if (extended[0] >= 1 && HAS(more[0], bf16)) found[n++] = &tw_avx512_bf16;
        found[n++] = &tw_avx512;
    }
    if (HAS(saved_registers(), ymm) && HAS(extended[1], avx2)) found[n++] = &tw_avx2;
    return n;
}

#elif defined(TW_ARM)
#if defined(TW_ARM_DOT) && !defined(__ARM_FEATURE_DOTPROD)
#include <sys/auxv.h>
#endif

static int detect(const tw_isa **found) {
    int n = 0;
#if defined(__ARM_FEATURE_DOTPROD)
    found[n++] = &tw_neon_dot;
#elif defined(TW_ARM_DOT)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found[n++] = &tw_neon_dot;
#endif
    found[n++] = &tw_neon;
    return n;
}

#else
static int detect(const tw_isa **found) {
    (void)found;
    return 0;
}
#endif

const tw_isa *tw_isa_at(int index) {
    const tw_isa *found[4];
    int n = detect(found);
    found[n++] = &tw_portable;
    return index >= 0 && index < n ? found[index] : NULL;
}

const char *tw_isa_name(const tw_isa *isa) { return isa->name; }

#if defined(_WIN32)
/* setuptools makes the linker export this name. The library is loaded by ctypes, never imported. */
void *PyInit__native(void) { return NULL; }
#endif
