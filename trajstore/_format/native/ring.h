/* Reads values from a cache file. `_storage/ring.py` describes the file, and writes it. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

#define RING_KEY_BYTES 16

typedef struct {
    int file;
    int64_t ring_at, capacity, head;
} Ring;

/* Whether the file has an intact value of `size` bytes for `key`. `out` may change either way. */
bool ring_read(const Ring *ring, const uint8_t *key, int64_t set_at, uint8_t *out, int64_t size);
