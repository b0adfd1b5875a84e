/* The kernels, compiled once for each isa_ file in terms of its vector operations. */

/* Instantiates CALL(n) for a row count known only at run time, so that the
 * compiler can keep each row's sums in registers. */
#define FOR_ROWS(rows, most, CALL)              \
    switch (rows) {                             \
    case 1: CALL(1); break;                     \
    case 2: CALL(2); break;                     \
    case 3: CALL(3); break;                     \
    case 4: CALL(4); break;                     \
    case 5: if ((most) >= 5) { CALL(5); } break; \
    case 6: if ((most) >= 6) { CALL(6); } break; \
    case 7: if ((most) >= 7) { CALL(7); } break; \
    case 8: if ((most) >= 8) { CALL(8); } break; \
    }

enum { DENSE_ROWS = 6 }; /* input rows that share one pass over float weights */

#include "kernel_rows.h"
#include "kernel_matmul.h"
#include "kernel_adapter.h"
#include "kernel_attention.h"

const tw_isa ISA = {ISA_NAME, prepare, multiply, adapt, attend, norm, activate, to_half};
