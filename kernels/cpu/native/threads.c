/* Shares a loop among threads. They are OpenMP's where the compiler has it, so that PyTorch and the kernels use one
   pool and never spin against each other. Apple's compiler has none, and there the pool is our own. */

#include <stdatomic.h>
#include <stdlib.h>

#include "kernels.h"

typedef struct {
    _Alignas(128) _Atomic ptrdiff_t next;
    ptrdiff_t end;
} Part;

typedef struct {
    Work *work;
    const void *job;
    Part *parts;
    int threads;
} Loop;

/* A thread works through its own part, and then helps with the others'. So it reads one long stretch of memory, and
   seldom needs a line from another core's cache, which is slow if that is on another chiplet. */
static void take_tasks(Loop *shared, int thread) {
    const Loop loop = *shared;
    for (int turn = 0; turn < loop.threads; turn++) {
        Part *part = loop.parts + (thread + turn) % loop.threads;
        for (ptrdiff_t first; (first = part->next) < part->end;) {
            ptrdiff_t last = first + (part->end - first + 3) / 4;
            if (atomic_compare_exchange_weak(&part->next, &first, last)) loop.work(loop.job, first, last, thread);
        }
    }
}

#ifdef _OPENMP

#include <omp.h>

static void in_threads(Loop *loop) {
#pragma omp parallel num_threads(loop->threads)
    take_tasks(loop, omp_get_thread_num());
}

#else

#include <pthread.h>
#include <sched.h>

/* A helper looks for work so many times before it sleeps. That outlasts the Python between two kernels. */
enum { LOOKS = 1 << 18 };

/* A loop is offered to each helper, and taken back from one that has not woken in time: nobody waits for a sleeper. */
static struct { _Alignas(128) Loop *_Atomic offer; } helpers[MOST_THREADS];
static Loop accepted; /* in place of an offer, while the helper works on it */
static int started = 1; /* thread 0 is the caller */
static _Atomic int sleepers;
static pthread_mutex_t in_use = PTHREAD_MUTEX_INITIALIZER, bell = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t rung = PTHREAD_COND_INITIALIZER;

static Loop *await_offer(int thread) {
    Loop *loop;
    for (int look = 0; look < LOOKS; look++)
        if ((loop = helpers[thread].offer)) return loop;
    pthread_mutex_lock(&bell);
    sleepers++;
    while (!(loop = helpers[thread].offer)) pthread_cond_wait(&rung, &bell);
    sleepers--;
    pthread_mutex_unlock(&bell);
    return loop;
}

static void *help(void *number) {
    for (int thread = (intptr_t)number;;) {
        Loop *loop = await_offer(thread);
        if (!atomic_compare_exchange_strong(&helpers[thread].offer, &loop, &accepted)) continue;
        take_tasks(loop, thread);
        helpers[thread].offer = NULL;
    }
    return NULL;
}

static void in_threads(Loop *loop) {
    if (pthread_mutex_trylock(&in_use)) return take_tasks(loop, 0); /* another of Python's threads has the pool */
    for (pthread_t id; started < loop->threads && !pthread_create(&id, NULL, help, (void *)(intptr_t)started);) started++;
    int count = least(loop->threads, started);
    for (int thread = 1; thread < count; thread++) helpers[thread].offer = loop;
    if (sleepers) pthread_mutex_lock(&bell), pthread_cond_broadcast(&rung), pthread_mutex_unlock(&bell);
    take_tasks(loop, 0);
    for (int thread = 1; thread < count; thread++) {
        Loop *offered = loop;
        if (!atomic_compare_exchange_strong(&helpers[thread].offer, &offered, NULL))
            while (helpers[thread].offer) sched_yield();
    }
    pthread_mutex_unlock(&in_use);
}

#endif

void share(Work *work, const void *job, ptrdiff_t tasks, int threads) {
    if (threads == 1 || tasks <= 1) return work(job, 0, tasks, 0);
    Part parts[threads];
    for (int i = 0; i < threads; i++) atomic_init(&parts[i].next, tasks * i / threads), parts[i].end = tasks * (i + 1) / threads;
    in_threads(&(Loop){work, job, parts, threads});
}

Outcome share_with_scratch(Work *work, const void *job, ptrdiff_t tasks, ptrdiff_t floats, int threads) {
    floats = round_up(floats, 16); /* a cache line */
    WithScratch with = {job, aligned_alloc(64, threads * floats * sizeof(float)), floats};
    if (!with.scratch) return NO_MEMORY;
    share(work, &with, tasks, threads);
    free(with.scratch);
    return DONE;
}
