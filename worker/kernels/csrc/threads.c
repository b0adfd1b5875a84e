/* This file runs a kernel on several threads. threads.h explains phases and tasks.
 *
 * Where torch has an OpenMP runtime, the caller hands us its entry point and the kernels run on
 * torch's own threads, because two pools that both spin would halve each other's speed. Elsewhere a
 * small pool of sleeping threads does the job.
 */
#include "threads.h"

#if defined(_WIN32)
#include <windows.h>
typedef volatile LONG atomic_counter;
#define counter_load(counter) InterlockedOr(counter, 0)
#define counter_increment(counter) InterlockedIncrement(counter)
#define counter_increment_from(counter, seen) \
    (InterlockedCompareExchange(counter, (seen) + 1, seen) == (seen))
#define pause_cpu() YieldProcessor()
#define yield_cpu() SwitchToThread()
static SRWLOCK pool_mutex = SRWLOCK_INIT;
static CONDITION_VARIABLE pool_changed = CONDITION_VARIABLE_INIT;
#define lock_pool() AcquireSRWLockExclusive(&pool_mutex)
#define unlock_pool() ReleaseSRWLockExclusive(&pool_mutex)
#define await_pool_change() SleepConditionVariableSRW(&pool_changed, &pool_mutex, INFINITE, 0)
#define announce_pool_change() WakeAllConditionVariable(&pool_changed)
#else
#include <pthread.h>
#include <sched.h>
typedef int atomic_counter;
#define counter_load(counter) __atomic_load_n(counter, __ATOMIC_ACQUIRE)
#define counter_increment(counter) __atomic_fetch_add(counter, 1, __ATOMIC_ACQ_REL)
#define counter_increment_from(counter, seen) \
    __sync_bool_compare_and_swap(counter, seen, (seen) + 1)
#if defined(TW_X86)
#define pause_cpu() __builtin_ia32_pause()
#else
#define pause_cpu() ((void)0)
#endif
#define yield_cpu() sched_yield()
static pthread_mutex_t pool_mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t pool_changed = PTHREAD_COND_INITIALIZER;
#define lock_pool() pthread_mutex_lock(&pool_mutex)
#define unlock_pool() pthread_mutex_unlock(&pool_mutex)
#define await_pool_change() pthread_cond_wait(&pool_changed, &pool_mutex)
#define announce_pool_change() pthread_cond_broadcast(&pool_changed)
#endif

enum { SPINS_BEFORE_YIELD = 1000 };

/* A team is the threads that run one kernel. Its tasks are numbered straight through all the
 * phases. The padding keeps the contended counters on a cache line of their own. */
typedef struct {
    tw_thread_body body;
    const void *arg;
    char padding_before[TW_LINE];
    atomic_counter claimed_tasks;
    atomic_counter finished_tasks;
    char padding_after[TW_LINE];
} thread_team;

struct tw_thread {
    thread_team *team;
    int phase_start; /* This is the number of the current phase's first task. */
    bool holds_task;
};

int tw_next_task(tw_thread *thread, int num_tasks) {
    thread_team *team = thread->team;
    int phase_end = thread->phase_start + num_tasks;
    if (thread->holds_task) {
        counter_increment(&team->finished_tasks);
    }

    int task = counter_load(&team->claimed_tasks);
    while (task < phase_end) {
        if (counter_increment_from(&team->claimed_tasks, task)) {
            thread->holds_task = true;
            return task - thread->phase_start;
        }
        task = counter_load(&team->claimed_tasks);
    }

    for (int spins = 0; counter_load(&team->finished_tasks) < phase_end; spins++) {
        if (spins < SPINS_BEFORE_YIELD) {
            pause_cpu();
        } else {
            yield_cpu();
        }
    }
    thread->holds_task = false;
    thread->phase_start = phase_end;
    return -1;
}

/* Runs a team's kernel on the calling thread. */
static void join_team(void *team) {
    tw_thread thread = {.team = team};
    thread.team->body(&thread, thread.team->arg);
}

/* The pool serves one team at a time. pool_mutex guards all of it. */
static struct {
    thread_team *team; /* The team is NULL while the pool is free. */
    int started_threads;
    int vacancies; /* This many more threads may join the team. */
    int working_threads;
} pool;

/* Joins each team that has a vacancy, forever. Every thread of the pool runs this. */
static void serve_teams(void) {
    lock_pool();
    for (;;) {
        while (!pool.vacancies) {
            await_pool_change();
        }
        thread_team *team = pool.team;
        pool.vacancies--;
        pool.working_threads++;
        unlock_pool();

        join_team(team);

        lock_pool();
        pool.working_threads--;
        if (pool.working_threads == 0) {
            announce_pool_change();
        }
    }
}

#if defined(_WIN32)
/* Runs serve_teams, with the signature that CreateThread needs. */
static DWORD WINAPI thread_main(LPVOID unused) {
    serve_teams();
    return unused != NULL;
}

/* Starts a thread of the pool, and returns whether that worked. */
static bool start_thread(void) {
    HANDLE thread = CreateThread(NULL, 0, thread_main, NULL, 0, NULL);
    return thread && CloseHandle(thread);
}
#else
/* Runs serve_teams, with the signature that pthread_create needs. */
static void *thread_main(void *unused) {
    serve_teams();
    return unused;
}

/* Starts a thread of the pool, and returns whether that worked. */
static bool start_thread(void) {
    pthread_t thread;
    return pthread_create(&thread, NULL, thread_main, NULL) == 0 && pthread_detach(thread) == 0;
}
#endif

/* Runs a team on the calling thread and on up to `num_threads - 1` threads of the pool. */
static void run_on_pool(thread_team *team, int num_threads) {
    lock_pool();
    while (pool.team) {
        await_pool_change();
    }
    while (pool.started_threads < num_threads - 1 && start_thread()) {
        pool.started_threads++;
    }
    pool.team = team;
    pool.vacancies = num_threads - 1;
    announce_pool_change();
    unlock_pool();

    join_team(team);

    lock_pool();
    pool.vacancies = 0;
    while (pool.working_threads) {
        await_pool_change();
    }
    pool.team = NULL;
    announce_pool_change();
    unlock_pool();
}

void tw_run_parallel(const tw_context *context, tw_thread_body body, const void *arg) {
    thread_team team = {.body = body, .arg = arg};
    if (context->threads <= 1) {
        join_team(&team);
    } else if (context->launch) {
        context->launch(join_team, &team, (unsigned)context->threads, 0);
    } else {
        run_on_pool(&team, context->threads);
    }
}
