/* Operations on one row of activations. */

TW_OUTLINE void copy_floats(float *to, const float *from, int n) {
    if (n > 0) memcpy(to, from, n * sizeof(float));
}

/* The next 16 values, or the `n` that are left and zeros. */
TW_INLINE vf load_some(const float *p, int n) {
    if (n >= 16) return vf_load(p);
    float lanes[16] = {0};
    copy_floats(lanes, p, n);
    return vf_load(lanes);
}

TW_INLINE void store_some(float *p, vf a, int n) {
    float lanes[16];
    vf_store(n >= 16 ? p : lanes, a);
    if (n < 16) copy_floats(p, lanes, n);
}

/* exp(x) = 2^n * exp(r), with the Taylor series for |r| <= ln(2) / 2. The clamp keeps
 * later products clear of subnormal numbers, which are slow. exp(0) is exactly 1. */
TW_INLINE vf vf_exp(vf x) {
    x = vf_min(vf_set(60), vf_max(vf_set(-60), x));
    vf n = vf_round(vf_mul(x, vf_set(1.44269504f)));
    vf r = vf_fma(n, vf_set(2.12194440e-4f), vf_fma(n, vf_set(-0.693359375f), x));
    vf series = vf_fma(r, vf_set(1.0f / 720), vf_set(1.0f / 120));
    series = vf_fma(r, series, vf_set(1.0f / 24));
    series = vf_fma(r, series, vf_set(1.0f / 6));
    series = vf_fma(r, series, vf_set(0.5f));
    series = vf_fma(r, series, vf_set(1));
    return vf_mul(vf_fma(r, series, vf_set(1)), vf_pow2(n));
}

static void rms_norm(const float *x, const float *weight, float epsilon, int n, float *out) {
    vf squares = vf_set(0);
    for (int i = 0; i < n; i += 16) {
        vf a = load_some(x + i, n - i);
        squares = vf_fma(a, a, squares);
    }
    vf scale = vf_set(1 / sqrtf(vf_sum(squares) / (float)n + epsilon));
    for (int i = 0; i < n; i += 16) {
        vf normed = vf_mul(load_some(x + i, n - i), scale);
        store_some(out + i, vf_mul(normed, load_some(weight + i, n - i)), n - i);
    }
}

static void silu_gate(float *gate, const float *up, int n) {
    for (int i = 0; i < n; i += 16) {
        vf g = load_some(gate + i, n - i);
        vf silu = vf_div(g, vf_add(vf_set(1), vf_exp(vf_sub(vf_set(0), g))));
        store_some(gate + i, vf_mul(silu, load_some(up + i, n - i)), n - i);
    }
}

static void to_half(const float *x, int n, uint16_t *out) {
    for (int i = 0; i < n; i += 16) vf_store_f16(out + i, vf_load(x + i));
}

TW_INLINE void quantize_inputs(const float *x, int n, tw_input_block *block) {
    vf a[4], top = vf_set(1e-30f), sum = vf_set(0);
    TW_UNROLL for (int i = 0; i < 4; i++) {
        a[i] = load_some(x + TW_MIN(16 * i, n), n - 16 * i);
        top = vf_max(top, vf_max(vf_sub(vf_set(0), a[i]), a[i]));
    }
    float range = vf_largest(top);
    TW_UNROLL for (int i = 0; i < 4; i++) {
        a[i] = vf_round(vf_mul(a[i], vf_set(127 / range)));
        vf_store_i8(block->values + 16 * i, a[i]);
        sum = vf_add(sum, a[i]);
    }
    /* An input that is not finite must spoil the result, not vanish into an integer. */
    float total = vf_sum(sum);
    block->scale = isnan(total) ? total : range / 127;
    block->offset = isnan(total) ? 0 : -128 * (int32_t)total;
}

static void prepare(const tw_matrix *m, const float *x, int row, void *inputs) {
    int cols = m->cols, blocks = TW_CEIL(cols, TW_BLOCK), padded = blocks * TW_BLOCK;
    if (m->format == TW_INT8 || m->format == TW_NIBBLE) {
        tw_input_block *out = inputs;
        out += (size_t)(row / TW_GROUP) * blocks * TW_GROUP + row % TW_GROUP;
        for (int k = 0; k < cols; k += TW_BLOCK, out += TW_GROUP) {
            if (cols - k >= TW_BLOCK) quantize_inputs(x + k, TW_BLOCK, out);
            else quantize_inputs(x + k, cols - k, out);
        }
        return;
    }
    float *out = (float *)inputs + (size_t)row * padded;
    for (int k = 0; k < padded; k += 16) {
        vf a = load_some(x + TW_MIN(k, cols), cols - k);
#if defined(HAS_BF16_DOT)
        if (m->format == TW_BF16) {
            vf_store_bf16((uint16_t *)out + k, a);
            continue;
        }
#endif
        vf_store(out + k, a);
    }
}
