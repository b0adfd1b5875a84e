/* This file applies an activation function for a model that runs its own forward. */
#include <string.h>

#include "linear.h"

enum { VALUES_PER_TASK = 4096 };

typedef struct {
    const tw_isa *isa;
    const float *x;
    size_t count;
    float *out;
} gelu_job;

static void run_gelu_job(tw_thread *thread, const void *arg) {
    const gelu_job *job = arg;
    const int num_tasks = (int)((job->count + VALUES_PER_TASK - 1) / VALUES_PER_TASK);
    TW_FOR_EACH_TASK(thread, task, num_tasks) {
        const size_t start = (size_t)task * VALUES_PER_TASK;
        const size_t size = TW_MIN(job->count - start, (size_t)VALUES_PER_TASK);
        memcpy(job->out + start, job->x + start, size * sizeof(float));
        job->isa->activate(TW_GELU_TANH, job->out + start, NULL, (int)size);
    }
}

void tw_gelu_tanh(const tw_context *context, const float *x, size_t count, float *out) {
    const gelu_job job = {.isa = context->isa, .x = x, .count = count, .out = out};
    tw_run_parallel(context, run_gelu_job, &job);
}
