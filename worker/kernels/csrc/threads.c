/* This file runs a kernel on several threads. threads.h explains phases and tasks.
 *
 * Where torch has an OpenMP runtime, the caller hands us its entry point and the kernels run on
 * torch's own threads, because two pools that both spin would halve each other's speed. Elsewhere a
 * small pool of sleeping threads does the job.
 */
#include "threads.h"

#include <time.h>

#if defined(_WIN32)
#include <windows.h>
typedef volatile LONG atomic_counter;
#define counter_load(counter) InterlockedOr(counter, 0)
#define counter_add(counter, count) InterlockedExchangeAdd(counter, count)
#define counter_replace(counter, seen, value) \
    (InterlockedCompareExchange(counter, value, seen) == (seen))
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
#define counter_add(counter, count) __atomic_fetch_add(counter, count, __ATOMIC_ACQ_REL)
#define counter_replace(counter, seen, value) __sync_bool_compare_and_swap(counter, seen, value)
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

enum {
    SPINS_BEFORE_YIELD = 1000,
    MAX_QUEUES = 128 /* Any further threads share these queues. */
};

/* This counter shares no cache line with the next, nor the pair of lines that x86 fetches. */
typedef struct {
    atomic_counter value;
    char padding[2 * TW_LINE - sizeof(atomic_counter)];
} padded_counter;

/* A team is the threads that run one kernel. Its tasks are numbered straight through all the
 * phases, so no counter is ever reset.
 *
 * Each phase's tasks are dealt out to the queues in equal runs. A queue's counter is the number
 * after the last task that was claimed from it. Its owner is usually the only thread to write it,
 * so claiming a task costs the same with any number of threads. */
typedef struct {
    padded_counter finished_tasks;
    padded_counter joined_threads;
    padded_counter queues[MAX_QUEUES];
    int num_queues;
    tw_thread_body body;
    const void *arg;
    tw_trace *trace;
} thread_team;

struct tw_thread {
    thread_team *team;
    int own_queue;
    int phase_start;      /* This is the number of the current phase's first task. */
    int empty_queues;     /* So many queues, from its own on, have no task left in this phase. */
    int unreported_tasks; /* The team's count of finished tasks lacks so many of this thread's. */
    tw_trace_event *event; /* While a trace is taken, this is the running task's. */
};

/* Returns the time in nanoseconds. */
static int64_t now_ns(void) {
    struct timespec time;
    timespec_get(&time, TIME_UTC);
    return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

/* Records the start of a task, if the trace has room for it. */
static void start_event(tw_thread *thread, int task, const char *function) {
    const tw_trace *trace = thread->team->trace;
    const int index = trace->num_events + thread->phase_start + task;
    if (index < trace->capacity) {
        tw_trace_event event = {.function = function, .task = task, .thread = thread->own_queue};
        event.start_ns = now_ns();
        thread->event = &trace->events[index];
        *thread->event = event;
    }
}

/* Claims the next task of one queue. Returns its index within the phase, or -1 if none is left. */
static int claim_task(const tw_thread *thread, int queue, int num_tasks) {
    thread_team *team = thread->team;
    atomic_counter *counter = &team->queues[queue].value;
    const int first = (int)TW_CEIL_DIV((int64_t)num_tasks * queue, team->num_queues);
    const int end = (int)TW_CEIL_DIV((int64_t)num_tasks * (queue + 1), team->num_queues);
    while (first < end) {
        const int seen = counter_load(counter);
        const int task = TW_MAX(first, seen - thread->phase_start);
        if (task >= end) {
            break;
        }
        if (counter_replace(counter, seen, thread->phase_start + task + 1)) {
            return task;
        }
    }
    return -1;
}

int tw_next_task(tw_thread *thread, int num_tasks, const char *function) {
    thread_team *team = thread->team;
    atomic_counter *finished_tasks = &team->finished_tasks.value;
    const int phase_end = thread->phase_start + num_tasks;
    if (thread->event) {
        thread->event->end_ns = now_ns();
        thread->event = NULL;
    }

    for (; thread->empty_queues < team->num_queues; thread->empty_queues++) {
        const int queue = (thread->own_queue + thread->empty_queues) % team->num_queues;
        const int task = claim_task(thread, queue, num_tasks);
        if (task >= 0) {
            thread->unreported_tasks++;
            if (team->trace) {
                start_event(thread, task, function);
            }
            return task;
        }
        /* All threads contend for this counter, so it is written once for a whole queue. */
        if (thread->unreported_tasks > 0) {
            counter_add(finished_tasks, thread->unreported_tasks);
            thread->unreported_tasks = 0;
        }
        if (counter_load(finished_tasks) >= phase_end) {
            break;
        }
    }

    for (int spins = 0; counter_load(finished_tasks) < phase_end; spins++) {
        if (spins < SPINS_BEFORE_YIELD) {
            pause_cpu();
        } else {
            yield_cpu();
        }
    }
    thread->empty_queues = 0;
    thread->phase_start = phase_end;
    return -1;
}

/* Runs a team's kernel on the calling thread. */
static void join_team(void *address) {
    thread_team *team = address;
    const int index = counter_add(&team->joined_threads.value, 1);
    tw_thread thread = {.team = team, .own_queue = index % team->num_queues};
    team->body(&thread, team->arg);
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
    thread_team team = {
        .num_queues = TW_MAX(1, TW_MIN(MAX_QUEUES, context->threads)),
        .body = body,
        .arg = arg,
        .trace = context->trace,
    };
    if (context->threads <= 1) {
        join_team(&team);
    } else if (context->launch) {
        context->launch(join_team, &team, (unsigned)context->threads, 0);
    } else {
        run_on_pool(&team, context->threads);
    }
    if (team.trace) {
        team.trace->num_events += team.finished_tasks.value;
    }
}
