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
    tw_matrix m = {NULL, below(2) ? noise(rows, 0, 0.1f) : NULL, format, rows, cols, 0.1f / 127, {0}, NULL, NULL, 0};
    m.span = below(2) ? 32 : 64 * (1 + below(3));
    size_t bytes = tw_matrix_bytes(&m), blocks = (size_t)rows * ((cols + 63) / 64);
    m.data = get(bytes);
    if (format == TW_F32) {
        memcpy(m.data, noise(bytes / 4, 0, 0.1f), bytes);
    } else if (format < TW_INT8) {
        int small = format == TW_F16 ? 0x2800 : 0x3d00;
        for (size_t i = 0; i < bytes / 2; i++)
            ((uint16_t *)m.data)[i] = (uint16_t)(small + below(256) + 0x8000 * below(2));
    } else if (format == TW_AFFINE) {
        size_t spans = (size_t)rows * (((cols + 63) / 64 * 64 + m.span - 1) / m.span);
        uint16_t *scales = get(spans * 2);
        int64_t *row_at = get(rows * 8), *col_at = get(cols * 8);
        int32_t *order = get(cols * 4);
        uint8_t *data = get((size_t)rows * cols), *zeros = get(spans);
        for (size_t i = 0; i < spans; i++) scales[i] = (uint16_t)(0x4800 + below(1024)), zeros[i] = (uint8_t)(6 + below(4));
        for (int i = 0; i < rows; i++) row_at[i] = 8 * i * cols;
        for (int i = 0; i < cols; i++) col_at[i] = 8 * i, order[i] = cols - 1 - i;
        for (int i = 0; i < rows * cols; i++) data[i] = (uint8_t)below(256);
        tw_codes codes = {data, row_at, col_at, scales, zeros, 4, 4};
        tw_pack_codes(c, &m, &codes);
        m.order = cols % 2 ? order : NULL;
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
    tw_unpack_rows(&m, &last, 1, x);
    tw_linear(c, &m, x, rows, y, get(tw_linear_workspace_bytes(&m, rows)));
    return y;
}

static void give_delta(tw_matrix *m) {
    tw_lora *loras = get(2 * sizeof *loras), d = {.format = TW_F32, .rank = 1 + below(20)};
    d.a = (uint8_t *)noise((size_t)(d.rank + 15) / 16 * 16 * (m->cols + m->cols % 2), 0, 0.1f);
    d.b = (uint8_t *)noise((size_t)(m->rows + 15) / 16 * 16 * (d.rank + d.rank % 2), 0, 0.1f);
    loras[1] = d;
    m->loras = loras;
}

static tw_norm norm(int size, int span) {
    tw_norm none = {0}, n = {.size = size, .group_size = span, .epsilon = 1e-5f};
    n.weight = noise(size, 1, 0.2f);
    n.bias = below(2) ? noise(size, 0, 0.2f) : NULL;
    n.subtract_mean = below(2);
    return below(4) ? n : none;
}

static tw_residual branch(int width) {
    tw_residual b = {.scale = below(2) ? 1 : 0.5f};
    b.pre_norm = norm(width, width);
    if (below(2)) b.post_norm = norm(width, width);
    return b;
}

static tw_mlp dense(const tw_context *c, int format, int width) {
    int ffn = 1 + below(100);
    tw_mlp d = {.activation = below(5)};
    d.gate_half = below(3) - 1;
    d.up[0] = matrix(c, format, d.gate_half < 0 ? ffn : 2 * ffn, width);
    d.down = matrix(c, format, width, ffn);
    return d;
}

static tw_moe experts(const tw_context *c, int format, int width) {
    int count = 2 + below(4);
    tw_mlp *each = get(count * sizeof *each);
    tw_moe e = {.experts = each, .scale = 1.5f};
    for (int i = 0; i < count; i++) each[i] = dense(c, format, width);
    e.router = matrix(c, TW_F32, count, width);
    if (below(2)) e.shared_gate = matrix(c, format, 1, width);
    e.bias = below(2) ? noise(count, 0, 0.1f) : NULL;
    /* Where inputs are rounded, two sets could choose differently at a near tie. */
    e.top_k = format == TW_F32 ? 1 + below(count) : count;
    e.sigmoid = below(2);
    e.renormalize = below(2);
    return e;
}

static tw_attention attention(const tw_context *c, int format, int width, int pages) {
    int kv = 1 + below(2), heads = kv * (1 + below(4)), dim = 2 + 2 * below(40), whole = below(2);
    size_t bytes = (size_t)kv * pages * 32 * ((dim + 15) / 16 * 16) * (format == TW_F32 ? 4 : 2);
    tw_attention a = {.num_pages = pages, .num_heads = heads, .num_kv_heads = kv, .head_dim = dim, .q_stride = heads / kv * dim,
                      .k_offset = heads * dim, .v_offset = (heads + kv) * dim, .kv_stride = dim};
    a.cache = memset(get(bytes), 0xff, bytes); /* NaN, which nothing may read */
    a.qkv[0] = matrix(c, format, heads * dim, width);
    a.qkv[1] = matrix(c, format, 2 * kv * dim, width);
    a.out = matrix(c, format, width, heads * dim);
    a.q_norm = norm(heads * dim, whole ? heads * dim : dim);
    a.k_norm = whole ? norm(kv * dim, kv * dim) : norm(dim, dim);
    a.alibi_slopes = below(2) ? noise(heads, 0.1f, 0.1f) : NULL;
    a.rotary_dim = 2 * below(dim / 2 + 1);
    a.rotary_interleaved = below(2);
    a.angles_offset = 80 - a.rotary_dim;
    a.sliding_window = below(2) ? below(80) : 0;
    a.scale = 1 / sqrtf((float)dim);
    a.softcap = (float)below(3);
    a.clip_qkv = (float)below(2);
    return a;
}

static float *step(const tw_context *c, int format, size_t *count) {
    int width = 8 + below(70), first = 1 + below(90), second = 1 + below(20), rows = first + second;
    tw_layer *layers = get(2 * sizeof *layers);
    tw_model m = {.layers = layers, .cache_format = format == TW_F32 ? TW_F32 : TW_F16,
                  .num_layers = format == TW_F32 ? 2 : 1, .hidden_size = width, .angles_per_row = 80};
    for (tw_layer *l = layers; l < layers + m.num_layers; l++) {
        int kind = below(3);
        l->mixer = attention(c, format, width, 8);
        give_delta(l->mixer.qkv + 1), give_delta(&l->mixer.out);
        if (kind != 0) l->mlp = dense(c, format, width), give_delta(l->mlp.up), give_delta(&l->mlp.down);
        if (kind != 1) l->moe = experts(c, format, width);
        l->mixer_residual = branch(width);
        l->feed_forward_residual = branch(width);
        l->parallel = below(2);
    }
    m.embedding_norm = norm(width, width);
    m.final_norm = norm(width, width);
    int32_t tables[] = {7, 2, 5, 0, 4, 6, 1, 3};
    tw_chunk chunks[] = {{0, first, 0, 0, below(2)}, {first, second, 0, 6, 1}};
    tw_batch b = {.chunks = chunks, .page_tables = tables, .num_rows = rows, .num_chunks = 2};
    b.hidden = noise(*count = (size_t)rows * width, 0, 1);
    b.angles = noise((size_t)rows * m.angles_per_row, 0, 1);
    tw_forward(c, &m, &b, get(tw_forward_workspace_bytes(&m, rows)));
    return b.hidden;
}

int main(int argc, char **argv) {
    int sets = 0, trials = argc > 1 ? atoi(argv[1]) : 60;
    while (tw_isa_at(sets)) sets++;
    for (int set = 0; set < sets; set++) {
        tw_context plain = {tw_isa_at(sets - 1), NULL, 1}, tested = {tw_isa_at(set), NULL, 3};
        for (int trial = 0; trial < trials; trial++) {
            float *(*run)(const tw_context *, int, size_t *) = (trial + trial / 6) % 2 ? step : linear;
            int format = trial % 6;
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
            /* AVX2 rounds the inputs of a quantised product to a scale of its own. */
            int coarser = format >= TW_INT8 && !strcmp(tw_isa_name(tested.isa), "avx2");
            if (!(size > 0 && sqrt(error / size) < (format == TW_F32 ? 1e-5 : coarser ? 5e-2 : 5e-3))) {
                printf("%s differs by %g in trial %d\n", tw_isa_name(tested.isa), sqrt(error / size), trial);
                return 1;
            }
            while (owned_count) free(owned[--owned_count]);
        }
        puts(tw_isa_name(tested.isa));
    }
    return 0;
}
