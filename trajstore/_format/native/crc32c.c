/* CRC32C, with the CPU's own instruction where it has one. */
#include <string.h>

#include "gather.h"

#if defined(__x86_64__)
#define WITH_INSTRUCTION __attribute__((target("sse4.2")))
#define ADD_BYTE __builtin_ia32_crc32qi
#define ADD_WORD __builtin_ia32_crc32di
#define HAS_INSTRUCTION __builtin_cpu_supports("sse4.2")
#elif defined(__AARCH64EL__) && (defined(__linux__) || defined(__APPLE__))
#ifdef __clang__
#define WITH_INSTRUCTION __attribute__((target("crc")))
#define ADD_BYTE __builtin_arm_crc32cb
#define ADD_WORD __builtin_arm_crc32cd
#else
#define WITH_INSTRUCTION __attribute__((target("+crc")))
#define ADD_BYTE __builtin_aarch64_crc32cb
#define ADD_WORD __builtin_aarch64_crc32cx
#endif
#ifdef __APPLE__
#define HAS_INSTRUCTION true
#else
#include <sys/auxv.h>
#define HAS_INSTRUCTION (getauxval(AT_HWCAP) & HWCAP_CRC32)
#endif
#endif

#define POLYNOMIAL 0x82F63B78u
#define RESIDUE 0x48674BC7u /* The CRC32C of any bytes that are followed by their own CRC32C. */
#define LANE_BYTES 256

static uint32_t after_byte[256];

static uint32_t add_by_table(uint32_t crc, const uint8_t *data, size_t size)
{
    for (size_t i = 0; i < size; i++)
        crc = after_byte[(crc ^ data[i]) & 0xFF] ^ (crc >> 8);
    return crc;
}

static uint32_t (*add)(uint32_t, const uint8_t *, size_t) = add_by_table;

#ifdef WITH_INSTRUCTION
/* What each byte of a CRC becomes after a lane of zeros. A CRC is linear, so these add up. */
static uint32_t after_lane[4][256];

static uint32_t skip_lane(uint64_t crc)
{
    return after_lane[0][crc & 0xFF] ^ after_lane[1][crc >> 8 & 0xFF] ^
           after_lane[2][crc >> 16 & 0xFF] ^ after_lane[3][crc >> 24 & 0xFF];
}

static uint64_t word_at(const uint8_t *data)
{
    uint64_t word;
    memcpy(&word, data, sizeof word);
    return word;
}

WITH_INSTRUCTION static uint32_t add_by_instruction(uint32_t crc, const uint8_t *data, size_t size)
{
    /* The instruction takes three cycles, but one can start in each. So three lanes run at once. */
    for (; size >= 3 * LANE_BYTES; data += 3 * LANE_BYTES, size -= 3 * LANE_BYTES) {
        uint64_t first = crc, second = 0, third = 0;
        for (size_t i = 0; i < LANE_BYTES; i += 8) {
            first = ADD_WORD(first, word_at(data + i));
            second = ADD_WORD(second, word_at(data + LANE_BYTES + i));
            third = ADD_WORD(third, word_at(data + 2 * LANE_BYTES + i));
        }
        crc = skip_lane(skip_lane(first) ^ second) ^ third;
    }
    for (; size >= 8; data += 8, size -= 8)
        crc = ADD_WORD(crc, word_at(data));
    for (; size > 0; data++, size--)
        crc = ADD_BYTE(crc, *data);
    return crc;
}
#endif

void crc32c_prepare(void)
{
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int bit = 0; bit < 8; bit++)
            crc = (crc >> 1) ^ (crc & 1 ? POLYNOMIAL : 0);
        after_byte[byte] = crc;
    }
#ifdef WITH_INSTRUCTION
    if (HAS_INSTRUCTION) {
        static const uint8_t zeros[LANE_BYTES];
        for (int position = 0; position < 4; position++)
            for (uint32_t byte = 0; byte < 256; byte++)
                after_lane[position][byte] =
                    add_by_instruction(byte << 8 * position, zeros, LANE_BYTES);
        add = add_by_instruction;
    }
#endif
}

/* Whether a chunk matches the checksum that ends it. */
bool crc32c_is_intact(const uint8_t *chunk, size_t size)
{
    return ~add(~0u, chunk, size) == RESIDUE;
}

/* The checksum of some bytes, or of them and earlier bytes whose checksum is `before`. */
uint32_t crc32c_extend(uint32_t before, const uint8_t *data, size_t size)
{
    return ~add(~before, data, size);
}
