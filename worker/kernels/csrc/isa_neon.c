/* This file compiles the kernels for NEON as every 64-bit Arm CPU has it. */
#include "isa.h"

#if defined(TW_ARM)
#define ISA tw_neon
#define ISA_NAME "neon"
#include "neon.h"
#include "kernels.h"
#endif
