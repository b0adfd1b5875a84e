/* These kernels work on one row of activations: the norms and the activation functions. */

#define LOG2_E 1.44269504f
#define SQRT_HALF 0.70710678f

/* Copies `count` floats, if that is positive. It is not inlined, to keep its many callers small. */
TW_NOINLINE void copy_floats(float *target, const float *source, int count) {
    if (count > 0) {
        memcpy(target, source, count * sizeof(float));
    }
}

/* Loads a vector. If fewer than 16 values remain, the other lanes are zero. */
TW_INLINE f32x16 vec_load_partial(const float *source, int remaining) {
    if (remaining >= TW_LANES) {
        return vec_load(source);
    }
    float lanes[TW_LANES] = {0};
    copy_floats(lanes, source, remaining);
    return vec_load(lanes);
}

/* Stores a vector, or only its first lanes if fewer than 16 values remain. */
TW_INLINE void vec_store_partial(float *target, f32x16 values, int remaining) {
    float lanes[TW_LANES];
    vec_store(remaining >= TW_LANES ? target : lanes, values);
    if (remaining < TW_LANES) {
        copy_floats(target, lanes, remaining);
    }
}

/* Returns exp(x) as 2^n * exp(r), by the Taylor series for |r| <= ln(2) / 2. exp(0) is exactly
 * 1. */
TW_INLINE f32x16 vec_exp(f32x16 x) {
    /* The clamp keeps later results clear of subnormal numbers, which are slow. */
    x = vec_min(vec_broadcast(60), vec_max(vec_broadcast(-60), x));
    f32x16 n = vec_round(vec_mul(x, vec_broadcast(LOG2_E)));
    /* To get r = x - n * ln(2) precisely, ln(2) is split into 0.693359375 - 2.12194440e-4. */
    f32x16 r = vec_fma(n, vec_broadcast(-0.693359375f), x);
    r = vec_fma(n, vec_broadcast(2.12194440e-4f), r);
    f32x16 series = vec_fma(r, vec_broadcast(1.0f / 720), vec_broadcast(1.0f / 120));
    series = vec_fma(r, series, vec_broadcast(1.0f / 24));
    series = vec_fma(r, series, vec_broadcast(1.0f / 6));
    series = vec_fma(r, series, vec_broadcast(0.5f));
    series = vec_fma(r, series, vec_broadcast(1));
    series = vec_fma(r, series, vec_broadcast(1));
    return vec_mul(series, vec_pow2(n));
}

/* Returns 0 - x. */
TW_INLINE f32x16 vec_negate(f32x16 x) {
    return vec_sub(vec_broadcast(0), x);
}

/* Returns |x|. A NaN stays a NaN. */
TW_INLINE f32x16 vec_abs(f32x16 x) {
    return vec_max(vec_negate(x), x);
}

/* Returns x * sigmoid(z), which is x / (1 + exp(-z)). */
TW_INLINE f32x16 vec_times_sigmoid(f32x16 x, f32x16 z) {
    return vec_div(x, vec_add(vec_broadcast(1), vec_exp(vec_negate(z))));
}

/* Returns tanh(x), which is 2 * sigmoid(2x) - 1. */
TW_INLINE f32x16 vec_tanh(f32x16 x) {
    return vec_sub(vec_times_sigmoid(vec_broadcast(2), vec_add(x, x)), vec_broadcast(1));
}

/* Returns max(x, 0). A NaN stays a NaN. */
TW_INLINE f32x16 vec_relu(f32x16 x) {
    return vec_max(vec_broadcast(0), x);
}

/* Returns the exact GELU, x * Phi(x), as max(x, 0) - |x| * Phi(-|x|). The tail of Phi comes from
 * formula 7.1.26 of Abramowitz and Stegun. */
TW_INLINE f32x16 vec_gelu(f32x16 x) {
    f32x16 magnitude = vec_abs(x);
    f32x16 denominator =
        vec_fma(magnitude, vec_broadcast(0.3275911f * SQRT_HALF), vec_broadcast(1));
    f32x16 t = vec_div(vec_broadcast(1), denominator);
    f32x16 series = vec_fma(t, vec_broadcast(1.061405429f), vec_broadcast(-1.453152027f));
    series = vec_fma(t, series, vec_broadcast(1.421413741f));
    series = vec_fma(t, series, vec_broadcast(-0.284496736f));
    series = vec_fma(t, series, vec_broadcast(0.254829592f));
    series = vec_mul(t, series);
    f32x16 gaussian = vec_exp(vec_mul(vec_mul(x, x), vec_broadcast(-0.5f)));
    f32x16 both_tails = vec_mul(series, gaussian);
    return vec_fma(vec_mul(magnitude, vec_broadcast(-0.5f)), both_tails, vec_relu(x));
}

/* Returns GELU's approximation x * (1 + tanh(u)) / 2, which equals x * sigmoid(2u). */
TW_INLINE f32x16 vec_gelu_tanh(f32x16 x) {
    const float linear = 1.59576912f; /* This is 2 * sqrt(2 / pi). */
    const float cubic = linear * 0.044715f;
    f32x16 slope = vec_fma(vec_mul(x, x), vec_broadcast(cubic), vec_broadcast(linear));
    return vec_times_sigmoid(x, vec_mul(x, slope));
}

/* Normalizes one group of values, with the weights from `first_weight` on. `out` may be `x`. */
static void normalize_group(const tw_norm *norm, int first_weight, const float *x, float *out) {
    const int size = norm->group_size;
    if (norm->subtract_mean) {
        f32x16 sum = vec_broadcast(0);
        for (int i = 0; i < size; i += TW_LANES) {
            sum = vec_add(sum, vec_load_partial(x + i, size - i));
        }
        f32x16 mean = vec_broadcast(vec_reduce_sum(sum) / (float)size);
        for (int i = 0; i < size; i += TW_LANES) {
            f32x16 centered = vec_sub(vec_load_partial(x + i, size - i), mean);
            vec_store_partial(out + i, centered, size - i);
        }
        x = out;
    }

    f32x16 squares = vec_broadcast(0);
    for (int i = 0; i < size; i += TW_LANES) {
        f32x16 values = vec_load_partial(x + i, size - i);
        squares = vec_fma(values, values, squares);
    }
    float mean_square = vec_reduce_sum(squares) / (float)size;
    f32x16 inverse_rms = vec_broadcast(1 / sqrtf(mean_square + norm->epsilon));

    for (int i = 0; i < size; i += TW_LANES) {
        f32x16 result = vec_mul(vec_load_partial(x + i, size - i), inverse_rms);
        result = vec_mul(result, vec_load_partial(norm->weight + first_weight + i, size - i));
        if (norm->bias) {
            result = vec_add(result, vec_load_partial(norm->bias + first_weight + i, size - i));
        }
        vec_store_partial(out + i, result, size - i);
    }
}

/* Applies an activation function to `x` in place, and multiplies by `multiplier` unless it is
 * NULL. */
static void activate(int activation, float *x, const float *multiplier, int count) {
    for (int i = 0; i < count; i += TW_LANES) {
        f32x16 values = vec_load_partial(x + i, count - i);
        if (activation == TW_SILU) {
            values = vec_times_sigmoid(values, values);
        } else if (activation == TW_GELU) {
            values = vec_gelu(values);
        } else if (activation == TW_GELU_TANH) {
            values = vec_gelu_tanh(values);
        } else if (activation == TW_SIGMOID) {
            values = vec_times_sigmoid(vec_broadcast(1), values);
        } else {
            values = vec_relu(values);
            if (activation == TW_RELU2) {
                values = vec_mul(values, values);
            }
        }
        if (multiplier) {
            values = vec_mul(values, vec_load_partial(multiplier + i, count - i));
        }
        vec_store_partial(x + i, values, count - i);
    }
}

/* Applies the clamped SwiGLU to the gates `x` in place. worker/model/spec/ has the formula. */
static void clamped_swiglu(const tw_mlp *mlp, float *x, const float *multiplier, int count) {
    const f32x16 limit = vec_broadcast(mlp->swiglu_limit);
    for (int i = 0; i < count; i += TW_LANES) {
        f32x16 gate = vec_min(limit, vec_load_partial(x + i, count - i));
        f32x16 up = vec_min(limit, vec_load_partial(multiplier + i, count - i));
        up = vec_add(vec_max(vec_negate(limit), up), vec_broadcast(1));
        gate = vec_times_sigmoid(gate, vec_mul(gate, vec_broadcast(mlp->swiglu_alpha)));
        vec_store_partial(x + i, vec_mul(gate, up), count - i);
    }
}

/* Rounds floats to float16. `count` must be a multiple of 16. */
static void to_float16(const float *x, int count, uint16_t *out) {
    for (int i = 0; i < count; i += TW_LANES) {
        vec_store_f16(out + i, vec_load(x + i));
    }
}

/* Rounds floats to int8, and returns their scale. `count` is a multiple of 16. */
static float to_int8(const float *x, int count, int8_t *out) {
    f32x16 largest = vec_broadcast(1e-30f); /* Zeros must not divide by zero. */
    for (int i = 0; i < count; i += TW_LANES) {
        largest = vec_max(largest, vec_abs(vec_load(x + i)));
    }
    const float range = vec_reduce_max(largest);
    f32x16 sum = vec_broadcast(0);
    for (int i = 0; i < count; i += TW_LANES) {
        f32x16 rounded = vec_round(vec_mul(vec_load(x + i), vec_broadcast(127 / range)));
        vec_store_i8(out + i, rounded);
        sum = vec_add(sum, rounded);
    }
    /* A value that is not finite must spoil the scale, and not vanish into an integer. */
    const float total = vec_reduce_sum(sum);
    return isnan(total) ? total : range / 127;
}
