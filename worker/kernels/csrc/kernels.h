/* This header is the body of every instruction set. Each isa_*.c file defines the vector operations
 * that isa_portable.c documents and then includes it, so the kernels are written only once.
 *
 * The loops that are marked TW_UNROLL keep small arrays of sums in registers. common.h says how. In
 * such a loop, `r` counts the input rows of one pass, and `t` or `v` its tiles or vectors.
 */

/* This runs CALL(n) with n a constant that equals `rows`, so that the compiler makes one copy of
 * the kernel for each number of rows. `max_rows` is from 4 to 8. */
#define WITH_CONSTANT_ROWS(rows, max_rows, CALL) \
    switch (rows) {                              \
    case 1:                                      \
        CALL(1);                                 \
        break;                                   \
    case 2:                                      \
        CALL(2);                                 \
        break;                                   \
    case 3:                                      \
        CALL(3);                                 \
        break;                                   \
    case 4:                                      \
        CALL(4);                                 \
        break;                                   \
    case 5:                                      \
        if ((max_rows) >= 5) {                   \
            CALL(5);                             \
        }                                        \
        break;                                   \
    case 6:                                      \
        if ((max_rows) >= 6) {                   \
            CALL(6);                             \
        }                                        \
        break;                                   \
    case 7:                                      \
        if ((max_rows) >= 7) {                   \
            CALL(7);                             \
        }                                        \
        break;                                   \
    case 8:                                      \
        if ((max_rows) >= 8) {                   \
            CALL(8);                             \
        }                                        \
        break;                                   \
    }

/* A matmul task has at most this many input rows. They stay in L2 while the weights stream past. */
#if !defined(MAX_TASK_ROWS)
#define MAX_TASK_ROWS 96
#endif
_Static_assert(MAX_TASK_ROWS % TW_ROW_GROUP == 0, "linear.c rounds a task up to whole row groups");

enum {
    FLOAT_ROWS = 6,  /* This many input rows share one pass over float weights, or over keys. */
    MAX_ROWS = 8,    /* No pass has more input rows than this. */
    MAX_VECTORS = 4  /* VECTORS_PER_ROW is never more than this. */
};

/* Each of these uses only those before it. */
#include "kernel_elementwise.h"
#include "kernel_streams.h"
#include "kernel_matmul.h"
#include "kernel_bounds.h"
#include "kernel_lora.h"
#include "kernel_softmax.h"
#include "kernel_attention.h"
#include "kernel_segments.h"
#include "kernel_recurrent.h"

const tw_isa ISA = {
    .name = ISA_NAME,
    .max_streams = MAX_STREAMS,
    .max_task_rows = MAX_TASK_ROWS,
    .max_codebook_value = MAX_CODEBOOK_VALUE,
    .prepare_row = prepare_row,
    .matmul = matmul,
    .prepare_bounds = prepare_bounds,
    .bound_outputs = bound_outputs,
    .add_lora = add_lora,
    .attend = attend,
    .attend_segment = attend_segment,
    .merge_segments = merge_segments,
    .convolve = convolve,
    .scan = scan,
    .l2_normalize = l2_normalize,
    .normalize_group = normalize_group,
    .activate = activate,
    .clamped_swiglu = clamped_swiglu,
    .to_float16 = to_float16,
    .to_int8 = to_int8,
};
