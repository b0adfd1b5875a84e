/* Products with zero points: sum((q - zero) * x) = sum(q * x) - zero * sum(x), all of it exact. */

enum { GATHERED = 8 * TW_BLOCK }; /* inputs put in order at once: a vector load waits for fresh stores */

TW_OUTLINE void affine_inputs(const tw_matrix *m, const float *x, tw_input_block *block) {
    const int32_t *order = m->order;
    float ordered[GATHERED];
    for (int k = 0; order && k < m->cols; k += 16) prefetch(order + k); /* it is cold */
    for (int first = 0; first < m->cols; first += TW_BLOCK, block += TW_GROUP) {
        int left = m->cols - first, low = 0;
        if (order && first % GATHERED == 0)
            for (int k = 0, n = TW_MIN(GATHERED, left); k < n; k++) ordered[k] = x[order[first + k]];
        const float *own = order ? ordered + first % GATHERED : x + first;
        float sum = left < TW_BLOCK ? quantize_inputs(own, left, block) : quantize_inputs(own, TW_BLOCK, block);
        if (m->span < TW_BLOCK)
            for (int k = 0; k < TW_BLOCK / 2; k++) low += block->values[k];
        block->sums[0] = sum - (float)low;
        block->sums[1] = (float)low;
    }
}

/* One tile by `rows` input rows, `size` inputs at a time: a block, or half of one. */
TW_INLINE void affine_tile(const tw_product *p, const int size, const int rows, int row, int tile) {
    const tw_matrix *m = p->matrix;
    const int blocks = TW_CEIL(m->cols, TW_BLOCK);
    const uint8_t *w = tw_tile(m, tile);
    const tw_input_block *x = p->inputs;
    x += (size_t)(row / TW_GROUP) * blocks * TW_GROUP + row % TW_GROUP;

    vf total[TW_GROUP], sums[TW_GROUP];
    TW_UNROLL for (int r = 0; r < rows; r++) total[r] = vf_set(0);
    for (int k = 0; k < blocks * TW_BLOCK;) {
        prefetch_ahead(w, PREFETCH_BYTES);
        vf scales = vf_load_f16(w), shifts = vf_sub(vf_set(0), vf_load_u8(w + TW_SCALE_BYTES));
        w += TW_SCALE_BYTES + TW_TILE;
        for (int end = TW_MIN(k + m->span, blocks * TW_BLOCK); k < end; k += size, w += 8 * size) {
            const tw_input_block *own = x + k / TW_BLOCK * TW_GROUP;
            int first = size == TW_BLOCK ? 0 : k % TW_BLOCK, part = first + size < TW_BLOCK;
            nibble_sums(rows, size, w, own, first, sums);
            TW_UNROLL for (int r = 0; r < rows; r++) {
                vf centred = vf_fma(shifts, vf_set(own[r].sums[part]), sums[r]);
                total[r] = vf_fma(centred, vf_mul(scales, vf_set(own[r].scale)), total[r]);
            }
        }
    }
    float out[TW_GROUP * TW_TILE];
    TW_UNROLL for (int r = 0; r < rows; r++)
        vf_store(out + r * TW_TILE, vf_mul(total[r], vf_set(m->scale)));
    write_outputs(p, row, rows, tile, 1, out);
}

TW_OUTLINE void affine_product(const tw_product *p) {
    int end = TW_MIN(p->panel_end * (TW_PANEL / TW_TILE), TW_CEIL(p->matrix->rows, TW_TILE));
    for (int tile = p->panel * (TW_PANEL / TW_TILE); tile < end; tile++) {
        for (int row = p->row; row < p->row_end; row += QUANT_ROWS) {
#define CALL(n)                                                                \
    if (p->matrix->span < TW_BLOCK) affine_tile(p, TW_BLOCK / 2, n, row, tile); \
    else affine_tile(p, TW_BLOCK, n, row, tile)
            FOR_ROWS(TW_MIN(QUANT_ROWS, p->row_end - row), QUANT_ROWS, CALL)
#undef CALL
        }
    }
}
