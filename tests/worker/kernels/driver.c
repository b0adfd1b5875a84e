/* This program compares every instruction set of this CPU with the portable one, on seeded random
 * shapes, and prints the names of those that agree. Its argument is the number of trials.
 *
 * Each buffer has exactly the size that the interface asks for, so that a sanitizer sees any access
 * beyond it.
 */
#include "random_layers.h"

/* An output is what a trial computed. */
typedef struct {
    const float *values;
    size_t count;
} output;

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
    int num_rows = random_below(4) ? 1 + random_below(110) : 1;
    int outputs = 1 + random_below(150);
    int cols = 1 + random_below(300);
    tw_matrix matrix = random_matrix(context, format, outputs, cols);
    float *x = random_floats((size_t)num_rows * cols, 0, 2);
    int64_t last_row = outputs - 1;
    tw_unpack_rows(&matrix, &last_row, 1, x);
    output result = {linear(context, &matrix, x, num_rows), (size_t)num_rows * outputs};
    return result;
}

/* Runs two sequences through a model, and returns their final states. The first has up to six pages
 * of tokens, and the second up to two. */
static float *forward(const tw_context *context, const tw_model *model, const float *embeddings,
                      int first_length, int second_length) {
    const int num_rows = first_length + second_length;
    const size_t hidden_bytes = (size_t)num_rows * model->hidden_size * sizeof(float);
    const int32_t page_tables[2 * NUM_PAGES] = {0, 2, 5, 7, 4, 6, 1, 3, 3, 1, 6, 4, 0, 5, 2, 7};
    const tw_chunk chunks[] = {
        {.num_tokens = first_length, .adapter = random_below(2), .draft_row = TW_NO_DRAFT},
        {.first_row = first_length,
         .num_tokens = second_length,
         .table_offset = 6,
         .adapter = 1,
         .state_slot = 1,
         .draft_row = TW_NO_DRAFT},
    };
    const size_t num_per_layer_inputs = (size_t)num_rows * model->per_layer_projection.rows;
    tw_batch batch = {
        .hidden = memcpy(allocate(hidden_bytes), embeddings, hidden_bytes),
        .angles = random_floats((size_t)num_rows * model->angles_per_row, 0, 1),
        .chunks = chunks,
        .page_tables = page_tables,
        .page_table_stride = NUM_PAGES,
        .num_rows = num_rows,
        .num_chunks = 2,
        .end_layer = model->num_layers,
    };
    batch.per_layer_inputs = random_floats(num_per_layer_inputs, 0, 1);
    tw_forward(context, model, &batch, allocate(tw_forward_workspace_bytes(model, num_rows)));
    return batch.hidden;
}

/* Runs random embeddings through a random model. */
static output forward_trial(const tw_context *context, int format, int mixer_kind) {
    int hidden_size = 8 + random_below(70);
    int first_length = 1 + random_below(90);
    int second_length = 1 + random_below(20);
    tw_layer *layers = allocate(2 * sizeof *layers);
    tw_model model = {
        .layers = layers,
        .cache_format = cache_format_beside(format),
        .num_layers = format == TW_F32 ? 2 : 1,
        .hidden_size = hidden_size,
        .angles_per_row = MAX_HEAD_DIM,
    };
    for (int i = 0; i < model.num_layers; i++) {
        layers[i] = random_layer(context, format, hidden_size, (mixer_kind + i) % NUM_MIXER_KINDS);
    }
    if (random_below(3) == 0) {
        add_per_layer_embedding(context, format, &model, layers);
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
    tw_layer layer = {.attention = bare_attention(1, 1, HEAD_DIM, TW_F32)};
    layer.attention.qkv[0] = random_matrix(context, qk_format, 2 * HEAD_DIM, HIDDEN_SIZE);
    layer.attention.qkv[1] = random_matrix(context, v_format, HEAD_DIM, HIDDEN_SIZE);
    layer.attention.out = random_matrix(context, TW_F32, HIDDEN_SIZE, HEAD_DIM);
    tw_model model = {
        .layers = &layer, .cache_format = TW_F32, .num_layers = 1, .hidden_size = HIDDEN_SIZE};
    const float *embeddings = random_floats(2 * HIDDEN_SIZE, 0, 1);
    forward(context, &model, embeddings, 1, 1);
    const float *cached = (const float *)layer.attention.cache.data + TW_PAGE * HEAD_DIM;
    const float *alone = linear(context, &layer.attention.qkv[1], embeddings, 1);
    return memcmp(cached, alone, HEAD_DIM * sizeof(float)) == 0;
}

/* Runs some rows of one sequence through a model that has no attention, and returns their states.
 */
static float *forward_rows(const tw_context *context, const tw_model *model,
                           const float *embeddings, tw_chunk chunk, float *draft_log) {
    const size_t row_bytes = model->hidden_size * sizeof(float);
    const float *first = embeddings + chunk.first_position * model->hidden_size;
    tw_batch batch = {
        .hidden =
            memcpy(allocate(chunk.num_tokens * row_bytes), first, chunk.num_tokens * row_bytes),
        .draft_log = draft_log,
        .chunks = &chunk,
        .num_rows = chunk.num_tokens,
        .num_chunks = 1,
        .end_layer = model->num_layers,
    };
    tw_forward(context, model, &batch, allocate(tw_forward_workspace_bytes(model, batch.num_rows)));
    return batch.hidden;
}

/* Returns whether a recurrent layer gives a token the same bits in one prefill as it does after a
 * shorter prefill and a partly accepted draft. */
static bool drafts_change_no_bit(const tw_context *context, int format, int mixer_kind) {
    enum { HIDDEN_SIZE = 24, PROMPT = 5, DRAFT = 6, ACCEPTED = 2, LAST = PROMPT + ACCEPTED };
    const tw_layer layer = random_layer(context, format, HIDDEN_SIZE, mixer_kind);
    tw_model model = {.layers = &layer, .num_layers = 1, .hidden_size = HIDDEN_SIZE};
    model.draft_log_width = layer.recurrent.inputs[0].rows + layer.recurrent.inputs[1].rows;
    const float *embeddings = random_floats((PROMPT + DRAFT) * HIDDEN_SIZE, 0, 1);
    float *draft_log = allocate_nans(DRAFT * model.draft_log_width * sizeof(float));

    const tw_chunk whole = {.num_tokens = LAST + 1, .draft_row = TW_NO_DRAFT};
    const tw_chunk prompt = {.num_tokens = PROMPT, .draft_row = TW_NO_DRAFT};
    const tw_chunk draft = {.first_position = PROMPT, .num_tokens = DRAFT, .draft_row = 0};
    const tw_chunk accepted = {
        .first_position = PROMPT, .num_tokens = ACCEPTED, .draft_row = TW_NO_DRAFT};
    const tw_chunk last = {.first_position = LAST, .num_tokens = 1, .draft_row = TW_NO_DRAFT};
    const float *expected = forward_rows(context, &model, embeddings, whole, NULL);
    forward_rows(context, &model, embeddings, prompt, NULL);
    forward_rows(context, &model, embeddings, draft, draft_log);
    const tw_batch commit = {
        .draft_log = draft_log, .chunks = &accepted, .num_rows = DRAFT, .num_chunks = 1};
    tw_commit_drafts(context, &model, &commit, allocate(tw_forward_workspace_bytes(&model, DRAFT)));
    const float *actual = forward_rows(context, &model, embeddings, last, NULL);
    return isfinite(actual[0]) &&
           memcmp(actual, expected + LAST * HIDDEN_SIZE, HIDDEN_SIZE * sizeof(float)) == 0;
}

/* Returns whether a few rows, for which a tall matrix is read in several streams, get the bits that
 * they get among more rows. */
static bool streams_change_no_bit(const tw_context *context, int format) {
    enum { MANY_ROWS = 5 };
    const tw_context one_thread = {.isa = context->isa, .threads = 1};
    const int num_rows = 1 + random_below(MANY_ROWS - 1);
    const int outputs = (coin_flip() ? 200 : 400) + random_below(64);
    const int cols = 1 + random_below(130);
    const tw_matrix matrix = random_matrix(context, format, outputs, cols);
    const float *x = random_floats((size_t)MANY_ROWS * cols, 0, 2);
    const float *expected = linear(context, &matrix, x, MANY_ROWS);
    const float *actual = linear(&one_thread, &matrix, x, num_rows);
    return memcmp(actual, expected, (size_t)num_rows * outputs * sizeof(float)) == 0;
}

/* Returns whether the two passes over a PLANES matrix bound all outputs, and give the best. */
static bool two_passes_are_exact(const tw_context *context) {
    const int num_rows = 1 + random_below(TW_MAX_BOUND_ROWS);
    const int outputs = 1 + random_below(300);
    const int cols = 1 + random_below(200);
    const tw_matrix matrix = random_matrix(context, TW_PLANES, outputs, cols);
    const float *x = random_floats((size_t)num_rows * cols, 0, 2);
    const float *exact = linear(context, &matrix, x, num_rows);
    float *bounds = allocate((size_t)num_rows * outputs * sizeof(float));
    void *workspace = allocate(tw_linear_workspace_bytes(&matrix, num_rows));
    const tw_context one_thread = {.isa = context->isa, .threads = 1}; /* It may use two streams. */
    tw_linear_bounds(&one_thread, &matrix, x, num_rows, (float)random_below(3), bounds, workspace);
    for (int i = 0; i < num_rows * outputs; i++) {
        if (!(bounds[i] >= exact[i] && bounds[i] < exact[i] + 2)) {
            return false;
        }
    }
    workspace = allocate(tw_linear_workspace_bytes(&matrix, 1));
    const tw_topk_params ranking = {.k = 1 + random_below(3), .saturation = INFINITY};
    tw_linear_top_k(context, &matrix, x, &ranking, bounds, workspace);
    for (int i = 0; i < outputs; i++) {
        int num_better = 0;
        for (int other = 0; other < outputs; other++) {
            num_better += exact[other] > bounds[i];
        }
        if (num_better < ranking.k && bounds[i] != exact[i]) {
            return false;
        }
    }
    return true;
}

/* Returns whether a decode after a long context gives the same bits when threads split its keys.
 * The context is one page, over and over, so it needs no long prefill. */
static bool key_splits_change_no_bit(const tw_context *context, int format) {
    enum { HIDDEN_SIZE = 24, KV_HEADS = 4, HEAD_DIM = 8, POSITION = 2 * 512 + 20 };
    tw_layer layer = {.attention = bare_attention(KV_HEADS, KV_HEADS, HEAD_DIM, format)};
    layer.attention.qkv[0] = random_matrix(context, format, 3 * KV_HEADS * HEAD_DIM, HIDDEN_SIZE);
    layer.attention.out = random_matrix(context, format, HIDDEN_SIZE, KV_HEADS * HEAD_DIM);
    layer.mixer_residual.scale = 1;
    const tw_model model = {.layers = &layer,
                            .cache_format = cache_format_beside(format),
                            .num_layers = 1,
                            .hidden_size = HIDDEN_SIZE};
    const int32_t page_table[POSITION / TW_PAGE + 1] = {0};
    tw_chunk chunk = {.num_tokens = TW_PAGE, .draft_row = TW_NO_DRAFT};
    tw_batch batch = {
        .hidden = random_floats(TW_PAGE * HIDDEN_SIZE, 0, 1),
        .chunks = &chunk,
        .page_tables = page_table,
        .num_rows = TW_PAGE,
        .num_chunks = 1,
        .end_layer = 1,
    };
    void *workspace = allocate(tw_forward_workspace_bytes(&model, TW_PAGE));
    tw_forward(context, &model, &batch, workspace);

    const tw_context one_thread = {.isa = context->isa, .threads = 1};
    float split[HIDDEN_SIZE];
    float whole[HIDDEN_SIZE];
    memcpy(split, batch.hidden, sizeof split);
    memcpy(whole, batch.hidden, sizeof whole);
    chunk.first_position = POSITION;
    chunk.num_tokens = 1;
    batch.num_rows = 1;
    batch.hidden = split;
    tw_forward(context, &model, &batch, workspace);
    batch.hidden = whole;
    tw_forward(&one_thread, &model, &batch, workspace);
    return isfinite(split[0]) && memcmp(split, whole, sizeof split) == 0;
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
    /* A last bit of difference can round a key or a value to the next int8 code. */
    return cache_format_beside(format) == TW_INT8 ? 2e-2 : 5e-3;
}

/* Computes a trial's matmul or forward pass. Two rounds of the formats have both in each. */
static output compute(const tw_context *context, int trial) {
    const int format = trial % TW_NUM_FORMATS;
    random_state = (uint32_t)trial;
    if ((format + trial / TW_NUM_FORMATS) % 2 == 0) {
        return linear_trial(context, format);
    }
    return forward_trial(context, format, (trial / 2 + trial / 12) % NUM_MIXER_KINDS);
}

/* Runs one trial, and returns whether it passed. If it did not, this prints why. */
static bool run_trial(const tw_context *tested, const tw_context *portable, int trial) {
    const char *isa_name = tw_isa_name(tested->isa);
    const int format = trial % TW_NUM_FORMATS;
    const int round = trial / TW_NUM_FORMATS;
    output expected = compute(portable, trial);
    output actual = compute(tested, trial);
    double error = relative_error(actual, expected);
    if (!(error < tolerance(isa_name, format))) {
        printf("%s differs by %g in trial %d\n", isa_name, error, trial);
        return false;
    }
    const int v_format = (7 * trial + round + TW_AFFINE) % TW_NUM_FORMATS;
    /* Two AFFINE matrices can also differ in span and order, so that pair is tried every time. */
    if (!formats_can_be_mixed(tested, format, v_format) ||
        !formats_can_be_mixed(tested, TW_AFFINE, TW_AFFINE)) {
        printf("%s cannot mix formats in trial %d\n", isa_name, trial);
        return false;
    }
    if (!drafts_change_no_bit(tested, format, round % 3 ? LINEAR_ATTENTION : SHORT_CONV)) {
        printf("%s gives other bits after a draft in trial %d\n", isa_name, trial);
        return false;
    }
    if (!streams_change_no_bit(tested, format)) {
        printf("%s gives other bits in several streams in trial %d\n", isa_name, trial);
        return false;
    }
    if (!two_passes_are_exact(tested)) {
        printf("%s has a wrong bound or second pass in trial %d\n", isa_name, trial);
        return false;
    }
    if (format <= TW_INT8 && !key_splits_change_no_bit(tested, format)) {
        printf("%s gives other bits with split keys in trial %d\n", isa_name, trial);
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
