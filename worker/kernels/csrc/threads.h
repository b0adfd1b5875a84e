/* This header declares how a team of threads shares the work of a kernel.
 *
 * The work is a series of phases, and a phase is a number of independent tasks. Every thread runs
 * the same code, with one TW_FOR_EACH_TASK loop for each phase, and leaves a loop only when all its
 * tasks are done. A phase waits for tasks and not for threads, so it completes with any number of
 * threads.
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
 * are done, moves this thread to the next phase, and returns -1. */
int tw_next_task(tw_thread *thread, int num_tasks);

/* This loop is one phase. It runs its body for each task that this thread claims. */
#define TW_FOR_EACH_TASK(thread, task, num_tasks) \
    for (int task; (task = tw_next_task(thread, num_tasks)) >= 0;)

/* This loop is one phase that runs its body once for each row. A task is a group of rows. */
#define TW_FOR_EACH_ROW(thread, row, num_rows)                                \
    TW_FOR_EACH_TASK(thread, row_group_, TW_CEIL_DIV(num_rows, TW_ROW_GROUP)) \
        for (int row = row_group_ * TW_ROW_GROUP;                             \
             row < TW_MIN(num_rows, (row_group_ + 1) * TW_ROW_GROUP); row++)

#endif
