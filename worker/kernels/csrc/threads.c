/* Running a kernel on several threads.
 *
 * Where torch has an OpenMP runtime, the caller hands us its entry point and the
 * kernels run on torch's own threads: two pools that both spin would halve each
 * other's speed. Elsewhere a small pool of sleeping threads does the job.
 */
#include "internal.h"

#if defined(_WIN32)
#include <windows.h>
typedef volatile LONG counter;
#define load(p) InterlockedOr(p, 0)
#define increment(p) InterlockedIncrement(p)
#define claim(p, seen) (InterlockedCompareExchange(p, (seen) + 1, seen) == (seen))
#define relax() YieldProcessor()
#define yield() SwitchToThread()
static SRWLOCK mutex = SRWLOCK_INIT;
static CONDITION_VARIABLE changed = CONDITION_VARIABLE_INIT;
#define lock() AcquireSRWLockExclusive(&mutex)
#define unlock() ReleaseSRWLockExclusive(&mutex)
#define await_change() SleepConditionVariableSRW(&changed, &mutex, INFINITE, 0)
#define announce_change() WakeAllConditionVariable(&changed)
#else
#include <pthread.h>
#include <sched.h>
typedef int counter;
#define load(p) __atomic_load_n(p, __ATOMIC_ACQUIRE)
#define increment(p) __atomic_fetch_add(p, 1, __ATOMIC_ACQ_REL)
#define claim(p, seen) __sync_bool_compare_and_swap(p, seen, (seen) + 1)
#if defined(TW_X86)
#define relax() __builtin_ia32_pause()
#else
#define relax() ((void)0)
#endif
#define yield() sched_yield()
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
#define lock() pthread_mutex_lock(&mutex)
#define unlock() pthread_mutex_unlock(&mutex)
#define await_change() pthread_cond_wait(&changed, &mutex)
#define announce_change() pthread_cond_broadcast(&changed)
#endif

enum { SPINS_BEFORE_YIELD = 1000 };

/* Tasks are numbered straight through all the phases. */
typedef struct {
    void (*body)(tw_worker *, const void *);
    const void *arg;
    char gap[64]; /* keeps the contended counters on a cache line of their own */
    counter claimed, finished;
    char tail[64];
} team;

struct tw_worker {
    team *team;
    int first; /* number of the current phase's first task */
    int busy;
};

int tw_next(tw_worker *w, int count) {
    team *t = w->team;
    int end = w->first + count;
    if (w->busy) increment(&t->finished);
    for (int task; (task = load(&t->claimed)) < end;) {
        if (claim(&t->claimed, task)) {
            w->busy = 1;
            return task - w->first;
        }
    }
    for (int spins = 0; load(&t->finished) < end; spins++) {
        if (spins < SPINS_BEFORE_YIELD) relax();
        else yield();
    }
    w->busy = 0;
    w->first = end;
    return -1;
}

static void join_team(void *arg) {
    tw_worker w = {arg, 0, 0};
    w.team->body(&w, w.team->arg);
}

static struct {
    team *team; /* NULL while the pool is free */
    int started, vacancies, inside;
} pool;

static void serve(void) {
    lock();
    for (;;) {
        while (!pool.vacancies) await_change();
        team *t = pool.team;
        pool.vacancies--;
        pool.inside++;
        unlock();
        join_team(t);
        lock();
        if (--pool.inside == 0) announce_change();
    }
}

#if defined(_WIN32)
static DWORD WINAPI thread_main(LPVOID unused) {
    serve();
    return unused != NULL;
}

static int start_thread(void) {
    HANDLE thread = CreateThread(NULL, 0, thread_main, NULL, 0, NULL);
    return thread && CloseHandle(thread);
}
#else
static void *thread_main(void *unused) {
    serve();
    return unused;
}

static int start_thread(void) {
    pthread_t thread;
    return !pthread_create(&thread, NULL, thread_main, NULL) && !pthread_detach(thread);
}
#endif

static void run_on_pool(team *t, int threads) {
    lock();
    while (pool.team) await_change();
    while (pool.started < threads - 1 && start_thread()) pool.started++;
    pool.team = t;
    pool.vacancies = threads - 1;
    announce_change();
    unlock();

    join_team(t);

    lock();
    pool.vacancies = 0;
    while (pool.inside) await_change();
    pool.team = NULL;
    announce_change();
    unlock();
}

void tw_parallel(const tw_context *c, void (*body)(tw_worker *, const void *), const void *arg) {
    team t = {body, arg, {0}, 0, 0, {0}};
    if (c->threads <= 1) join_team(&t);
    else if (c->launch) c->launch(join_team, &t, (unsigned)c->threads, 0);
    else run_on_pool(&t, c->threads);
}
