/* This file runs the routed experts of an MoE layer.
 *
 * The experts run in waves, and the matmuls of a wave's experts share their phases. A decode step
 * usually has one wave. A prefill has several, so that the activations stay in the CPU's cache.
 */
#include "forward_state.h"

/* This is one expert's part of a wave. */
typedef struct {
    const tw_mlp *mlp;
    int first_route; /* This counts from the wave's first, and is also a row of `projected`. */
    int num_routes;
    void *prepared;
} routed_expert;

/* A wave is consecutive experts that have routes. */
typedef struct {
    routed_expert experts[TW_WAVE_EXPERTS];
    int num_experts;
    const tw_route *routes;
    int num_routes;
} expert_wave;

/* Fills a wave with the experts from `first_expert` on, and returns the first that is left over. */
static int plan_wave(const tw_forward_state *state, const tw_moe *moe, const int32_t *expert_starts,
                     int first_expert, expert_wave *wave) {
    const int max_routes = TW_MAX(TW_WAVE_ROUTES, state->batch->num_rows);
    uint8_t *prepared = state->prepared;
    wave->routes = &state->routes_by_expert[expert_starts[first_expert]];
    wave->num_experts = 0;
    wave->num_routes = 0;
    int expert = first_expert;
    for (; expert < moe->router.rows; expert++) {
        const tw_mlp *mlp = &moe->experts[expert];
        const int num_routes = expert_starts[expert + 1] - expert_starts[expert];
        if (num_routes == 0) {
            continue;
        }
        if (wave->num_experts == TW_WAVE_EXPERTS || wave->num_routes + num_routes > max_routes) {
            break;
        }
        const routed_expert part = {mlp, wave->num_routes, num_routes, prepared};
        wave->experts[wave->num_experts] = part;
        wave->num_experts++;
        wave->num_routes += num_routes;
        prepared += tw_prepared_bytes(TW_MAX(mlp->up[0].cols, mlp->down.cols), num_routes);
    }
    return expert;
}

/* Returns the expert that one of a wave's routes leads to. */
static const routed_expert *expert_of_route(const expert_wave *wave, int route) {
    const routed_expert *expert = wave->experts;
    while (route >= expert->first_route + expert->num_routes) {
        expert++;
    }
    return expert;
}

/* Returns the product of an expert's prepared inputs with one of its matrices. The outputs go to
 * the expert's rows of `projected`, from `first_column` on. */
static tw_product product_of(const tw_forward_state *state, const routed_expert *expert,
                             const tw_matrix *matrix, int first_column) {
    tw_product product = {matrix, expert->prepared, expert->num_routes, state->projected};
    product.out.data = tw_row(state->projected, expert->first_route) + first_column;
    return product;
}

/* Runs the up projections [first, end) of every expert. They must be able to share their inputs. */
static void project_up(tw_thread *thread, const tw_forward_state *state, const expert_wave *wave,
                       int first, int end) {
    TW_FOR_EACH_TASK(thread, route, wave->num_routes) {
        const routed_expert *expert = expert_of_route(wave, route);
        const float *input = tw_row(state->activations, wave->routes[route].row);
        state->context->isa->prepare_row(&expert->mlp->up[first], input,
                                         route - expert->first_route, expert->prepared);
    }
    tw_product products[TW_MAX_PRODUCTS];
    int num_products = 0;
    for (int i = 0; i < wave->num_experts; i++) {
        const tw_matrix *up = wave->experts[i].mlp->up;
        for (int half = first; half < end; half++) {
            const int first_column = half * up[0].rows;
            products[num_products] = product_of(state, &wave->experts[i], &up[half], first_column);
            num_products++;
        }
    }
    tw_grouped_matmul(thread, state->context, products, num_products, TW_OVERWRITE);
}

/* Activates every route's row of `projected`, and replaces it by its down projection. */
static void project_down(tw_thread *thread, const tw_forward_state *state,
                         const expert_wave *wave) {
    const tw_isa *isa = state->context->isa;
    TW_FOR_EACH_TASK(thread, route, wave->num_routes) {
        const routed_expert *expert = expert_of_route(wave, route);
        float *projected = tw_row(state->projected, route);
        const float *values = tw_activate_mlp_row(isa, expert->mlp, projected);
        isa->prepare_row(&expert->mlp->down, values, route - expert->first_route, expert->prepared);
    }
    tw_product products[TW_WAVE_EXPERTS];
    for (int i = 0; i < wave->num_experts; i++) {
        products[i] = product_of(state, &wave->experts[i], &wave->experts[i].mlp->down, 0);
    }
    tw_grouped_matmul(thread, state->context, products, wave->num_experts, TW_OVERWRITE);
}

/* Adds the weighted outputs of a wave to `out`. A task takes the routes of some rows, in the order
 * of their experts, so a row's sum is the same in any batch. */
static void add_outputs(tw_thread *thread, const tw_forward_state *state, const expert_wave *wave,
                        tw_buffer out) {
    const int hidden_size = state->model->hidden_size;
    const int num_rows = state->batch->num_rows;
    const int rows_per_task = TW_CEIL_DIV(num_rows, state->context->threads);
    TW_FOR_EACH_TASK(thread, task, TW_CEIL_DIV(num_rows, rows_per_task)) {
        for (int index = 0; index < wave->num_routes; index++) {
            const tw_route route = wave->routes[index];
            if (route.row / rows_per_task != task) {
                continue;
            }
            const float *expert_output = tw_row(state->projected, index);
            float *sum = tw_row(out, route.row);
            for (int i = 0; i < hidden_size; i++) {
                sum[i] += route.weight * expert_output[i];
            }
        }
    }
}

/* Returns whether the two up projections of every expert in a wave can share their inputs. */
static bool share_inputs(const expert_wave *wave) {
    for (int i = 0; i < wave->num_experts; i++) {
        const tw_matrix *up = wave->experts[i].mlp->up;
        if (!tw_can_share_inputs(&up[0], &up[1])) {
            return false;
        }
    }
    return true;
}

void tw_add_routed_experts(tw_thread *thread, const tw_forward_state *state, const tw_moe *moe,
                           const int32_t *expert_starts, tw_buffer out) {
    expert_wave wave;
    for (int next_expert = 0; next_expert < moe->router.rows;) {
        next_expert = plan_wave(state, moe, expert_starts, next_expert, &wave);
        if (share_inputs(&wave)) {
            project_up(thread, state, &wave, 0, 2);
        } else {
            project_up(thread, state, &wave, 0, 1);
            project_up(thread, state, &wave, 1, 2);
        }
        project_down(thread, state, &wave);
        add_outputs(thread, state, &wave, out);
    }
}
