/* Which chunks a batch needs, and how threads share them. Pure arithmetic. */
#include <stdlib.h>

#include "gather.h"

#define RUN_BYTES (INT64_C(4) << 20)      /* Longer runs are cut, so that threads can share them. */
#define TASK_BYTES (INT64_C(256) << 10)   /* About what a thread takes on at once. */
#define THREAD_BYTES (INT64_C(256) << 10) /* Less work than this does not pay for a thread. */

static int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }

static bool add_run(Plan *plan, size_t *capacity, Run run)
{
    if (plan->num_runs == *capacity) {
        *capacity = 2 * *capacity + 256;
        Run *grown = realloc(plan->runs, *capacity * sizeof(Run));
        if (grown == NULL)
            return false;
        plan->runs = grown;
    }
    plan->runs[plan->num_runs++] = run;
    return true;
}

/* Runs are cut at multiples of `max_rows`, a power of two. So the runs of a column and of its next
 * values are cut alike, and the chunks that they share go to one task. */
static PlanResult find_runs(Plan *plan, const Wanted *wanted, int outs, int64_t max_rows)
{
    size_t capacity = 0;
    for (int out = 0; out < outs; out++) {
        const int64_t *segments = wanted[out].segments, *rows = wanted[out].rows;
        int64_t last_array = -1, next_row = -1;
        for (int64_t place = 0; place < wanted[out].count; segments++) {
            if (*segments < 0 || *segments > INT64_MAX / 2)
                return BAD_ADDRESS;
            for (int64_t end = place + wanted[out].rows_per_segment; place < end; place++) {
                bool is_final = rows[place] < 0;
                int64_t array = 2 * *segments + is_final;
                int64_t row = is_final ? ~rows[place] : rows[place];
                if (row >= MAX_ROWS)
                    return BAD_ADDRESS;
                if (array == last_array && row == next_row && (row & (max_rows - 1)) != 0)
                    plan->runs[plan->num_runs - 1].count++;
                else if (!add_run(plan, &capacity, (Run){array, place, (int32_t)row, 1, out, 0}))
                    return OUT_OF_MEMORY;
                last_array = array;
                next_row = row + 1;
            }
        }
    }
    return PLANNED;
}

static int compare_runs(const void *first, const void *second)
{
    const Run *a = first, *b = second;
    if (a->array != b->array)
        return a->array < b->array ? -1 : 1;
    return a->row - b->row;
}

/* A task ends where its array does, or once it is large enough and the next run shares no row. */
static void find_tasks(Plan *plan, int64_t task_rows)
{
    int64_t rows = 0, reach = 0;
    for (Run *run = plan->runs; run < plan->runs + plan->num_runs; run++) {
        bool is_new_array = run == plan->runs || run->array != run[-1].array;
        bool is_full = rows >= task_rows && (run->row >= reach || rows >= 64 * task_rows);
        if (is_new_array || is_full) {
            plan->tasks[plan->num_tasks++] = (Task){.begin = run};
            rows = reach = 0;
        }
        plan->num_arrays += is_new_array;
        plan->tasks[plan->num_tasks - 1].end = run + 1;
        run->shard = (int32_t)plan->num_arrays - 1;
        rows += run->count;
        reach = larger(reach, run->row + run->count);
    }
}

/* `row_bytes` is what all columns together take for a row. */
PlanResult plan_make(Plan *plan, const Wanted *wanted, int outs, int64_t row_bytes, int threads)
{
    int64_t max_rows = 1;
    while (2 * max_rows * row_bytes <= RUN_BYTES)
        max_rows *= 2;
    PlanResult result = find_runs(plan, wanted, outs, max_rows);
    if (result != PLANNED || plan->num_runs == 0)
        return result;
    qsort(plan->runs, plan->num_runs, sizeof(Run), compare_runs);
    plan->tasks = malloc(plan->num_runs * sizeof(Task));
    if (plan->tasks == NULL)
        return OUT_OF_MEMORY;
    find_tasks(plan, larger(1, TASK_BYTES / row_bytes));

    plan->is_large = wanted[0].count > LARGE_BYTES / row_bytes;
    int64_t useful_threads = wanted[0].count / larger(1, THREAD_BYTES / row_bytes) + 1;
    plan->threads = 1;
    while (plan->threads < threads && plan->threads < MAX_THREADS &&
           plan->threads < useful_threads && (size_t)plan->threads < plan->num_tasks)
        plan->threads++;
    return PLANNED;
}

void plan_free(Plan *plan)
{
    free(plan->runs);
    free(plan->tasks);
}

/* Advances `span`, which starts out zeroed, to the next span of a task. False after the last. */
bool plan_next_span(const Task *task, const Shard *shard, Span *span)
{
    const Run *run = span->end ? span->end : task->begin;
    if (run == task->end)
        return false;
    uint32_t chunk_rows = (uint32_t)shard->chunk_rows;
    span->begin = run;
    span->first_chunk = span->end_chunk = (uint32_t)run->row / chunk_rows;
    for (; run < task->end && run->row < (span->end_chunk + 1) * chunk_rows; run++) {
        uint32_t last_row = (uint32_t)(run->row + run->count - 1);
        span->end_chunk = larger(span->end_chunk, last_row / chunk_rows + 1);
    }
    span->end = run;
    span->offset = shard_bound(shard, span->first_chunk);
    span->size = shard_bound(shard, span->end_chunk) - span->offset;
    return true;
}

/* Whether every run lies within its array. */
bool plan_fits(const Plan *plan, const Shard **shards)
{
    for (const Run *run = plan->runs; run < plan->runs + plan->num_runs; run++)
        if (run->row + run->count > shards[run->shard]->rows)
            return false;
    return true;
}

/* Sets `bound_bytes` from the size of the bounds, and says whether the shard is sound: it has what
 * its codec needs, no sum or product of its numbers can overflow, and its chunks have sizes that an
 * encoder could have given them. That bounds the memory that a file can make us take. */
bool shard_prepare(Shard *shard, int64_t bounds_size)
{
    if (shard->rows < 1 || shard->rows > MAX_ROWS || shard->row_bytes < 1 ||
        shard->chunk_rows < 1 || shard->chunk_rows > MAX_CHUNK_BYTES / shard->row_bytes)
        return false;
    if ((shard->codec == CODEC_ZSTD_DICTIONARY) != (shard->dictionary != NULL))
        return false;
    if (shard->codec == CODEC_RAW)
        return shard->bounds == NULL && shard->start >= 0 && shard->start < MAX_FILE_BYTES;

    int64_t chunks = (shard->rows + shard->chunk_rows - 1) / shard->chunk_rows;
    int64_t chunk_bytes = shard->chunk_rows * shard->row_bytes;
    if (bounds_size != 4 * (chunks + 1) && bounds_size != 8 * (chunks + 1))
        return false;
    shard->bound_bytes = bounds_size / (chunks + 1);
    for (int64_t chunk = 0; chunk <= chunks; chunk++) {
        int64_t bound = shard_bound(shard, chunk);
        if (bound < 0 || bound >= MAX_FILE_BYTES)
            return false;
        int64_t size = chunk ? bound - shard_bound(shard, chunk - 1) : CHECKSUM_BYTES + 1;
        if (size <= CHECKSUM_BYTES || size > chunk_bytes + chunk_bytes / 128 + 1024)
            return false;
    }
    return true;
}
