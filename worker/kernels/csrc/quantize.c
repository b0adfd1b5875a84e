/* Turning float weights, or saved codes, into the quantised formats of tokenwell.h. */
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

typedef struct {
    const tw_matrix *matrix;
    const tw_codes *codes;
} fill_job;

/* Up to 32 codes of one row, from column `first`, to their lane of the lines that hold them. */
static void fill_run(const tw_matrix *m, const tw_codes *c, int row, int first, uint8_t *lane) {
    const int64_t *col_at = c->col_at + first, row_at = c->row_at[row], flip = c->flip;
    const uint8_t *data = c->data;
    uint8_t run[32] = {0}, mask = (uint8_t)((1 << c->bits) - 1);
    for (int k = 0, n = TW_MIN(32, m->cols - first); k < n; k++) {
        int64_t at = (row_at + col_at[k]) ^ flip;
        run[k] = data[at >> 3] >> (at & 7) & mask;
    }
    if (m->format == TW_INT8) {
        for (int k = 0; k < 32; k++) run[k] += run[k] == 128; /* the kernels' range ends at -127 */
        for (int k = 0; k < 32; k += 4) memcpy(lane + 16 * k, run + k, 4);
    } else {
        for (int k = 0; k < 32; k += 8)
            for (int j = 0; j < 4; j++) lane[8 * k + j] = (uint8_t)(run[k + j] | run[k + 4 + j] << 4);
    }
}

/* The same for 32 nibbles that lie side by side in whole bytes: eight at a time. */
static void fill_words(const uint8_t *data, int flip, uint8_t *lane) {
    for (int k = 0; k < 32; k += 8) {
        uint32_t word;
        memcpy(&word, data + k / 2, 4);
        if (flip) word = (word & 0x0f0f0f0fu) << 4 | (word >> 4 & 0x0f0f0f0fu);
        /* Nibbles 0 1 2 3 4 5 6 7 become 0 4 1 5 2 6 3 7, by two exchanges. */
        word = (word & 0xff0000ffu) | (word & 0x0000ff00u) << 8 | (word >> 8 & 0x0000ff00u);
        word = (word & 0xf00ff00fu) | (word & 0x00f000f0u) << 4 | (word >> 4 & 0x00f000f0u);
        memcpy(lane + 8 * k, &word, 4);
    }
}

static int side_by_side(const tw_matrix *m, const tw_codes *c, int first) {
    int all = c->bits == 4 && first + 32 <= m->cols;
    for (int k = 1; all && k < 32; k++) all = c->col_at[first + k] == c->col_at[first] + 4 * k;
    return all;
}

static void run_fill(tw_worker *w, const void *arg) {
    const tw_matrix *m = ((const fill_job *)arg)->matrix;
    const tw_codes *c = ((const fill_job *)arg)->codes;
    int span = tw_span(m), spans = tw_spans(m), column_bytes = m->format == TW_INT8 ? 16 : 8;
    for (int tile; (tile = tw_next(w, TW_CEIL(m->rows, TW_TILE))) >= 0;) {
        for (int k = 0; k < m->cols; k += 32) {
            uint8_t *head = tw_tile(m, tile) + k / span * tw_span_bytes(m);
            uint8_t *lines = head + tw_head_bytes(m) + k % span * column_bytes;
            int words = side_by_side(m, c, k);
            for (int lane = 0, row = tile * TW_TILE; lane < TW_TILE && row < m->rows; lane++, row++) {
                size_t at = (size_t)row * spans + k / span;
                memcpy(head + 2 * lane, c->scales + at, 2);
                if (m->format == TW_AFFINE) head[TW_SCALE_BYTES + lane] = c->zeros[at];
                int64_t bit = c->row_at[row] + c->col_at[k];
                if (words && bit % 8 == 0) fill_words(c->data + bit / 8, c->flip, lines + 4 * lane);
                else fill_run(m, c, row, k, lines + 4 * lane);
            }
        }
    }
}

void tw_pack_codes(const tw_context *c, const tw_matrix *m, const tw_codes *codes) {
    fill_job job = {m, codes};
    tw_parallel(c, run_fill, &job);
}
