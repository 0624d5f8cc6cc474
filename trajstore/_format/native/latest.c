/* Finds the latest sample at or before each wanted time. `latest.py` has the reference. */
#include <float.h>
#include <math.h>
#include <string.h>

#include "gather.h"

#define PREFETCHED 64
#define INLINE static inline __attribute__((always_inline))

/* A time is a count of ticks, or seconds. `is_float` is a constant wherever these are inlined. */
INLINE bool is_later(Time a, Time b, bool is_float)
{
    return is_float ? a.seconds > b.seconds : a.ticks > b.ticks;
}

/* The first position from `low` to `high` whose time is later than `bound`, or else `high`. */
INLINE int64_t bisect(const Time *times, int64_t low, int64_t high, Time bound, bool is_float)
{
    while (low < high) {
        int64_t middle = low + (high - low) / 2;
        if (is_later(times[middle], bound, is_float))
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

/* As `bisect`, for an answer that is probably close to `low`. */
INLINE int64_t gallop(const Time *times, int64_t low, int64_t high, Time bound, bool is_float)
{
    for (int64_t step = 1; step <= high - low; low += step, step *= 2)
        if (is_later(times[low + step - 1], bound, is_float))
            return bisect(times, low, low + step - 1, bound, is_float);
    return bisect(times, low, high, bound, is_float);
}

/* Most samples are a few numbers, for which a call of `memcpy` would cost more than the copy. */
INLINE void copy_sample(uint8_t *to, const uint8_t *from, int64_t size)
{
    if (size >= 16 && size <= 32) {
        memcpy(to, from, 16);
        memcpy(to + size - 16, from + size - 16, 16);
    } else if (size >= 4 && size <= 8) {
        memcpy(to, from, 4);
        memcpy(to + size - 4, from + size - 4, 4);
    } else {
        memcpy(to, from, (size_t)size);
    }
}

/* Each step of the search waits for the one before, so a copy between them is almost free. */
INLINE void search_span(const Search *search, const SampleSpan *span, bool is_float)
{
    const Time *times = search->times, *offsets = search->offsets;
    const Time origin = search->origins[span->window], max_age = search->max_age;
    const int64_t count = search->num_offsets, first = span->first, end = span->end;
    const int64_t shift = span->shift, size = search->row_bytes;
    const uint8_t *values = search->values;
    uint8_t *out = search->out + span->window * count * size;
    int64_t after = end;
    bool *present = search->present + span->window * count;
    for (int64_t k = 0; k < count; k++) {
        if (end - after > PREFETCHED)
            __builtin_prefetch(times + after + PREFETCHED);
        Time wanted, bound;
        if (is_float) {
            double offset = offsets[k].seconds, size = fabs(origin.seconds) + fabs(offset);
            wanted.seconds = origin.seconds + offset;
            bound.seconds = wanted.seconds + (offset != 0 ? DBL_EPSILON * size : 0);
        } else {
            bound.bits = wanted.bits = origin.bits + offsets[k].bits;
        }
        if (after > first && is_later(times[after - 1], bound, is_float))
            after = bisect(times, first, after - 1, bound, is_float);
        else if (end - after > 2 && is_later(times[after + 2], bound, is_float))
            /* Jitter makes it 0, 1 or 2 samples on, at random, so a branch would be slow. */
            after += 2 - is_later(times[after], bound, is_float) -
                     is_later(times[after + 1], bound, is_float);
        else
            after = gallop(times, after, end, bound, is_float);
        if (after == first)
            continue;
        Time found = times[after - 1];
        bool is_fresh = is_float ? wanted.seconds - found.seconds <= max_age.seconds
                                 : wanted.bits - found.bits <= max_age.bits;
        present[k] = is_fresh;
        int64_t row = (int64_t)((uint64_t)after - 1 + (uint64_t)shift);
        if (values) {
            __builtin_prefetch(values + (row + PREFETCHED) * size);
            copy_sample(out + k * size, values + row * size, size);
        } else {
            memcpy(out + k * sizeof row, &row, sizeof row);
        }
    }
}

static void zero_absent(const Search *search)
{
    const bool *present = search->present;
    const bool *end = present + search->num_windows * search->num_offsets;
    for (const bool *at = present; (at = memchr(at, false, (size_t)(end - at))); at++)
        memset(search->out + (at - present) * search->row_bytes, 0, (size_t)search->row_bytes);
}

/* False if a span lies outside the times, the values or the windows. */
bool search_latest(const Search *search)
{
    for (const SampleSpan *span = search->spans; span < search->spans + search->num_spans; span++) {
        if (span->window < 0 || span->window >= search->num_windows || span->first < 0 ||
            span->first > span->end || span->end > search->num_times)
            return false;
        if (search->values &&
            (span->shift < -span->first || span->shift > search->num_values - span->end))
            return false;
        if (search->is_float)
            search_span(search, span, true);
        else
            search_span(search, span, false);
    }
    zero_absent(search);
    return true;
}
