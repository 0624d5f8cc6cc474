/* Copying past the CPU's caches, for a batch that would not stay in them anyway.
 *
 * An ordinary store first reads the memory that it is about to replace. These do not.
 */
#ifndef TRAJSTORE_STREAM_H
#define TRAJSTORE_STREAM_H

#include <stdint.h>
#include <string.h>

#ifdef __SSE2__
#include <emmintrin.h>
#define CAN_STREAM 1
#define LINE_BYTES 64

static inline void stream_copy(uint8_t *to, const uint8_t *from, size_t size)
{
    size_t done = -(uintptr_t)to % LINE_BYTES; /* Up to the first whole line. */
    done = done < size ? done : size;
    memcpy(to, from, done);
    for (size_t end = done + (size - done) / LINE_BYTES * LINE_BYTES; done < end; done += 16)
        _mm_stream_si128((__m128i *)(to + done), _mm_loadu_si128((const __m128i *)(from + done)));
    memcpy(to + done, from + done, size - done);
}

/* Other threads see what was streamed only after this. */
static inline void stream_finish(void) { _mm_sfence(); }
#else
#define CAN_STREAM 0
#define stream_copy memcpy
static inline void stream_finish(void) {}
#endif

#endif
