/* This is paged attention with an online softmax, as in FlashAttention. With `dim` the head size
 * rounded up to 16, one KV head's page is:
 *
 *   | keys: dim x 16 tokens | values: 16 tokens x dim |
 *
 * so a vector holds one dimension of 16 keys, or 16 dimensions of one value. A page of latent
 * attention has only keys, so its values are made by transposing those.
 *
 * Keys are taken in blocks of four pages that start at fixed positions, and a key that a query
 * cannot see changes nothing for it. So a query's result is the same bits in a prefill chunk of any
 * size and in a decode step.
 */

/* A key block is the keys and values of KEY_BLOCK_SIZE consecutive positions. */
typedef struct {
    const uint8_t *pages[TW_KEY_BLOCK_PAGES];
    const uint8_t *values[TW_KEY_BLOCK_PAGES];
    /* These keys and values are read next. Each load prefetches the same place in them. */
    const uint8_t *next_pages[TW_KEY_BLOCK_PAGES];
    const uint8_t *next_values[TW_KEY_BLOCK_PAGES];
    const uint8_t *value_scales[TW_KEY_BLOCK_PAGES]; /* Only an int8 cache has these. */
    int first_position;
    int first_visible; /* No query of the task sees the block's keys before this one. */
} key_block;

/* Returns the size of a value, and so of a query's result. */
TW_INLINE int value_dim(const tw_attention_task *task) {
    return task->latent_rank ? task->latent_rank : task->head_dim;
}

/* Copies the leading channels of a page's keys into the layout of a page's values. */
TW_NOINLINE void keys_to_values(const uint8_t *keys, int format, int padded_dim, void *values) {
    for (int slot = 0; slot < TW_PAGE; slot++) {
        if (format == TW_F32) {
            for (int dim = 0; dim < padded_dim; dim++) {
                memcpy((uint8_t *)values + 4 * (slot * padded_dim + dim),
                       keys + 4 * (dim * TW_PAGE + slot), 4);
            }
        } else if (format == TW_INT8) {
            for (int dim = 0; dim < padded_dim; dim++) {
                ((uint8_t *)values)[slot * padded_dim + dim] = keys[dim * TW_PAGE + slot];
            }
        } else {
            for (int dim = 0; dim < padded_dim; dim++) {
                memcpy((uint8_t *)values + 2 * (slot * padded_dim + dim),
                       keys + 2 * (dim * TW_PAGE + slot), 2);
            }
        }
    }
}

/* Loads 16 elements of a page, from element `index` on, and prefetches those of `next_page`.
 * Elements in int8 still lack their scales. */
TW_INLINE f32x16 load_from_page(const uint8_t *page, const uint8_t *next_page, const int format,
                                size_t index) {
    const size_t offset = index * tw_cache_element_bytes(format);
    prefetch_ahead(next_page, offset);
    if (format == TW_INT8) {
        return vec_load_i8(page + offset);
    }
    return format == TW_F32 ? vec_load(page + offset) : vec_load_f16(page + offset);
}

/* Returns the scales of an int8 page's 16 tokens, for the group that starts at `first_dim`. */
TW_INLINE f32x16 load_page_scales(const uint8_t *scales, int first_dim) {
    return vec_load(scales + first_dim / TW_KV_GROUP * TW_PAGE * sizeof(float));
}

/* Computes the dot products of `rows` queries with a block's keys, at least to `end_key`, over the
 * dimensions [first_dim, end_dim). Unless those are the first, it adds to the scores. */
TW_INLINE void compute_scores(const tw_attention_task *task, const key_block *block,
                              const int format, const int rows, float queries[][TW_MAX_HEAD_DIM],
                              int first_dim, int end_dim, int end_key,
                              float scores[][KEY_BLOCK_SIZE]) {
    const int pages = VECTORS_PER_ROW(rows);
    for (int page = 0; page * TW_PAGE < end_key; page += pages) {
        f32x16 sums[MAX_ROWS][MAX_VECTORS];
        f32x16 keys[MAX_VECTORS];
        TW_UNROLL
        for (int r = 0; r < rows; r++) {
            TW_UNROLL
            for (int v = 0; v < pages; v++) {
                sums[r][v] = vec_broadcast(0);
            }
        }
        for (int dim = first_dim; dim < end_dim; dim++) {
            TW_UNROLL
            for (int v = 0; v < pages; v++) {
                keys[v] = load_from_page(block->pages[page + v], block->next_pages[page + v],
                                         format, (size_t)dim * TW_PAGE);
            }
            TW_UNROLL
            for (int r = 0; r < rows; r++) {
                TW_UNROLL
                for (int v = 0; v < pages; v++) {
                    f32x16 query = vec_broadcast(queries[r][dim]);
                    sums[r][v] = vec_fma(keys[v], query, sums[r][v]);
                }
            }
        }
        TW_UNROLL
        for (int r = 0; r < rows; r++) {
            TW_UNROLL
            for (int v = 0; v < pages; v++) {
                float *out = scores[r] + (page + v) * TW_PAGE;
                if (format == TW_INT8) {
                    const uint8_t *scales =
                        block->pages[page + v] + tw_page_scales_offset(task->head_dim);
                    f32x16 earlier = first_dim > 0 ? vec_load(out) : vec_broadcast(0);
                    sums[r][v] = vec_fma(sums[r][v], load_page_scales(scales, first_dim), earlier);
                }
                vec_store(out, sums[r][v]);
            }
        }
    }
}

/* Rescales `vectors` vectors of each query's weighted values, from `first_dim` on, and adds the
 * block's values to them.
 *
 * Only the values from the block's first visible key to `end_key` are read. The others may belong
 * to another sequence, and a NaN there would survive a weight of zero. */
TW_INLINE void accumulate_values(const key_block *block, const int format, const int rows,
                                 const int vectors, int padded_dim, int first_dim, int end_key,
                                 float weights[][KEY_BLOCK_SIZE], const float *rescale,
                                 tw_softmax_state *states) {
    f32x16 sums[MAX_ROWS][MAX_VECTORS];
    f32x16 values[MAX_VECTORS];
    TW_UNROLL
    for (int r = 0; r < rows; r++) {
        TW_UNROLL
        for (int v = 0; v < vectors; v++) {
            f32x16 earlier = vec_load(states[r].weighted_values + first_dim + TW_LANES * v);
            sums[r][v] = vec_mul(earlier, vec_broadcast(rescale[r]));
        }
    }
    for (int key = block->first_visible; key < end_key;) {
        const uint8_t *page = block->values[key / TW_PAGE];
        const uint8_t *next_page = block->next_values[key / TW_PAGE];
        const int page_end = TW_MIN(end_key, TW_ROUND_UP(key + 1, TW_PAGE));
        size_t index = key % TW_PAGE * padded_dim + first_dim;
        NO_UNROLL
        for (; key < page_end; key++, index += padded_dim) {
            TW_UNROLL
            for (int v = 0; v < vectors; v++) {
                values[v] = load_from_page(page, next_page, format, index + TW_LANES * v);
            }
            TW_UNROLL
            for (int r = 0; r < rows; r++) {
                TW_UNROLL
                for (int v = 0; v < vectors; v++) {
                    sums[r][v] = vec_fma(values[v], vec_broadcast(weights[r][key]), sums[r][v]);
                }
            }
        }
    }
    TW_UNROLL
    for (int r = 0; r < rows; r++) {
        TW_UNROLL
        for (int v = 0; v < vectors; v++) {
            vec_store(states[r].weighted_values + first_dim + TW_LANES * v, sums[r][v]);
        }
    }
}

/* Multiplies each key's softmax weights by the scale that its value has from `first_dim` on. */
TW_NOINLINE void scale_weights(const key_block *block, int rows, int first_dim,
                               float weights[][KEY_BLOCK_SIZE], float scaled[][KEY_BLOCK_SIZE]) {
    for (int page = 0; page < TW_KEY_BLOCK_PAGES; page++) {
        const f32x16 scales = load_page_scales(block->value_scales[page], first_dim);
        for (int r = 0; r < rows; r++) {
            const int key = page * TW_PAGE;
            vec_store(scaled[r] + key, vec_mul(vec_load(weights[r] + key), scales));
        }
    }
}

/* Adds one key block to the states of `rows` queries. `states` starts at that of `first_query`. */
TW_INLINE void attend_key_block(const tw_attention_task *task, const key_block *block,
                                const int format, const int rows, int first_query,
                                tw_softmax_state *states) {
    const int vectors = VECTORS_PER_ROW(rows);
    const int padded_dim = TW_ROUND_UP(value_dim(task), TW_LANES);
    int last_position = task->last_key[first_query + rows - 1];
    int end_key = TW_MIN(KEY_BLOCK_SIZE, last_position + 1 - block->first_position);
    if (end_key <= 0) {
        return;
    }

    /* Side by side, the queries need one address register, and not one each. */
    float queries[FLOAT_ROWS][TW_MAX_HEAD_DIM];
    for (int r = 0; r < rows; r++) {
        copy_floats(queries[r], task->query[first_query + r], task->head_dim);
    }
    /* Scores from `end_key` on may stay unset. No query sees those, so they are all masked. */
    float scores[MAX_ROWS][KEY_BLOCK_SIZE];
    float rescale[TW_LANES];
    /* An int8 cache is read in groups of dimensions that share a scale. Any other is one group. */
    const int group_size = format == TW_INT8 ? TW_KV_GROUP : TW_MAX_HEAD_DIM;
    for (int dim = 0; dim < task->head_dim; dim += group_size) {
        const int end_dim = TW_MIN(task->head_dim, dim + group_size);
        compute_scores(task, block, format, rows, queries, dim, end_dim, end_key, scores);
    }
    update_softmax(task, first_query, rows, block->first_position, scores, states, rescale);
    for (int dim = 0; dim < padded_dim;) {
        const int end_dim = TW_MIN(padded_dim, dim + group_size);
        float scaled_weights[MAX_ROWS][KEY_BLOCK_SIZE];
        float(*weights)[KEY_BLOCK_SIZE] = scores;
        if (format == TW_INT8) {
            scale_weights(block, rows, dim, scores, scaled_weights);
            weights = scaled_weights;
        }
        for (; dim + TW_LANES * vectors <= end_dim; dim += TW_LANES * vectors) {
            accumulate_values(block, format, rows, vectors, padded_dim, dim, end_key, weights,
                              rescale, states);
        }
        for (; dim < end_dim; dim += TW_LANES) {
            accumulate_values(block, format, rows, 1, padded_dim, dim, end_key, weights, rescale,
                              states);
        }
    }
}

/* Returns the earliest position that some query of a task can see. */
TW_INLINE int oldest_visible(const tw_attention_task *task) {
    return task->sliding_window ? TW_MAX(0, task->position[0] + 1 - task->sliding_window) : 0;
}

/* Returns the address of a task's page. The next task's first pages follow its last one. */
TW_INLINE const uint8_t *page_at(const tw_attention_task *task, int page, int last_page) {
    if (page > last_page) {
        return task->next_task_pages[page - last_page - 1];
    }
    return task->pages + task->page_table[page] * task->page_stride;
}

/* Adds each key block of a segment that some query can see to the queries' states. */
TW_INLINE void attend_key_blocks(const tw_attention_task *task, const int format, int segment,
                                 tw_softmax_state *states) {
    float latent_values[TW_KEY_BLOCK_PAGES][TW_PAGE * TW_MAX_HEAD_DIM];
    const int last_position = task->last_key[task->num_queries - 1];
    const int oldest_position = oldest_visible(task);
    /* Only these entries of the page table are valid. Where a block reaches beyond them, it repeats
     * the nearest valid page, whose scores are then masked. */
    const int first_page = oldest_position / TW_PAGE;
    const int last_page = last_position / TW_PAGE;

    const size_t key_bytes = tw_page_key_bytes(format, task->head_dim);
    const int first_key = TW_MAX(oldest_position, segment * TW_KEY_SEGMENT);
    const int end_key = TW_MIN(last_position + 1, (segment + 1) * TW_KEY_SEGMENT);
    int position = first_key / KEY_BLOCK_SIZE * KEY_BLOCK_SIZE;
    for (; position < end_key; position += KEY_BLOCK_SIZE) {
        key_block block;
        block.first_position = position;
        block.first_visible = TW_MAX(0, oldest_position - position);
        for (int i = 0; i < TW_KEY_BLOCK_PAGES; i++) {
            int page = position / TW_PAGE + i;
            int valid_page = TW_MIN(TW_MAX(page, first_page), last_page);
            int next_page = TW_MIN(page, last_page) + TW_KEY_BLOCK_PAGES;
            block.pages[i] = page_at(task, valid_page, last_page);
            block.next_pages[i] = page_at(task, next_page, last_page);
            block.values[i] = block.pages[i] + key_bytes;
            block.next_values[i] = block.next_pages[i] + (task->latent_rank ? 0 : key_bytes);
            if (format == TW_INT8) {
                prefetch_ahead(block.next_pages[i], tw_page_scales_offset(task->head_dim));
                prefetch_ahead(block.next_values[i], tw_page_scales_offset(task->head_dim));
            }
            const uint8_t *scaled_part = task->latent_rank ? block.pages[i] : block.values[i];
            block.value_scales[i] = scaled_part + tw_page_scales_offset(task->head_dim);
            if (task->latent_rank && page <= last_page) {
                int padded_rank = TW_ROUND_UP(task->latent_rank, TW_LANES);
                keys_to_values(block.pages[i], format, padded_rank, latent_values[i]);
                block.values[i] = (const uint8_t *)latent_values[i];
            }
        }
        for (int query = 0; query < task->num_queries; query += FLOAT_ROWS) {
#define CALL(rows) attend_key_block(task, &block, format, rows, query, states + query)
            WITH_CONSTANT_ROWS(TW_MIN(FLOAT_ROWS, task->num_queries - query), FLOAT_ROWS, CALL);
#undef CALL
        }
    }
}
