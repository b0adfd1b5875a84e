/* This header holds the platform checks and small macros that every source file uses. */
#ifndef TW_COMMON_H
#define TW_COMMON_H

#include <math.h>
#include <stdbool.h>
#include <string.h>

#include "tokenwell.h"

#if defined(__x86_64__) || defined(_M_X64)
#define TW_X86 1
#elif defined(__aarch64__) || defined(_M_ARM64)
#define TW_ARM 1
/* Only GCC can turn the dot-product intrinsics on for one file in all versions. */
#if defined(__ARM_FEATURE_DOTPROD) || (defined(__linux__) && !defined(__clang__))
#define TW_ARM_DOT 1
#endif
#endif

/* The kernels use forced inlining as C++ uses templates. A TW_INLINE function's `const` parameters,
 * such as the format and the number of rows, are constants in each inlined copy, so its TW_UNROLL
 * loops unroll and its sums stay in registers. Defining TW_NO_FORCED_INLINING gives the same
 * results and compiles much faster. */
#if defined(TW_NO_FORCED_INLINING)
#define TW_INLINE static inline
#define TW_UNROLL
#elif defined(_MSC_VER) && !defined(__clang__)
#define TW_INLINE static __forceinline
#define TW_UNROLL
#elif defined(__clang__)
/* Given a count, clang unrolls a loop before inlining has made its length a constant. The sums then
 * stay in memory, and a matmul takes three times as long. */
#define TW_INLINE static inline __attribute__((always_inline))
#define TW_UNROLL _Pragma("clang loop unroll(full)")
#else
#define TW_INLINE static inline __attribute__((always_inline))
#define TW_UNROLL _Pragma("GCC unroll 16")
#endif

/* Left to itself, GCC unrolls a kernel's outer loops, and loads what does not change in one before
 * it starts, until the sums no longer fit the registers. */
#if defined(__GNUC__)
#define NO_UNROLL _Pragma("GCC unroll 1")
#define FORBID_HOISTING(pointer) __asm__ volatile("" : "+r"(pointer))
#else
#define NO_UNROLL
#define FORBID_HOISTING(pointer)
#endif

#if defined(_MSC_VER) && !defined(__clang__)
#define TW_NOINLINE static __declspec(noinline)
#else
#define TW_NOINLINE static __attribute__((noinline))
#endif

#define TW_MIN(a, b) ((a) < (b) ? (a) : (b))
#define TW_MAX(a, b) ((a) > (b) ? (a) : (b))
#define TW_CEIL_DIV(value, divisor) (((value) + (divisor) - 1) / (divisor))
#define TW_ROUND_UP(value, multiple) (TW_CEIL_DIV(value, multiple) * (multiple))

/* The bits of an E4M3 number, moved into a float16, give its value divided by this. */
#define TW_E4M3_FACTOR 256.0f

enum {
    TW_LANES = 16, /* A vector has this many floats, on every instruction set. */
    TW_LINE = 64   /* A CPU cache line has this many bytes. */
};

#endif
