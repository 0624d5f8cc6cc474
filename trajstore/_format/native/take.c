/* Copies rows out of columns that are decoded already: NumPy's `take`, for several at once. */
#include <string.h>

#include "gather.h"

#define TASK_BYTES (INT64_C(128) << 10)
#define THREAD_BYTES (INT64_C(1) << 20)
#define RUNS_AHEAD 16

/* Copies a few runs of consecutive rows from `place` on, and returns the place after them. All are
 * prefetched before any is copied, so that the waits for memory overlap. */
static int64_t copy_runs(Take *take, int64_t place, int64_t end)
{
    int64_t places[RUNS_AHEAD + 1] = {place}, rows[RUNS_AHEAD];
    int runs = 0;
    for (; runs < RUNS_AHEAD && place < end; places[++runs] = place) {
        int64_t row = rows[runs] = take->rows[place++];
        if (row < 0 || row >= take->source_rows) {
            atomic_store(&take->has_failed, true);
            return end;
        }
        for (int64_t next = row + 1; place < end && take->rows[place] == next; next++, place++)
            if (next == take->source_rows)
                break;
        for (size_t i = 0; i < take->num_copies; i++)
            __builtin_prefetch(take->copies[i].source + row * take->copies[i].row_bytes);
    }
    for (const Copy *copy = take->copies; copy < take->copies + take->num_copies; copy++)
        for (int run = 0; run < runs; run++)
            memcpy(copy->out + places[run] * copy->row_bytes,
                   copy->source + rows[run] * copy->row_bytes,
                   (places[run + 1] - places[run]) * copy->row_bytes);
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
    return NULL;
}

/* False if a row lies outside the sources. */
bool take_run(Take *take, int threads)
{
    int64_t row_bytes = 0;
    for (size_t i = 0; i < take->num_copies; i++)
        row_bytes += take->copies[i].row_bytes;
    take->task_rows = TASK_BYTES / row_bytes + 1;
    void *arguments[MAX_THREADS] = {take};
    int count = 1;
    while (count < threads && count < MAX_THREADS && count * THREAD_BYTES < take->count * row_bytes)
        arguments[count++] = take;
    run_on_threads(work, arguments, count);
    return !atomic_load(&take->has_failed);
}
