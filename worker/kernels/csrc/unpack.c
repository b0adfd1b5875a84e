/* Reading rows back out of a packed matrix, for embeddings. */
#include "internal.h"

#include "halves.h"

static void unpack_block(const tw_matrix *m, const uint8_t *block, int lane, float *out, int n) {
    const uint8_t *codes = block + TW_SCALE_BYTES + 4 * lane;
    float scale = from_half(half_at(block, lane)) * m->scale;
    for (int k = 0; k < n; k++) {
        switch (m->format) {
        case TW_F32: memcpy(out + k, block + 4 * (k * TW_TILE + lane), 4); break;
        case TW_F16: out[k] = from_half(half_at(block, k * TW_TILE + lane)); break;
        case TW_BF16: out[k] = from_bits(half_at(block, k / 2 * 32 + 2 * lane + k % 2) << 16); break;
        case TW_INT8: out[k] = scale * (int8_t)codes[k / 4 * 64 + k % 4]; break;
        default: out[k] = scale * m->codebook[codes[k / 8 * 64 + k % 4] >> (k & 4) & 15];
        }
    }
}

void tw_unpack(const tw_matrix *m, const int64_t *ids, int count, float *out) {
    size_t blocks = TW_CEIL(m->cols, TW_BLOCK), block_bytes = TW_BLOCK_BYTES(m->format);
    for (int i = 0; i < count; i++, out += m->cols) {
        const uint8_t *block = m->data + (size_t)(ids[i] / TW_TILE) * blocks * block_bytes;
        for (int k = 0; k < m->cols; k += TW_BLOCK, block += block_bytes)
            unpack_block(m, block, (int)(ids[i] % TW_TILE), out + k, TW_MIN(TW_BLOCK, m->cols - k));
    }
}
