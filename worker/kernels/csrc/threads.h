/* This header declares how a team of threads shares the work of a kernel.
 *
 * The work is a series of phases, and a phase is a number of independent tasks. Every thread runs
 * the same code, with one TW_FOR_EACH_TASK loop for each phase, and leaves a loop only when all its
 * tasks are done. A phase waits for tasks and not for threads, so it completes with any number of
 * threads.
 *
 * Each thread starts on its own share of consecutive tasks, and then steals from the others. Tasks
 * may therefore be small, and neighboring ones should use neighboring memory.
 *
 * A thread may therefore join late, and run through phases that the others have finished. Whatever
 * decides the number of a phase's tasks must be written once, and kept until the kernel ends.
 */
#ifndef TW_THREADS_H
#define TW_THREADS_H

#include "layout.h"

typedef struct tw_thread tw_thread;
typedef void (*tw_thread_body)(tw_thread *thread, const void *arg);

/* Runs `body` on each of the context's threads, and returns when all have finished. */
void tw_run_parallel(const tw_context *context, tw_thread_body body, const void *arg);

/* Claims a task of the current phase and returns its index. When none is left, it waits until all
 * are done, moves this thread to the next phase, and returns -1. A trace shows `function`. */
int tw_next_task(tw_thread *thread, int num_tasks, const char *function);

/* This loop is one phase. It runs its body for each task that this thread claims. */
#define TW_FOR_EACH_TASK(thread, task, num_tasks) \
    for (int task; (task = tw_next_task(thread, num_tasks, __func__)) >= 0;)

#endif
