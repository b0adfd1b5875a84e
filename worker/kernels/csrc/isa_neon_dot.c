/* This file compiles the kernels for NEON with the int8 dot product of Armv8.2. */
#include "isa.h"

#if defined(TW_ARM_DOT)
#if !defined(__ARM_FEATURE_DOTPROD)
#pragma GCC target("arch=armv8.2-a+dotprod")
#endif

#define ISA tw_neon_dot
#define ISA_NAME "neon-dot"
#define HAS_INT8_DOT 1
#include "neon.h"
#include "kernels.h"
#endif
