#define _POSIX_C_SOURCE 200809L
#define _FILE_OFFSET_BITS 64
#include "ring.h"

#include <string.h>
#include <unistd.h>

#include "gather.h"

#define WAYS 16
#define PART_BYTES (256 << 10) /* A part is checked while it is still in the CPU's cache. */

typedef struct {
    uint8_t key[RING_KEY_BYTES];
    int64_t position;
    uint32_t size, checksum;
} Entry;

static bool read_value(const Ring *ring, const Entry *entry, uint8_t *out)
{
    int64_t offset = ring->ring_at + entry->position % ring->capacity;
    uint32_t checksum = crc32c_extend(0, entry->key, RING_KEY_BYTES);
    for (int64_t done = 0; done < entry->size;) {
        int64_t left = entry->size - done;
        ssize_t got = pread(ring->file, out + done, left < PART_BYTES ? left : PART_BYTES,
                            offset + done);
        if (got <= 0)
            return false;
        checksum = crc32c_extend(checksum, out + done, got);
        done += got;
    }
    return checksum == entry->checksum;
}

bool ring_read(const Ring *ring, const uint8_t *key, int64_t set_at, uint8_t *out, int64_t size)
{
    Entry set[WAYS];
    ssize_t count = pread(ring->file, set, sizeof set, set_at) / (ssize_t)sizeof(Entry);
    for (ssize_t way = 0; way < count; way++) {
        const Entry *entry = &set[way];
        if (memcmp(entry->key, key, RING_KEY_BYTES) != 0)
            continue;
        bool is_held = entry->position >= 0 && entry->position < ring->head &&
                       entry->position >= ring->head - ring->capacity;
        return is_held && entry->size == size && read_value(ring, entry, out);
    }
    return false;
}
