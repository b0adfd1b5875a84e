/* This file compiles the kernels for AVX-512 with VNNI. */
#include "isa.h"

#if defined(TW_X86)
#include <immintrin.h>

#if defined(__clang__)
#pragma clang attribute push( \
    __attribute__((target("avx512f,avx512dq,avx512bw,avx512vl,avx512vnni"))), apply_to = function)
#elif defined(__GNUC__)
#pragma GCC target("avx512f,avx512dq,avx512bw,avx512vl,avx512vnni")
#endif

#define ISA tw_avx512
#define ISA_NAME "avx512"
#include "avx512.h"
#include "kernels.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
