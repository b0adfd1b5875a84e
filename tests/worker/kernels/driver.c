/* Runs every instruction set of this CPU against the portable one, on seeded random shapes.
 * Each buffer has exactly the size that the interface asks for, so that a sanitizer sees any
 * access beyond it. Prints the names of the sets that agree. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tokenwell.h"

static uint32_t state;
static void *owned[4096];
static int owned_count;

static int below(int n) {
    state = state * 1664525u + 1013904223u;
    return (int)((state >> 8) % (uint32_t)n);
}

static void *get(size_t bytes) { return owned[owned_count++] = calloc(bytes ? bytes : 1, 1); }

static float *noise(size_t n, float centre, float size) {
    float *values = get(n * sizeof(float));
    for (size_t i = 0; i < n; i++) values[i] = centre + size * (float)(below(2001) - 1000) / 1000;
    return values;
}

static tw_matrix matrix(const tw_context *c, int format, int rows, int cols) {
    tw_matrix m = {NULL, below(2) ? noise(rows, 0, 0.1f) : NULL, format, rows, cols, 0.1f / 127, {0}};
    size_t bytes = tw_matrix_bytes(&m), blocks = (size_t)rows * ((cols + 63) / 64);
    m.data = get(bytes);
    if (format == TW_F32) {
        memcpy(m.data, noise(bytes / 4, 0, 0.1f), bytes);
    } else if (format < TW_INT8) {
        int small = format == TW_F16 ? 0x2800 : 0x3d00;
        for (size_t i = 0; i < bytes / 2; i++)
            ((uint16_t *)m.data)[i] = (uint16_t)(small + below(256) + 0x8000 * below(2));
    } else {
        float bounds[15];
        uint16_t *scales = get(blocks * 2);
        for (int i = 0; i < 16; i++) m.codebook[i] = (int8_t)(i * 254 / 15 - 127);
        for (int i = 0; i < 15; i++) bounds[i] = (float)(i - 7) / 7.5f;
        for (size_t i = 0; i < blocks; i++) scales[i] = (uint16_t)(0x3800 + below(1024));
        tw_quantize(c, &m, 0, rows, noise((size_t)rows * cols, 0, 1), noise(blocks, 1, 0), scales, bounds);
    }
    return m;
}

static float *linear(const tw_context *c, int format, size_t *count) {
    int rows = 1 + below(110);
    tw_matrix m = matrix(c, format, 1 + below(150), 1 + below(200));
    float *x = noise((size_t)rows * m.cols, 0, 2), *y = get((*count = (size_t)rows * m.rows) * 4);
    int64_t last = m.rows - 1;
    tw_unpack(&m, &last, 1, x);
    tw_linear(c, &m, x, rows, y, get(tw_linear_bytes(&m, rows)));
    return y;
}

static float *step(const tw_context *c, int format, size_t *count) {
    int kv = 1 + below(2), heads = kv * (1 + below(4)), dim = 2 + 2 * below(40), width = 8 + below(70);
    int ffn = 1 + below(100), first = 1 + below(90), second = 1 + below(20), rows = first + second;
    tw_layer layer = {noise(width, 1, 0.2f), noise(width, 1, 0.2f), noise(dim, 1, 0.2f),
                      noise(dim, 1, 0.2f), {{0}}, {0}, {{0}}, {0}, below(2) * below(80)};
    layer.qkv[0] = matrix(c, format, heads * dim, width);
    layer.qkv[1] = matrix(c, format, 2 * kv * dim, width);
    layer.out = matrix(c, format, width, heads * dim);
    layer.gate_up[0] = matrix(c, format, 2 * ffn, width);
    layer.down = matrix(c, format, width, ffn);
    int cache = format == TW_F32 ? TW_F32 : TW_F16, pages = 8, rotary = 2 * below(dim / 2 + 1);
    size_t cache_bytes = (size_t)kv * pages * 32 * ((dim + 15) / 16 * 16) * (cache == TW_F32 ? 4 : 2);
    tw_model m = {&layer, noise(width, 1, 0.2f), below(2) ? noise(heads, 0.1f, 0.1f) : NULL,
                  memset(get(cache_bytes), 0xff, cache_bytes), /* NaN, which nothing may read */
                  cache, pages, 1, width, ffn, heads, kv, dim, rotary, below(2),
                  heads / kv * dim, heads * dim, (heads + kv) * dim, dim, 1e-5f};
    int32_t tables[] = {7, 2, 5, 0, 4, 6, 1, 3};
    tw_chunk chunks[] = {{0, first, 0, 0}, {first, second, 0, 6}};
    tw_batch b = {noise(*count = (size_t)rows * width, 0, 1), noise((size_t)rows * rotary / 2, 0, 1),
                  noise((size_t)rows * rotary / 2, 0, 1), chunks, tables, rows, 2};
    tw_step(c, &m, &b, get(tw_step_bytes(&m, rows)));
    return b.hidden;
}

int main(void) {
    int sets = 0;
    while (tw_isa_at(sets)) sets++;
    for (int set = 0; set < sets; set++) {
        tw_context plain = {tw_isa_at(sets - 1), NULL, 1}, tested = {tw_isa_at(set), NULL, 3};
        for (int trial = 0; trial < 60; trial++) {
            float *(*run)(const tw_context *, int, size_t *) = trial % 2 ? step : linear;
            int format = trial % 5;
            size_t count;
            state = (uint32_t)trial;
            float *expected = run(&plain, format, &count);
            state = (uint32_t)trial;
            float *actual = run(&tested, format, &count);
            double error = 0, size = 0;
            for (size_t i = 0; i < count; i++) {
                error += pow(actual[i] - expected[i], 2);
                size += pow(expected[i], 2);
            }
            if (!(size > 0 && sqrt(error / size) < (format == TW_F32 ? 1e-5 : 5e-3))) {
                printf("%s differs by %g in trial %d\n", tw_isa_name(tested.isa), sqrt(error / size), trial);
                return 1;
            }
            while (owned_count) free(owned[--owned_count]);
        }
        puts(tw_isa_name(tested.isa));
    }
    return 0;
}
