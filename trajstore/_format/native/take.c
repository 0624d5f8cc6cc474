/* Copies rows out of columns that are decoded already: NumPy's `take`, for several at once. */
#include <string.h>

#include "gather.h"
#include "stream.h"

#define TASK_BYTES (INT64_C(128) << 10)
#define THREAD_BYTES (INT64_C(1) << 20)
#define RUNS_AHEAD 16
#define STREAMED_RUN_BYTES 4096

/* Rows that are consecutive both in the sources and in the outputs. */
typedef struct {
    int64_t from, to, length;
} Stretch;

static int64_t out_row(const Take *take, int64_t place)
{
    return take->out_rows ? take->out_rows[place] : place;
}

/* Copies a few runs from `place` on, and returns the place after them. All are prefetched before
 * any is copied, so that the waits for memory overlap. */
static int64_t copy_runs(Take *take, int64_t place, int64_t end)
{
    Stretch runs[RUNS_AHEAD];
    int count = 0;
    while (count < RUNS_AHEAD && place < end) {
        Stretch run = {take->rows[place], out_row(take, place), 1};
        if (run.from < 0 || run.from >= take->source_rows || run.to < 0 ||
            run.to >= take->out_count) {
            atomic_store(&take->has_failed, true);
            return end;
        }
        int64_t most = end - place;
        if (most > take->source_rows - run.from)
            most = take->source_rows - run.from;
        if (most > take->out_count - run.to)
            most = take->out_count - run.to;
        while (run.length < most && take->rows[place + run.length] == run.from + run.length &&
               out_row(take, place + run.length) == run.to + run.length)
            run.length++;
        for (size_t i = 0; i < take->num_copies; i++)
            __builtin_prefetch(take->copies[i].source + run.from * take->copies[i].row_bytes);
        runs[count++] = run;
        place += run.length;
    }
    for (const Copy *copy = take->copies; copy < take->copies + take->num_copies; copy++)
        for (const Stretch *run = runs; run < runs + count; run++) {
            uint8_t *to = copy->out + run->to * copy->row_bytes;
            const uint8_t *from = copy->source + run->from * copy->row_bytes;
            int64_t size = run->length * copy->row_bytes;
            if (take->is_large && size >= STREAMED_RUN_BYTES)
                stream_copy(to, from, size);
            else
                memcpy(to, from, size);
        }
    return place;
}

static void *work(void *argument)
{
    Take *take = argument;
    int64_t place;
    while ((place = atomic_fetch_add(&take->next_place, take->task_rows)) < take->count) {
        int64_t end = take->count - place < take->task_rows ? take->count : place + take->task_rows;
        while (place < end)
            place = copy_runs(take, place, end);
    }
    stream_finish();
    return NULL;
}

/* False if a row lies outside the sources or the outputs. */
bool take_run(Take *take, int threads)
{
    int64_t row_bytes = 0;
    for (size_t i = 0; i < take->num_copies; i++)
        row_bytes += take->copies[i].row_bytes;
    take->task_rows = TASK_BYTES / row_bytes + 1;
    take->is_large = take->out_count > LARGE_BYTES / row_bytes;
    void *arguments[MAX_THREADS] = {take};
    int count = 1;
    while (count < threads && count < MAX_THREADS && count * THREAD_BYTES < take->count * row_bytes)
        arguments[count++] = take;
    run_on_threads(work, arguments, count);
    return !atomic_load(&take->has_failed);
}
