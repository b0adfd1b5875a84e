/* Turning float weights into the INT8 and NIBBLE formats of tokenwell.h. */
#include "internal.h"

typedef struct {
    const tw_matrix *matrix;
    const float *values, *ranges, *bounds;
    const uint16_t *scales;
    int first, count;
} quantize_job;

/* bitsandbytes' rule: the code is the number of midpoints below the scaled weight. */
static void encode_nibbles(const float *scaled, const float *bounds, uint8_t *lane) {
    int32_t codes[TW_BLOCK] = {0};
    for (int b = 0; b < 15; b++)
        for (int k = 0; k < TW_BLOCK; k++) codes[k] += scaled[k] > bounds[b];
    for (int k = 0; k < TW_BLOCK; k += 8)
        for (int j = 0; j < 4; j++) lane[8 * k + j] = (uint8_t)(codes[k + j] | codes[k + 4 + j] << 4);
}

static void encode_bytes(const float *scaled, uint8_t *lane) {
    int8_t codes[TW_BLOCK];
    for (int k = 0; k < TW_BLOCK; k++) {
        float x = scaled[k] > -1 ? TW_MIN(scaled[k], 1) : -1;
        codes[k] = (int8_t)((int)(x * 127 + 127.5f) - 127);
    }
    for (int k = 0; k < TW_BLOCK; k += 4) memcpy(lane + 16 * k, codes + k, 4);
}

static void quantize_row(const quantize_job *j, int index) {
    const tw_matrix *m = j->matrix;
    int blocks = TW_CEIL(m->cols, TW_BLOCK), row = j->first + index;
    uint8_t *block = m->data + (size_t)(row / TW_TILE) * blocks * TW_BLOCK_BYTES(m->format);
    for (int b = 0; b < blocks; b++, block += TW_BLOCK_BYTES(m->format)) {
        const float *values = j->values + (size_t)index * m->cols + b * TW_BLOCK;
        float range = j->ranges[(size_t)index * blocks + b], scaled[TW_BLOCK] = {0};
        float inverse = fabsf(range) > 1e-38f ? 1 / range : 0;
        for (int k = 0, n = TW_MIN(TW_BLOCK, m->cols - b * TW_BLOCK); k < n; k++)
            scaled[k] = values[k] * inverse;
        memcpy(block + 2 * (row % TW_TILE), j->scales + (size_t)index * blocks + b, 2);
        uint8_t *lane = block + TW_SCALE_BYTES + 4 * (row % TW_TILE);
        if (m->format == TW_NIBBLE) encode_nibbles(scaled, j->bounds, lane);
        else encode_bytes(scaled, lane);
    }
}

static void run_quantize(tw_worker *w, const void *arg) {
    const quantize_job *j = arg;
    for (int tile; (tile = tw_next(w, TW_CEIL(j->count, TW_TILE))) >= 0;)
        for (int i = tile * TW_TILE; i < TW_MIN(j->count, (tile + 1) * TW_TILE); i++)
            quantize_row(j, i);
}

void tw_quantize(const tw_context *c, const tw_matrix *m, int first, int count, const float *values,
                 const float *ranges, const uint16_t *scales, const float *bounds) {
    quantize_job job = {m, values, ranges, bounds, scales, first, count};
    tw_parallel(c, run_quantize, &job);
}
