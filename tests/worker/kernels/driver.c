/* This program compares every instruction set of this CPU with the portable one, on seeded random
 * shapes, and prints the names of those that agree. Its argument is the number of trials.
 *
 * Each buffer has exactly the size that the interface asks for, so that a sanitizer sees any access
 * beyond it.
 */
#include <math.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tokenwell.h"

#define CEIL_DIV(value, divisor) (((value) + (divisor) - 1) / (divisor))
#define ROUND_UP(value, multiple) (CEIL_DIV(value, multiple) * (multiple))

enum { NUM_FORMATS = 6, NUM_PAGES = 8, MAX_HEAD_DIM = 80 };

static uint32_t random_state;
static void *allocations[4096];
static int num_allocations;

/* An output is what a trial computed. */
typedef struct {
    const float *values;
    size_t count;
} output;

/* Returns a random number in [0, limit). */
static int random_below(int limit) {
    random_state = random_state * 1664525u + 1013904223u;
    return (int)((random_state >> 8) % (uint32_t)limit);
}

/* Returns true half of the time. */
static bool coin_flip(void) {
    return random_below(2);
}

/* Returns zeroed memory that lasts until free_all. */
static void *allocate(size_t bytes) {
    void *memory = calloc(bytes ? bytes : 1, 1);
    allocations[num_allocations] = memory;
    num_allocations++;
    return memory;
}

/* Frees everything that `allocate` has returned. */
static void free_all(void) {
    for (int i = 0; i < num_allocations; i++) {
        free(allocations[i]);
    }
    num_allocations = 0;
}

/* Returns floats that are uniform within `radius` of `center`. */
static float *random_floats(size_t count, float center, float radius) {
    float *values = allocate(count * sizeof(float));
    for (size_t i = 0; i < count; i++) {
        values[i] = center + radius * (float)(random_below(2001) - 1000) / 1000;
    }
    return values;
}

/* Fills an F16 or BF16 matrix with weights near +-1/32. */
static void fill_16_bit_floats(tw_matrix *matrix) {
    const int one_32nd = matrix->format == TW_F16 ? 0x2800 : 0x3d00;
    const size_t count = tw_matrix_bytes(matrix) / 2;
    for (size_t i = 0; i < count; i++) {
        int magnitude = one_32nd + random_below(256);
        int sign = coin_flip() ? 0x8000 : 0;
        ((uint16_t *)matrix->data)[i] = (uint16_t)(sign | magnitude);
    }
}

/* Fills an AFFINE matrix with random codes. Half of such matrices take their inputs in reverse. */
static void fill_affine(const tw_context *context, tw_matrix *matrix) {
    const int rows = matrix->rows;
    const int cols = matrix->cols;
    const size_t num_scales = (size_t)rows * CEIL_DIV(ROUND_UP(cols, TW_BLOCK), matrix->span);
    uint16_t *scales = allocate(num_scales * sizeof *scales);
    uint8_t *zeros = allocate(num_scales);
    int64_t *row_bits = allocate(rows * sizeof *row_bits);
    int64_t *col_bits = allocate(cols * sizeof *col_bits);
    int32_t *order = allocate(cols * sizeof *order);
    uint8_t *data = allocate((size_t)rows * cols);
    for (size_t i = 0; i < num_scales; i++) {
        scales[i] = (uint16_t)(0x4800 + random_below(1024)); /* This is a float16 from 8 to 16. */
        zeros[i] = (uint8_t)(6 + random_below(4));
    }
    for (int row = 0; row < rows; row++) {
        row_bits[row] = 8 * row * cols;
    }
    for (int col = 0; col < cols; col++) {
        col_bits[col] = 8 * col;
        order[col] = cols - 1 - col;
    }
    for (int i = 0; i < rows * cols; i++) {
        data[i] = (uint8_t)random_below(256);
    }
    tw_codes codes = {.data = data,
                      .row_at = row_bits,
                      .col_at = col_bits,
                      .scales = scales,
                      .zeros = zeros,
                      .bits = 4,
                      .flip = 4};
    tw_pack_codes(context, matrix, &codes);
    matrix->order = coin_flip() ? order : NULL;
}

/* Fills an INT8 or NIBBLE matrix by quantizing random weights. */
static void fill_quantized(const tw_context *context, tw_matrix *matrix) {
    const size_t num_blocks = (size_t)matrix->rows * CEIL_DIV(matrix->cols, TW_BLOCK);
    float midpoints[15];
    uint16_t *scales = allocate(num_blocks * sizeof *scales);
    for (int i = 0; i < 16; i++) {
        matrix->codebook[i] = (int8_t)(i * 254 / 15 - 127);
    }
    for (int i = 0; i < 15; i++) {
        midpoints[i] = (float)(i - 7) / 7.5f;
    }
    for (size_t i = 0; i < num_blocks; i++) {
        scales[i] = (uint16_t)(0x3800 + random_below(1024)); /* This is a float16 from 0.5 to 1. */
    }
    const float *weights = random_floats((size_t)matrix->rows * matrix->cols, 0, 1);
    const float *ranges = random_floats(num_blocks, 1, 0);
    tw_quantize(context, matrix, 0, matrix->rows, weights, ranges, scales, midpoints);
}

/* Returns a matrix of small random weights, with or without a bias. */
static tw_matrix random_matrix(const tw_context *context, int format, int rows, int cols) {
    tw_matrix matrix = {.format = format, .rows = rows, .cols = cols, .scale = 0.1f / 127};
    if (coin_flip()) {
        matrix.bias = random_floats(rows, 0, 0.1f);
    }
    matrix.span = coin_flip() ? 32 : TW_BLOCK * (1 + random_below(3));
    size_t bytes = tw_matrix_bytes(&matrix);
    matrix.data = allocate(bytes);
    if (format == TW_F32) {
        memcpy(matrix.data, random_floats(bytes / sizeof(float), 0, 0.1f), bytes);
    } else if (format == TW_F16 || format == TW_BF16) {
        fill_16_bit_floats(&matrix);
    } else if (format == TW_AFFINE) {
        fill_affine(context, &matrix);
    } else {
        fill_quantized(context, &matrix);
    }
    return matrix;
}

/* Returns x @ matrix.T + bias. */
static float *linear(const tw_context *context, const tw_matrix *matrix, const float *x,
                     int num_rows) {
    float *out = allocate((size_t)num_rows * matrix->rows * sizeof(float));
    tw_linear(context, matrix, x, num_rows, out,
              allocate(tw_linear_workspace_bytes(matrix, num_rows)));
    return out;
}

/* Multiplies random inputs by a random matrix. The first input is the matrix's own last row. */
static output linear_trial(const tw_context *context, int format) {
    int num_rows = 1 + random_below(110);
    int outputs = 1 + random_below(150);
    int cols = 1 + random_below(200);
    tw_matrix matrix = random_matrix(context, format, outputs, cols);
    float *x = random_floats((size_t)num_rows * cols, 0, 2);
    int64_t last_row = outputs - 1;
    tw_unpack_rows(&matrix, &last_row, 1, x);
    output result = {linear(context, &matrix, x, num_rows), (size_t)num_rows * outputs};
    return result;
}

/* Gives a matrix random LoRA weights for adapter 1. */
static void add_random_lora(tw_matrix *matrix) {
    tw_lora *loras = allocate(2 * sizeof *loras);
    int rank = 1 + random_below(20);
    size_t a_count = (size_t)ROUND_UP(rank, TW_TILE) * ROUND_UP(matrix->cols, 2);
    size_t b_count = (size_t)ROUND_UP(matrix->rows, TW_TILE) * ROUND_UP(rank, 2);
    loras[1].format = TW_F32;
    loras[1].rank = rank;
    loras[1].a = (uint8_t *)random_floats(a_count, 0, 0.1f);
    loras[1].b = (uint8_t *)random_floats(b_count, 0, 0.1f);
    matrix->loras = loras;
}

/* Returns a random norm, which is absent a quarter of the time. */
static tw_norm random_norm(int size, int group_size) {
    tw_norm norm = {0};
    if (random_below(4) == 0) {
        return norm;
    }
    norm.size = size;
    norm.group_size = group_size;
    norm.epsilon = 1e-5f;
    norm.weight = random_floats(size, 1, 0.2f);
    if (coin_flip()) {
        norm.bias = random_floats(size, 0, 0.2f);
    }
    norm.subtract_mean = coin_flip();
    return norm;
}

/* Returns a residual connection with random norms and a random scale. */
static tw_residual random_residual(int hidden_size) {
    tw_residual residual = {.scale = coin_flip() ? 1 : 0.5f};
    residual.pre_norm = random_norm(hidden_size, hidden_size);
    if (coin_flip()) {
        residual.post_norm = random_norm(hidden_size, hidden_size);
    }
    return residual;
}

/* Returns an MLP with a random activation, with or without a gate. */
static tw_mlp random_mlp(const tw_context *context, int format, int hidden_size) {
    int intermediate_size = 1 + random_below(100);
    tw_mlp mlp = {.activation = random_below(5)};
    mlp.gate_half = random_below(3) - 1;
    int up_size = mlp.gate_half == TW_NO_GATE ? intermediate_size : 2 * intermediate_size;
    mlp.up[0] = random_matrix(context, format, up_size, hidden_size);
    mlp.down = random_matrix(context, format, hidden_size, intermediate_size);
    return mlp;
}

/* Returns a mixture of two to five random experts. */
static tw_moe random_moe(const tw_context *context, int format, int hidden_size) {
    int num_experts = 2 + random_below(4);
    tw_mlp *experts = allocate(num_experts * sizeof *experts);
    tw_moe moe = {.experts = experts, .scale = 1.5f};
    for (int i = 0; i < num_experts; i++) {
        experts[i] = random_mlp(context, format, hidden_size);
    }
    moe.router = random_matrix(context, TW_F32, num_experts, hidden_size);
    if (coin_flip()) {
        moe.shared_gate = random_matrix(context, format, 1, hidden_size);
    }
    if (coin_flip()) {
        moe.bias = random_floats(num_experts, 0, 0.1f);
    }
    /* Where inputs are rounded, two instruction sets could choose differently at a near tie. */
    moe.top_k = format == TW_F32 ? 1 + random_below(num_experts) : num_experts;
    moe.sigmoid = coin_flip();
    moe.renormalize = coin_flip();
    return moe;
}

/* Returns attention with these heads, a cache of NaNs that nothing may read, and no matrices. */
static tw_attention bare_attention(int num_heads, int num_kv_heads, int head_dim,
                                   int cache_format) {
    size_t element_bytes = cache_format == TW_F32 ? 4 : 2;
    size_t page_bytes = 2 * TW_PAGE * ROUND_UP(head_dim, 16) * element_bytes;
    size_t cache_bytes = num_kv_heads * NUM_PAGES * page_bytes;
    tw_attention attention = {
        .cache = memset(allocate(cache_bytes), 0xff, cache_bytes),
        .num_pages = NUM_PAGES,
        .num_heads = num_heads,
        .num_kv_heads = num_kv_heads,
        .head_dim = head_dim,
        .q_stride = num_heads / num_kv_heads * head_dim,
        .k_offset = num_heads * head_dim,
        .v_offset = (num_heads + num_kv_heads) * head_dim,
        .kv_stride = head_dim,
        .scale = 1 / sqrtf((float)head_dim),
    };
    return attention;
}

/* Returns attention with random heads and a random choice of every feature. */
static tw_attention random_attention(const tw_context *context, int format, int hidden_size) {
    int num_kv_heads = 1 + random_below(2);
    int num_heads = num_kv_heads * (1 + random_below(4));
    int head_dim = 2 + 2 * random_below(MAX_HEAD_DIM / 2);
    int q_size = num_heads * head_dim;
    int kv_size = num_kv_heads * head_dim;
    tw_attention attention = bare_attention(num_heads, num_kv_heads, head_dim, format);
    attention.qkv[0] = random_matrix(context, format, q_size, hidden_size);
    attention.qkv[1] = random_matrix(context, format, 2 * kv_size, hidden_size);
    attention.out = random_matrix(context, format, hidden_size, q_size);
    add_random_lora(&attention.qkv[1]);
    add_random_lora(&attention.out);
    if (coin_flip()) {
        attention.q_norm = random_norm(q_size, q_size);
        attention.k_norm = random_norm(kv_size, kv_size);
    } else {
        attention.q_norm = random_norm(q_size, head_dim);
        attention.k_norm = random_norm(head_dim, head_dim);
    }
    if (coin_flip()) {
        attention.alibi_slopes = random_floats(num_heads, 0.1f, 0.1f);
    }
    attention.cache_group = random_below(2);
    attention.rotary_dim = 2 * random_below(head_dim / 2 + 1);
    attention.rotary_interleaved = coin_flip();
    attention.angles_offset = MAX_HEAD_DIM - attention.rotary_dim;
    attention.sliding_window = coin_flip() ? random_below(80) : 0;
    attention.softcap = (float)random_below(3);
    attention.clip_qkv = (float)random_below(2);
    return attention;
}

/* Returns a layer that has an MLP, experts, or both. */
static tw_layer random_layer(const tw_context *context, int format, int hidden_size) {
    enum { ONLY_EXPERTS, ONLY_MLP, BOTH, NUM_KINDS };
    int kind = random_below(NUM_KINDS);
    tw_layer layer = {.mixer = random_attention(context, format, hidden_size)};
    if (kind != ONLY_EXPERTS) {
        layer.mlp = random_mlp(context, format, hidden_size);
        add_random_lora(&layer.mlp.up[0]);
        add_random_lora(&layer.mlp.down);
    }
    if (kind != ONLY_MLP) {
        layer.moe = random_moe(context, format, hidden_size);
    }
    layer.mixer_residual = random_residual(hidden_size);
    layer.feed_forward_residual = random_residual(hidden_size);
    layer.parallel = coin_flip();
    return layer;
}

/* Runs two sequences through a model, and returns their final states. The first has up to six pages
 * of tokens, and the second up to two. */
static float *forward(const tw_context *context, const tw_model *model, const float *embeddings,
                      int first_length, int second_length) {
    const int num_rows = first_length + second_length;
    const size_t hidden_bytes = (size_t)num_rows * model->hidden_size * sizeof(float);
    const int32_t page_tables[2 * NUM_PAGES] = {0, 2, 5, 7, 4, 6, 1, 3, 3, 1, 6, 4, 0, 5, 2, 7};
    const tw_chunk chunks[] = {
        {.num_tokens = first_length, .adapter = random_below(2)},
        {.first_row = first_length, .num_tokens = second_length, .table_offset = 6, .adapter = 1},
    };
    tw_batch batch = {
        .hidden = memcpy(allocate(hidden_bytes), embeddings, hidden_bytes),
        .angles = random_floats((size_t)num_rows * model->angles_per_row, 0, 1),
        .chunks = chunks,
        .page_tables = page_tables,
        .page_table_stride = NUM_PAGES,
        .num_rows = num_rows,
        .num_chunks = 2,
    };
    tw_forward(context, model, &batch, allocate(tw_forward_workspace_bytes(model, num_rows)));
    return batch.hidden;
}

/* Runs random embeddings through a random model. */
static output forward_trial(const tw_context *context, int format) {
    int hidden_size = 8 + random_below(70);
    int first_length = 1 + random_below(90);
    int second_length = 1 + random_below(20);
    tw_layer *layers = allocate(2 * sizeof *layers);
    tw_model model = {
        .layers = layers,
        .cache_format = format == TW_F32 ? TW_F32 : TW_F16,
        .num_layers = format == TW_F32 ? 2 : 1,
        .hidden_size = hidden_size,
        .angles_per_row = MAX_HEAD_DIM,
    };
    for (int i = 0; i < model.num_layers; i++) {
        layers[i] = random_layer(context, format, hidden_size);
    }
    model.embedding_norm = random_norm(hidden_size, hidden_size);
    model.final_norm = random_norm(hidden_size, hidden_size);
    output result = {.count = (size_t)(first_length + second_length) * hidden_size};
    const float *embeddings = random_floats(result.count, 0, 1);
    result.values = forward(context, &model, embeddings, first_length, second_length);
    return result;
}

/* Returns whether a value projection gives the same bits behind q and k of another format as it
 * gives alone. The first token's value is read back from the cache. */
static bool formats_can_be_mixed(const tw_context *context, int qk_format, int v_format) {
    enum { HIDDEN_SIZE = 70, HEAD_DIM = 16 };
    tw_layer layer = {.mixer = bare_attention(1, 1, HEAD_DIM, TW_F32)};
    layer.mixer.qkv[0] = random_matrix(context, qk_format, 2 * HEAD_DIM, HIDDEN_SIZE);
    layer.mixer.qkv[1] = random_matrix(context, v_format, HEAD_DIM, HIDDEN_SIZE);
    layer.mixer.out = random_matrix(context, TW_F32, HIDDEN_SIZE, HEAD_DIM);
    tw_model model = {
        .layers = &layer, .cache_format = TW_F32, .num_layers = 1, .hidden_size = HIDDEN_SIZE};
    const float *embeddings = random_floats(2 * HIDDEN_SIZE, 0, 1);
    forward(context, &model, embeddings, 1, 1);
    const float *cached = (const float *)layer.mixer.cache + TW_PAGE * HEAD_DIM;
    const float *alone = linear(context, &layer.mixer.qkv[1], embeddings, 1);
    return memcmp(cached, alone, HEAD_DIM * sizeof(float)) == 0;
}

/* Returns the norm of the difference, divided by the norm of what was expected. */
static double relative_error(output actual, output expected) {
    double error_squares = 0;
    double expected_squares = 0;
    for (size_t i = 0; i < expected.count; i++) {
        error_squares += pow(actual.values[i] - expected.values[i], 2);
        expected_squares += pow(expected.values[i], 2);
    }
    return sqrt(error_squares / expected_squares);
}

/* Returns how far an instruction set's results may lie from the portable ones. */
static double tolerance(const char *isa_name, int format) {
    if (format == TW_F32) {
        return 1e-5;
    }
    /* AVX2 rounds the inputs of a quantized matmul to a scale of its own. */
    if (format >= TW_INT8 && strcmp(isa_name, "avx2") == 0) {
        return 5e-2;
    }
    return 5e-3;
}

/* Runs one trial, and returns whether it passed. If it did not, this prints why. */
static bool run_trial(const tw_context *tested, const tw_context *portable, int trial) {
    const char *isa_name = tw_isa_name(tested->isa);
    const int format = trial % NUM_FORMATS;
    const int round = trial / NUM_FORMATS;
    output (*compute)(const tw_context *, int) = (trial + round) % 2 ? forward_trial : linear_trial;
    random_state = (uint32_t)trial;
    output expected = compute(portable, format);
    random_state = (uint32_t)trial;
    output actual = compute(tested, format);
    double error = relative_error(actual, expected);
    if (!(error < tolerance(isa_name, format))) {
        printf("%s differs by %g in trial %d\n", isa_name, error, trial);
        return false;
    }
    const int v_format = TW_AFFINE - round % NUM_FORMATS;
    /* Two AFFINE matrices can also differ in span and order, so that pair is tried every time. */
    if (!formats_can_be_mixed(tested, format, v_format) ||
        !formats_can_be_mixed(tested, TW_AFFINE, TW_AFFINE)) {
        printf("%s cannot mix formats in trial %d\n", isa_name, trial);
        return false;
    }
    return true;
}

int main(int argc, char **argv) {
    int num_trials = argc > 1 ? atoi(argv[1]) : 60;
    int num_isas = 0;
    while (tw_isa_at(num_isas)) {
        num_isas++;
    }
    const tw_context portable = {.isa = tw_isa_at(num_isas - 1), .threads = 1};
    for (int index = 0; index < num_isas; index++) {
        const tw_context tested = {.isa = tw_isa_at(index), .threads = 3};
        for (int trial = 0; trial < num_trials; trial++) {
            bool passed = run_trial(&tested, &portable, trial);
            free_all();
            if (!passed) {
                return 1;
            }
        }
        puts(tw_isa_name(tested.isa));
    }
    return 0;
}
