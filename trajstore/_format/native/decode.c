/* Carries out a plan: reads each span, checks its chunks, and decodes them into the batch.
 *
 * Files are read, never mapped, so one that is cut short gives a short read and no signal. No
 * file stays open after the call.
 */
#define _GNU_SOURCE
#define _FILE_OFFSET_BITS 64
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

#include "gather.h"
#include "stream.h"

#define KEPT_BYTES (4 << 20)
#define STREAMED_ROW_BYTES 2048
#define STREAMED_CHUNK_BYTES (1 << 20)
#define CHECK_SECONDS 0.05

Zstd zstd;

typedef struct {
    Gather *gather;
    Workspace *workspace;
    int file;
    const char *path; /* The path of `file`. */
    bool (*should_stop)(void *);
    void *argument;
    double next_check;
} Worker;

typedef enum { DONE, FAILED, ON_DISK } Outcome;

static uint8_t *reserve(Buffer *buffer, int64_t size)
{
    if (buffer->size < (size_t)size) {
        free(buffer->data);
        buffer->data = malloc(size);
        buffer->size = buffer->data ? size : 0;
    }
    return buffer->data;
}

static void release(Buffer *buffer)
{
    free(buffer->data);
    *buffer = (Buffer){0};
}

void workspace_trim(Workspace *workspace)
{
    if (workspace->stored.size > KEPT_BYTES)
        release(&workspace->stored);
    if (workspace->decoded.size > KEPT_BYTES)
        release(&workspace->decoded);
}

void workspace_free(Workspace *workspace)
{
    release(&workspace->stored);
    release(&workspace->decoded);
    if (workspace->context)
        zstd.free_context(workspace->context);
}

/* Reading. */

static int open_file_of(Worker *worker, const Shard *shard)
{
    if (worker->file < 0 || strcmp(worker->path, shard->path) != 0) {
        if (worker->file >= 0)
            close(worker->file);
        worker->file = open(shard->path, O_RDONLY | O_CLOEXEC);
        worker->path = shard->path;
    }
    return worker->file;
}

/* Without `may_wait`, gives ON_DISK if the system says that the span is not in the page cache. */
static Outcome read_span(int file, const Span *span, uint8_t *into, bool may_wait)
{
#ifdef RWF_NOWAIT
    if (!may_wait) {
        struct iovec whole = {into, span->size};
        ssize_t count = preadv2(file, &whole, 1, span->offset, RWF_NOWAIT);
        if (count >= 0 || errno == EAGAIN)
            return count == span->size ? DONE : ON_DISK;
    }
#endif
    (void)may_wait;
    for (int64_t done = 0; done < span->size;) {
        ssize_t count = pread(file, into + done, span->size - done, span->offset + done);
        if (count == 0 || (count < 0 && errno != EINTR))
            return FAILED;
        done += count > 0 ? count : 0;
    }
    return DONE;
}

/* Asks the system to read ahead all of a task's spans, so that the disk has many reads at once. */
static void prefetch_task(Worker *worker, const Task *task)
{
#ifdef POSIX_FADV_WILLNEED
    for (size_t i = 0; i < worker->gather->num_columns; i++) {
        const Shard **shards = worker->gather->columns[i].shards;
        for (Span span = {0}; shards && plan_next_span(task, shards[task->begin->shard], &span);)
            posix_fadvise(worker->file, span.offset, span.size, POSIX_FADV_WILLNEED);
    }
#endif
    (void)worker, (void)task;
}

/* Decoding. */

static uint8_t *output_row(const Column *column, const Run *run, int64_t row)
{
    return column->outs[run->out] + (run->place + row - run->row) * column->row_bytes;
}

/* The rows of a chunk, or NULL. A compressed chunk is decoded into `target`, if that is given. */
static const uint8_t *decode_chunk(Workspace *workspace, const Shard *shard, const uint8_t *chunk,
                                   int64_t size, uint8_t *target)
{
    if (!crc32c_is_intact(chunk, size))
        return NULL;
    if (shard->codec == CODEC_RAW)
        return chunk;
    size_t frame_size = size - CHECKSUM_BYTES, expected = shard->chunk_rows * shard->row_bytes;
    if (workspace->context == NULL)
        workspace->context = zstd.create_context();
    if (target == NULL)
        target = reserve(&workspace->decoded, expected);
    if (!workspace->context || !target || zstd.declared_size(chunk, frame_size) != expected)
        return NULL;
    size_t decoded = zstd.decompress(workspace->context, target, expected, chunk, frame_size,
                                     shard->dictionary);
    return decoded == expected ? target : NULL;
}

/* Each chunk is decoded once: into a run that wants all of it, or else into a buffer that stays in
 * the CPU's cache. From there, every other run takes its part. For a large batch, it is faster
 * to decode all into that buffer, since the decoder stalls on memory that is in no cache. */
static bool decode_span(Worker *worker, const Column *column, const Shard *shard,
                        const Span *span, const uint8_t *stored)
{
    bool streams = CAN_STREAM && worker->gather->plan.is_large &&
                   shard->row_bytes >= STREAMED_ROW_BYTES &&
                   shard->row_bytes * shard->chunk_rows <= STREAMED_CHUNK_BYTES;
    const Run *begin = span->begin, *end = span->begin; /* The runs that may need the chunk. */
    for (int64_t chunk = span->first_chunk; chunk < span->end_chunk; chunk++) {
        int64_t first_row = chunk * shard->chunk_rows, end_row = first_row + shard->chunk_rows;
        while (end < span->end && end->row < end_row)
            end++;
        while (begin < end && begin->row + begin->count <= first_row)
            begin++;

        uint8_t *target = NULL;
        for (const Run *run = begin; run < end && target == NULL && !streams; run++)
            if (run->row <= first_row && end_row <= run->row + run->count)
                target = output_row(column, run, first_row);
        int64_t size = shard_bound(shard, chunk + 1) - shard_bound(shard, chunk);
        const uint8_t *rows = decode_chunk(worker->workspace, shard, stored, size, target);
        if (rows == NULL)
            return false;
        stored += size;

        for (const Run *run = begin; run < end; run++) {
            int64_t from = run->row > first_row ? run->row : first_row;
            int64_t to = run->row + run->count < end_row ? run->row + run->count : end_row;
            if (from >= to)
                continue;
            const uint8_t *part = rows + (from - first_row) * shard->row_bytes;
            uint8_t *place = output_row(column, run, from);
            if (streams)
                stream_copy(place, part, (to - from) * shard->row_bytes);
            else if (place != part)
                memcpy(place, part, (to - from) * shard->row_bytes);
        }
    }
    return true;
}

/* Tasks and threads. */

static Outcome gather_span(Worker *worker, const Task *task, const Column *column, const Span *span,
                           size_t number, bool may_wait)
{
    const Shard *shard = column->shards[task->begin->shard];
    const uint8_t *stored;
    if (worker->gather->fetched) {
        Bytes fetched = worker->gather->fetched[number];
        if (fetched.size != span->size)
            return FAILED;
        stored = fetched.data;
    } else {
        int file = open_file_of(worker, shard);
        uint8_t *buffer = reserve(&worker->workspace->stored, span->size);
        Outcome outcome = file >= 0 && buffer ? read_span(file, span, buffer, may_wait) : FAILED;
        if (outcome != DONE)
            return outcome;
        stored = buffer;
    }
    return decode_span(worker, column, shard, span, stored) ? DONE : FAILED;
}

/* False if the task would have to wait for the disk, and `may_wait` is false. */
static bool run_task(Worker *worker, const Task *task, bool may_wait)
{
    size_t number = task->first_span;
    for (size_t i = 0; i < worker->gather->num_columns; i++) {
        Column *column = &worker->gather->columns[i];
        if (column->shards == NULL)
            continue;
        for (Span span = {0}; plan_next_span(task, column->shards[task->begin->shard], &span);) {
            Outcome outcome = gather_span(worker, task, column, &span, number++, may_wait);
            if (outcome == ON_DISK)
                return false;
            if (outcome == FAILED)
                atomic_store(&column->has_failed, true);
        }
    }
    return true;
}

static double seconds_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

static bool may_continue(Worker *worker)
{
    if (atomic_load(&worker->gather->is_stopped))
        return false;
    if (worker->should_stop == NULL || seconds_now() < worker->next_check)
        return true;
    bool is_stopped = worker->should_stop(worker->argument);
    atomic_store(&worker->gather->is_stopped, is_stopped);
    worker->next_check = seconds_now() + CHECK_SECONDS;
    return !is_stopped;
}

/* One thread's loop. Tasks whose bytes are in memory go first, while the disk reads the others. */
static void *work(void *argument)
{
    Worker *worker = argument;
    Plan *plan = &worker->gather->plan;
    Task *postponed = NULL, **last = &postponed;
    while (may_continue(worker)) {
        size_t number = atomic_fetch_add(&worker->gather->next_task, 1);
        if (number >= plan->num_tasks)
            break;
        Task *task = &plan->tasks[number];
        if (!run_task(worker, task, false)) {
            prefetch_task(worker, task);
            *last = task;
            last = &task->next_postponed;
        }
    }
    for (Task *task = postponed; task && may_continue(worker); task = task->next_postponed)
        run_task(worker, task, true);
    stream_finish();
    if (worker->file >= 0)
        close(worker->file);
    return NULL;
}

void gather_run(Gather *gather, bool (*should_stop)(void *), void *argument)
{
    Worker workers[MAX_THREADS];
    void *arguments[MAX_THREADS];
    for (int i = 0; i < MAX_THREADS; i++) {
        workers[i] = (Worker){.gather = gather, .workspace = &gather->workspaces[i], .file = -1};
        arguments[i] = &workers[i];
    }
    workers[0].should_stop = should_stop;
    workers[0].argument = argument;
    workers[0].next_check = seconds_now() + CHECK_SECONDS;
    run_on_threads(work, arguments, gather->plan.threads);
}
