/* Reading rows back out of a packed matrix, for embeddings. */
#include "internal.h"

#include "halves.h"

static void unpack_span(const tw_matrix *m, const uint8_t *span, int lane, int first, float *row) {
    const uint8_t *codes = span + tw_head_bytes(m) + 4 * lane;
    float scale = from_half(half_at(span, lane)) * m->scale, zero = span[TW_SCALE_BYTES + lane];
    for (int k = 0, n = TW_MIN(tw_span(m), m->cols - first); k < n; k++) {
        float *out = row + (m->order ? m->order[first + k] : first + k);
        switch (m->format) {
        case TW_F32: memcpy(out, span + 4 * (k * TW_TILE + lane), 4); break;
        case TW_F16: *out = from_half(half_at(span, k * TW_TILE + lane)); break;
        case TW_BF16: *out = from_bits(half_at(span, k / 2 * 32 + 2 * lane + k % 2) << 16); break;
        case TW_INT8: *out = scale * (int8_t)codes[k / 4 * 64 + k % 4]; break;
        default: {
            int nibble = codes[k / 8 * 64 + k % 4] >> (k & 4) & 15;
            *out = scale * (m->format == TW_AFFINE ? nibble - zero : m->codebook[nibble]);
        }
        }
    }
}

void tw_unpack_rows(const tw_matrix *m, const int64_t *ids, int count, float *out) {
    for (int i = 0; i < count; i++, out += m->cols) {
        const uint8_t *span = tw_tile(m, (size_t)(ids[i] / TW_TILE));
        for (int k = 0; k < m->cols; k += tw_span(m), span += tw_span_bytes(m))
            unpack_span(m, span, (int)(ids[i] % TW_TILE), k, out);
    }
}
