/* The compiled gather: reads, checks and decodes the chunks of a batch, straight into it.
 *
 * plan.c turns addresses into runs of rows and tasks, decode.c carries those out on some threads,
 * and only module.c knows of Python. take.c copies rows from columns that are decoded already,
 * latest.c finds a signal's samples by their times, and sums.c draws by priorities.
 *
 * Nothing here explains a failure. A column that fails is only marked, and the Python gather then
 * reads it and names the cause.
 */
#ifndef TRAJSTORE_GATHER_H
#define TRAJSTORE_GATHER_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define LARGE_BYTES (INT64_C(6) << 20)
#define MAX_THREADS 8
#define MAX_ROWS INT32_MAX /* Of an array, which may hold a signal's samples. */
#define MAX_CHUNK_BYTES (INT64_C(1) << 30)
#define MAX_FILE_BYTES (INT64_C(1) << 48)
#define CHECKSUM_BYTES 4

/* The functions of libzstd, which are borrowed from the `zstandard` package as it is loaded. */
typedef struct {
    void *(*create_context)(void);
    size_t (*free_context)(void *context);
    void *(*create_dictionary)(const void *data, size_t size);
    size_t (*free_dictionary)(void *dictionary);
    unsigned long long (*declared_size)(const void *frame, size_t size);
    size_t (*decompress)(void *context, void *out, size_t room, const void *frame, size_t size,
                         const void *dictionary);
} Zstd;

extern Zstd zstd;

/* The codecs that this code decodes. `NativeCodec` in codecs.py has the same numbers. */
typedef enum { CODEC_RAW, CODEC_ZSTD, CODEC_ZSTD_DICTIONARY, NUM_CODECS } CodecId;

/* Where the chunks of one array lie. It is used only after `shard_prepare` has accepted it. */
typedef struct {
    const char *path;
    int64_t rows, chunk_rows, row_bytes;
    /* Chunk i begins at `bounds[i]`. Raw chunks have no bounds, and follow on from `start`. */
    const void *bounds;
    int64_t bound_bytes, start;
    CodecId codec;
    const void *dictionary; /* For CODEC_ZSTD_DICTIONARY, and else NULL. */
} Shard;

/* Rows that follow one another both in an array and in the batch. */
typedef struct {
    int64_t array; /* Twice the segment's id, plus 1 for its final values. */
    int64_t place; /* The row of the batch where they begin. */
    int32_t row, count;
    int32_t out;   /* Which of a column's outputs they go to. */
    int32_t shard; /* The number of `array` among the distinct ones. */
} Run;

/* The rows that one output wants. A negative row, ~slot, is a final value. */
typedef struct {
    const int64_t *segments, *rows;
    int64_t count, rows_per_segment;
} Wanted;

/* Some runs of one array, for one thread. */
typedef struct Task {
    const Run *begin, *end;
    size_t first_span; /* The position of its first span in `Gather.fetched`. */
    struct Task *next_postponed;
} Task;

typedef struct {
    Run *runs; /* Sorted by array and row. */
    Task *tasks;
    size_t num_runs, num_tasks, num_arrays;
    int threads;
    bool is_large; /* Whether the batch is more than a core's share of the CPU's caches. */
} Plan;

/* Neighbouring chunks, which are read at once, and the runs that need them. */
typedef struct {
    const Run *begin, *end;
    int64_t first_chunk, end_chunk;
    int64_t offset, size;
} Span;

/* One column of the batch. */
typedef struct {
    int64_t row_bytes;
    uint8_t **outs;
    const Shard **shards; /* One for each distinct array, or NULL if the column is left out. */
    atomic_bool has_failed;
} Column;

typedef struct {
    const uint8_t *data;
    int64_t size;
} Bytes;

typedef struct {
    uint8_t *data;
    size_t size;
} Buffer;

/* A thread's zstd context and buffers. They are reused, since fresh memory costs page faults. */
typedef struct {
    void *context;
    Buffer stored, decoded;
} Workspace;

/* All that the threads of one gather share. */
typedef struct {
    Plan plan;
    Column *columns;
    size_t num_columns;
    const Bytes *fetched; /* The bytes of every span, or NULL to read them from the files. */
    Workspace workspaces[MAX_THREADS];
    atomic_size_t next_task;
    atomic_bool is_stopped;
} Gather;

/* One column of a `Take`. */
typedef struct {
    const uint8_t *source;
    uint8_t *out;
    int64_t row_bytes;
} Copy;

/* A request to copy the same rows out of several decoded columns. */
typedef struct {
    const int64_t *rows;
    const int64_t *out_rows; /* Where each row goes, or NULL to fill the outputs in order. */
    int64_t count, source_rows, out_count, task_rows;
    bool is_large; /* As in `Plan`. */
    Copy *copies;
    size_t num_copies;
    _Atomic int64_t next_place;
    atomic_bool has_failed;
} Take;

typedef union {
    int64_t ticks;
    uint64_t bits; /* For sums, which may wrap around. */
    double seconds;
} Time;

/* Rising times that one window may read. A sample's row is its position plus `shift`. */
typedef struct {
    int64_t window, first, end, shift;
} SampleSpan;

/* A request for the latest sample at or before each origin plus each offset. */
typedef struct {
    const Time *times, *origins, *offsets;
    const SampleSpan *spans;
    int64_t num_times, num_windows, num_offsets, num_spans;
    Time max_age;
    bool is_float;
    const uint8_t *values; /* The samples by row. Without them, `out` gets each row's number. */
    int64_t num_values, row_bytes;
    uint8_t *out; /* This and `present` have an element for each window and offset. */
    bool *present;
} Search;

#define FAN_BITS 4
#define FAN (1 << FAN_BITS)
#define MAX_TOP 4096
#define MAX_DEPTH 12

/* A tree of sums, from the leaves up. Each level has a node for `FAN` nodes of the one before. */
typedef struct {
    double *levels[MAX_DEPTH];
    int depth;
    int64_t num_leaves;
} Sums;

/* sums.c */
bool sums_set(const Sums *tree, const int64_t *slots, const double *weights, int64_t count);
void sums_find(const Sums *tree, double *left, int64_t *slots, int64_t count);

/* latest.c */
bool search_latest(const Search *search);

/* take.c */
bool take_run(Take *take, int threads);

/* threads.c */
void run_on_threads(void *(*work)(void *), void **arguments, int count);

/* crc32c.c */
void crc32c_prepare(void);
bool crc32c_is_intact(const uint8_t *chunk, size_t size);
uint32_t crc32c_extend(uint32_t before, const uint8_t *data, size_t size);

/* plan.c */
typedef enum { PLANNED, OUT_OF_MEMORY, BAD_ADDRESS } PlanResult;

PlanResult plan_make(Plan *plan, const Wanted *wanted, int outs, int64_t row_bytes, int threads);
void plan_free(Plan *plan);
bool plan_next_span(const Task *task, const Shard *shard, Span *span);
bool plan_fits(const Plan *plan, const Shard **shards);
bool shard_prepare(Shard *shard, int64_t bounds_size);

static inline int64_t shard_bound(const Shard *shard, int64_t chunk)
{
    if (shard->bounds == NULL)
        return shard->start + chunk * (shard->chunk_rows * shard->row_bytes + CHECKSUM_BYTES);
    if (shard->bound_bytes == 4)
        return ((const uint32_t *)shard->bounds)[chunk];
    return ((const int64_t *)shard->bounds)[chunk];
}

/* decode.c. The calling thread asks `should_stop` now and then, unless that is NULL. */
void gather_run(Gather *gather, bool (*should_stop)(void *), void *argument);
void workspace_trim(Workspace *workspace);
void workspace_free(Workspace *workspace);

#endif
