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

/* x / (1 + exp(-z)) */
TW_INLINE vf vf_times_sigmoid(vf x, vf z) {
    return vf_div(x, vf_add(vf_set(1), vf_exp(vf_sub(vf_set(0), z))));
}

TW_INLINE vf vf_tanh(vf x) { return vf_sub(vf_times_sigmoid(vf_set(2), vf_add(x, x)), vf_set(1)); }

/* x * Phi(x) = max(x, 0) - |x| * Phi(-|x|), with Abramowitz and Stegun's 7.1.26 for the tail. */
TW_INLINE vf vf_gelu(vf x) {
    vf size = vf_max(vf_sub(vf_set(0), x), x);
    vf t = vf_div(vf_set(1), vf_fma(size, vf_set(0.3275911f * 0.70710678f), vf_set(1)));
    vf series = vf_fma(t, vf_set(1.061405429f), vf_set(-1.453152027f));
    series = vf_fma(t, series, vf_set(1.421413741f));
    series = vf_fma(t, series, vf_set(-0.284496736f));
    series = vf_mul(t, vf_fma(t, series, vf_set(0.254829592f)));
    vf tail = vf_mul(series, vf_exp(vf_mul(vf_mul(x, x), vf_set(-0.5f))));
    return vf_fma(vf_mul(size, vf_set(-0.5f)), tail, vf_max(vf_set(0), x));
}

static void norm(const tw_norm *part, int first_weight, const float *x, float *out) {
    const int n = part->group_size;
    if (part->subtract_mean) {
        vf sum = vf_set(0);
        for (int i = 0; i < n; i += 16) sum = vf_add(sum, load_some(x + i, n - i));
        vf mean = vf_set(vf_sum(sum) / (float)n);
        for (int i = 0; i < n; i += 16) store_some(out + i, vf_sub(load_some(x + i, n - i), mean), n - i);
        x = out;
    }
    vf squares = vf_set(0);
    for (int i = 0; i < n; i += 16) {
        vf a = load_some(x + i, n - i);
        squares = vf_fma(a, a, squares);
    }
    vf scale = vf_set(1 / sqrtf(vf_sum(squares) / (float)n + part->epsilon));
    for (int i = 0; i < n; i += 16) {
        vf y = vf_mul(load_some(x + i, n - i), scale);
        y = vf_mul(y, load_some(part->weight + first_weight + i, n - i));
        if (part->bias) y = vf_add(y, load_some(part->bias + first_weight + i, n - i));
        store_some(out + i, y, n - i);
    }
}

static void activate(int kind, float *x, const float *times, int n) {
    for (int i = 0; i < n; i += 16) {
        vf a = load_some(x + i, n - i);
        if (kind == TW_SILU) {
            a = vf_times_sigmoid(a, a);
        } else if (kind == TW_GELU) {
            a = vf_gelu(a);
        } else if (kind == TW_GELU_TANH) { /* (1 + tanh(u)) / 2 is the sigmoid of 2u */
            vf slope = vf_fma(vf_mul(a, a), vf_set(1.59576912f * 0.044715f), vf_set(1.59576912f));
            a = vf_times_sigmoid(a, vf_mul(a, slope));
        } else {
            a = vf_max(vf_set(0), a);
            if (kind == TW_RELU2) a = vf_mul(a, a);
        }
        store_some(x + i, times ? vf_mul(a, load_some(times + i, n - i)) : a, n - i);
    }
}

static void to_half(const float *x, int n, uint16_t *out) {
    for (int i = 0; i < n; i += 16) vf_store_f16(out + i, vf_load(x + i));
}
