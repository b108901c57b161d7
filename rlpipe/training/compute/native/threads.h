/* Running a few tasks side by side. The caller takes back each task that its worker has not begun,
 * so on a busy machine it does not wait for a thread that has no core, as OpenMP would.
 */
#pragma once
#include <math.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <time.h>

enum { MOST_THREADS = 64 };
enum { IDLE, OFFERED, TAKEN };

/* Waking a thread takes longer than a small task, so it stays awake between an update's tasks. */
static const double AWAKE_SECONDS = 2e-3;
/* A core that is given to another program is gone for milliseconds, so a short wait keeps it. */
static const double PATIENT_SECONDS = 3e-4;

/* A worker that loses its core holds the caller up, who then goes on alone this many times as long. */
static const double ALONE_FOR = 10;

typedef void Task(const void *work, int64_t number);

static struct Worker {
    _Alignas(64) atomic_int state;
    atomic_int asleep;
    pthread_mutex_t lock;
    pthread_cond_t woken;
    Task *task;
    const void *work;
} workers[MOST_THREADS]; /* the first stands for the caller */

static int64_t started = 1;
static atomic_flag in_use = ATOMIC_FLAG_INIT;
static _Atomic double alone_until;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

static void wait_for(struct Worker *worker, int state, double most_seconds) {
    double began = now(), waited = 0;
    for (; worker->state != state && waited < most_seconds; waited = now() - began)
        if (waited > PATIENT_SECONDS) sched_yield();
}

static int take_offer(struct Worker *worker, int next) {
    int offered = OFFERED;
    return atomic_compare_exchange_strong(&worker->state, &offered, next);
}

static void *serve(void *argument) {
    struct Worker *worker = argument;
    for (;;) {
        wait_for(worker, OFFERED, AWAKE_SECONDS);
        if (worker->state != OFFERED) {
            pthread_mutex_lock(&worker->lock);
            worker->asleep = 1;
            if (worker->state != OFFERED) pthread_cond_wait(&worker->woken, &worker->lock);
            worker->asleep = 0;
            pthread_mutex_unlock(&worker->lock);
        }
        if (take_offer(worker, TAKEN)) {
            worker->task(worker->work, worker - workers);
            worker->state = IDLE;
        }
    }
    return 0;
}

/* Signals are left to the program's own threads. */
static int start(struct Worker *worker) {
    sigset_t all, before;
    pthread_t thread;
    worker->state = IDLE;
    worker->asleep = 0;
    pthread_mutex_init(&worker->lock, 0);
    pthread_cond_init(&worker->woken, 0);
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int failed = pthread_create(&thread, 0, serve, worker);
    pthread_sigmask(SIG_SETMASK, &before, 0);
    return !failed;
}

static void forget_workers(void) { started = 1, atomic_flag_clear(&in_use); }

__attribute__((constructor)) static void mind_forks(void) { pthread_atfork(0, 0, forget_workers); }

/* How many tasks it is worth cutting the next work into. */
static int64_t threads_now(int64_t wanted) { return wanted > 1 && now() < alone_until ? 1 : wanted; }

/* Calls `task` with each number below `count`. */
static void in_parallel(Task *task, const void *work, int64_t count) {
    int64_t shared = 1;
    int owner = threads_now(count) > 1 && !atomic_flag_test_and_set(&in_use);
    for (; owner && shared < count && shared < MOST_THREADS; shared++) {
        struct Worker *worker = workers + shared;
        if (shared == started && !start(worker)) break;
        started += shared == started;
        worker->task = task, worker->work = work, worker->state = OFFERED;
        if (atomic_exchange(&worker->asleep, 0)) {
            pthread_mutex_lock(&worker->lock);
            pthread_mutex_unlock(&worker->lock);
            pthread_cond_signal(&worker->woken);
        }
    }
    double began = now();
    for (int64_t i = 0; i < count; i++)
        if (i == 0 || i >= shared || take_offer(workers + i, IDLE)) task(work, i);
    double done = now();
    for (int64_t i = 1; i < shared; i++) wait_for(workers + i, IDLE, INFINITY);
    double lost = now() - done - (done - began);
    if (owner && lost > PATIENT_SECONDS) alone_until = now() + ALONE_FOR * fmin(lost, 0.1);
    if (owner) atomic_flag_clear(&in_use);
}
