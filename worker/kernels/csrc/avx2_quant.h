/* Quantised products for AVX2, which has no instruction that sums bytes' products into 32 bits.
 *
 * maddubs gives 16-bit sums of two products, and widening each one would take half of all the
 * multiplier's turns. So a run of them is added up in 16 bits first, and the inputs' scale is chosen
 * such that no weights could make that overflow. Real inputs have a few large values among small
 * ones, and lose little by it. The sums are still exact, so rows do not affect each other.
 *
 *   inputs   | 0 1 | 2 3 | 4 5 | 6 7 | ...   a run
 *   lane     |  a  |  b  |  a  |  b  | ...   of one output
 *
 * maddubs wants unsigned weights, so they carry +128, and a lane starts at -128 times its inputs'
 * sum. It may wrap on the way: only a pair's sum and the true result have to fit.
 */

enum {
    QUANT_ROWS = 4,
    RUN = 16,
    RUNS = TW_BLOCK / RUN,
    ROOM = 32767 / 127 - RUN / 4 /* for the sizes of a lane's inputs, less a half for rounding each */
};

TW_INLINE __m256 sizes(__m256 x) { return _mm256_andnot_ps(_mm256_set1_ps(-0.0f), x); }
TW_INLINE __m256 pair_sums(__m256 x) { return _mm256_add_ps(x, _mm256_permute_ps(x, 0xb1)); }

/* Lane a's total in element 0, and lane b's in element 2. */
TW_INLINE __m256 lane_sums(__m256 low, __m256 high) {
    __m256 sum = _mm256_add_ps(low, high);
    return pair_sums(_mm256_add_ps(sum, _mm256_permute2f128_ps(sum, sum, 1)));
}

/* Returns the sum of the rounded values. */
TW_INLINE float quantize_inputs(const float *x, int n, tw_input_block *block) {
    vf a[RUNS], top = vf_set(1e-30f);
    TW_UNROLL for (int run = 0; run < RUNS; run++) {
        a[run] = load_some(x + TW_MIN(RUN * run, n), n - RUN * run);
        __m256 low = a[run].v[0], high = a[run].v[1];
        __m256 need = _mm256_mul_ps(lane_sums(sizes(low), sizes(high)), _mm256_set1_ps(127.0f / ROOM));
        vf each = {{sizes(low), sizes(high)}}, pairs = {{sizes(pair_sums(low)), sizes(pair_sums(high))}};
        vf lanes = {{need, need}};
        top = vf_max(top, vf_max(lanes, vf_max(each, pairs)));
    }
    float range = vf_largest(top), total = 0, starts[8];
    TW_UNROLL for (int run = 0; run < RUNS; run++) {
        vf rounded = vf_round(vf_mul(a[run], vf_set(127 / range)));
        vf_store_i8(block->values + RUN * run, rounded);
        _mm256_storeu_ps(starts, _mm256_mul_ps(lane_sums(rounded.v[0], rounded.v[1]), _mm256_set1_ps(-128)));
        total += starts[0] + starts[2];
        TW_UNROLL for (int lane = 0; lane < 2; lane++)
            block->starts[run][lane] = (int16_t)_mm_cvttss_si32(_mm_set_ss(starts[2 * lane]));
    }
    /* An input that is not finite must spoil the result, not vanish into an integer. */
    block->scale = isnan(total) ? total : range / 127;
    return total / -128;
}

TW_INLINE __m256i broadcast_word(const void *p) {
    int32_t word;
    memcpy(&word, p, 4);
    return _mm256_set1_epi32(word);
}

TW_INLINE __m256i widen(__m256i sums) { return _mm256_madd_epi16(sums, _mm256_set1_epi16(1)); }

/* Left to itself, GCC regroups and unrolls the sums until they no longer fit the registers. */
#if defined(__GNUC__)
#define IN_ORDER(sum) __asm__("" : "+x"(sum))
#define ROLLED _Pragma("GCC unroll 1")
#else
#define IN_ORDER(sum)
#define ROLLED
#endif

/* The first rows decode a block's weights, and KEEP them if more rows follow, which REUSE them. */
enum { DECODE, KEEP, REUSE };

typedef struct {
    __m256i weights[TW_BLOCK / 4][2], table;
    vf scales;
} decoded_block;

TW_INLINE __m256i decode(const int format, const uint8_t *codes, int high, __m256i table) {
    __m256i w = _mm256_loadu_si256((const __m256i *)codes);
    if (format == TW_INT8) return _mm256_xor_si256(w, _mm256_set1_epi8(-128));
    w = _mm256_and_si256(high ? _mm256_srli_epi16(w, 4) : w, _mm256_set1_epi8(15));
    return _mm256_shuffle_epi8(table, w);
}

/* Adds one block of one tile to the totals of `rows` input rows. */
TW_INLINE void add_block(const int format, const int mode, const int rows, const uint8_t *block,
                         decoded_block *d, const tw_input_block *x, vf *total) {
    const uint8_t *codes = block + TW_SCALE_BYTES;
    __m256i sum[QUANT_ROWS][2], lanes[QUANT_ROWS][2], w[2];
    if (mode != REUSE) prefetch_ahead(block, PREFETCH_BYTES);
    TW_UNROLL for (int r = 0; r < rows; r++) sum[r][0] = sum[r][1] = _mm256_setzero_si256();
    ROLLED for (size_t run = 0; run < RUNS; run++) {
        TW_UNROLL for (int r = 0; r < rows; r++) lanes[r][0] = lanes[r][1] = broadcast_word(x[r].starts[run]);
        TW_UNROLL for (int i = 0; i < RUN / 4; i++) {
            size_t four = run * (RUN / 4) + i;
            const uint8_t *line = codes + 64 * (format == TW_INT8 ? four : run * (RUN / 8) + i / 2);
            if (mode != REUSE && (format == TW_INT8 || i % 2 == 0)) prefetch_ahead(line, PREFETCH_BYTES);
            TW_UNROLL for (int h = 0; h < 2; h++) {
                w[h] = mode == REUSE ? d->weights[four][h] : decode(format, line + 32 * h, i % 2, d->table);
                if (mode == KEEP) d->weights[four][h] = w[h];
            }
            TW_UNROLL for (int r = 0; r < rows; r++) {
                __m256i inputs = broadcast_word(x[r].values + 4 * four);
                TW_UNROLL for (int h = 0; h < 2; h++) {
                    lanes[r][h] = _mm256_add_epi16(lanes[r][h], _mm256_maddubs_epi16(w[h], inputs));
                    IN_ORDER(lanes[r][h]);
                }
            }
        }
        TW_UNROLL for (int r = 0; r < rows; r++)
            TW_UNROLL for (int h = 0; h < 2; h++) sum[r][h] = _mm256_add_epi32(sum[r][h], widen(lanes[r][h]));
    }
    vf scales = mode == REUSE ? d->scales : vf_load_f16(block);
    if (mode == KEEP) d->scales = scales;
    TW_UNROLL for (int r = 0; r < rows; r++) {
        vf sums;
        TW_UNROLL for (int h = 0; h < 2; h++)
            sums.v[h] = _mm256_cvtepi32_ps(sum[r][h]);
        total[r] = vf_fma(sums, vf_mul(scales, vf_set(x[r].scale)), total[r]);
    }
}

TW_INLINE void quant_product(const tw_product *p, const int format) {
    const tw_matrix *m = p->matrix;
    const int blocks = TW_CEIL(m->cols, TW_BLOCK), rows = p->row_end - p->row;
    const int end = TW_MIN(p->panel_end * (TW_PANEL / TW_TILE), TW_CEIL(m->rows, TW_TILE));
    const tw_input_block *inputs = (const tw_input_block *)p->inputs + (size_t)p->row * blocks;
    decoded_block d;
    d.table = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)m->codebook));
    d.table = _mm256_xor_si256(d.table, _mm256_set1_epi8(-128));

    for (int tile = p->panel * (TW_PANEL / TW_TILE); tile < end; tile++) {
        const uint8_t *w = m->data + (size_t)tile * blocks * TW_BLOCK_BYTES(format);
        vf total[TW_ROW_BLOCK];
        for (int r = 0; r < rows; r++) total[r] = vf_set(0);
        for (int b = 0; b < blocks; b++, w += TW_BLOCK_BYTES(format)) {
            const tw_input_block *x = inputs + b * TW_GROUP;
            if (rows <= QUANT_ROWS) {
#define CALL(n) add_block(format, DECODE, n, w, &d, x, total)
                FOR_ROWS(rows, QUANT_ROWS, CALL)
#undef CALL
                continue;
            }
            add_block(format, KEEP, QUANT_ROWS, w, &d, x, total);
            for (int r = QUANT_ROWS; r < rows; r += QUANT_ROWS) {
                const tw_input_block *own = x + (size_t)(r - r % TW_GROUP) * blocks + r % TW_GROUP;
#define CALL(n) add_block(format, REUSE, n, w, &d, own, total + r)
                FOR_ROWS(TW_MIN(QUANT_ROWS, rows - r), QUANT_ROWS, CALL)
#undef CALL
            }
        }
        for (int r = 0; r < rows; r++) total[r] = vf_mul(total[r], vf_set(m->scale));
        write_outputs(p, p->row, rows, tile, 1, (const float *)total);
    }
}

/* Plain nibbles are so small that a whole block's products fit 16 bits. */
TW_INLINE void nibble_sums(const int rows, const int size, const uint8_t *codes,
                           const tw_input_block *x, int first, vf *out) {
    __m256i lanes[QUANT_ROWS][2], w[2];
    TW_UNROLL for (int r = 0; r < rows; r++) lanes[r][0] = lanes[r][1] = _mm256_setzero_si256();
    TW_UNROLL for (int k = 0; k < size; k += 4) {
        const uint8_t *line = codes + k / 8 * 64;
        if (k % 8 == 0) prefetch_ahead(line, PREFETCH_BYTES);
        TW_UNROLL for (int h = 0; h < 2; h++) {
            w[h] = _mm256_loadu_si256((const __m256i *)line + h);
            w[h] = _mm256_and_si256(k % 8 ? _mm256_srli_epi16(w[h], 4) : w[h], _mm256_set1_epi8(15));
        }
        TW_UNROLL for (int r = 0; r < rows; r++) {
            __m256i inputs = broadcast_word(x[r].values + first + k);
            TW_UNROLL for (int h = 0; h < 2; h++) {
                lanes[r][h] = _mm256_add_epi16(lanes[r][h], _mm256_maddubs_epi16(w[h], inputs));
                IN_ORDER(lanes[r][h]);
            }
        }
    }
    TW_UNROLL for (int r = 0; r < rows; r++)
        TW_UNROLL for (int h = 0; h < 2; h++) out[r].v[h] = _mm256_cvtepi32_ps(widen(lanes[r][h]));
}
