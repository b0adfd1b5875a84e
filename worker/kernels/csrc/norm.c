/* This file applies an RMSNorm or a LayerNorm to part of a row, one group at a time. */
#include "forward_state.h"

void tw_normalize(const tw_isa *isa, const tw_norm *norm, const float *x, int offset, int count,
                  float *out) {
    if (!tw_has_norm(norm)) {
        memmove(out, x, count * sizeof *x);
        return;
    }
    for (int start = 0; start < count; start += norm->group_size) {
        /* A weight that is shorter than the row repeats, as when all heads share one. */
        int first_weight = (offset + start) % norm->size;
        isa->normalize_group(norm, first_weight, x + start, out + start);
    }
}
