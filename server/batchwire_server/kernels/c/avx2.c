// The routines for x86-64 with AVX2. Only this file is compiled for such CPUs.
#ifdef __x86_64__
#include <immintrin.h>

#include "entropy.h"
#include "recolour.h"
#include "widen.h"

typedef __m256i Vector;

INLINE Vector load(const void *at) { return _mm256_loadu_si256(at); }
INLINE void store(void *at, Vector value) { _mm256_storeu_si256(at, value); }
INLINE Vector add(Vector a, Vector b) { return _mm256_add_epi32(a, b); }

// For pairs of 16-bit values (a, b): a * first + b * second, in 32 bits.
INLINE Vector dot(Vector pairs, int first, int second) {
    return _mm256_madd_epi16(pairs, _mm256_set1_epi32((uint32_t)second << 16 | (uint16_t)first));
}

// One pass over four columns of two blocks. The arguments are those rows, interleaved.
INLINE void dct_half(Vector rows04, Vector rows26, Vector rows13, Vector rows57, int shift,
                     Vector *out) {
    Vector half = _mm256_set1_epi32(1 << (shift - 1)), even[4];
    for (int n = 0; n < 2; n++) {
        Vector outer = add(dot(rows04, DCT_EVEN[n][0], DCT_EVEN[n][2]), half);
        Vector inner = dot(rows26, DCT_EVEN[n][1], DCT_EVEN[n][3]);
        even[n] = add(outer, inner);
        even[3 - n] = _mm256_sub_epi32(outer, inner);
    }
    for (int n = 0; n < 4; n++) {
        const int16_t *factors = DCT_ODD[n];
        Vector odd = add(dot(rows13, factors[0], factors[1]), dot(rows57, factors[2], factors[3]));
        out[n] = _mm256_srai_epi32(add(even[n], odd), shift);
        out[7 - n] = _mm256_srai_epi32(_mm256_sub_epi32(even[n], odd), shift);
    }
}

// Transforms each column, and leaves it as a row.
INLINE void dct_pass(Vector *r, int shift) {
    Vector low[8], high[8], mixed[8];
    dct_half(_mm256_unpacklo_epi16(r[0], r[4]), _mm256_unpacklo_epi16(r[2], r[6]),
             _mm256_unpacklo_epi16(r[1], r[3]), _mm256_unpacklo_epi16(r[5], r[7]), shift, low);
    dct_half(_mm256_unpackhi_epi16(r[0], r[4]), _mm256_unpackhi_epi16(r[2], r[6]),
             _mm256_unpackhi_epi16(r[1], r[3]), _mm256_unpackhi_epi16(r[5], r[7]), shift, high);
    for (int n = 0; n < 8; n++)
        r[n] = _mm256_packs_epi32(low[n], high[n]);
    for (int round = 0; round < 3; round++) { // three perfect shuffles make a transposition
        for (int n = 0; n < 4; n++) {
            mixed[2 * n] = _mm256_unpacklo_epi16(r[n], r[n + 4]);
            mixed[2 * n + 1] = _mm256_unpackhi_epi16(r[n], r[n + 4]);
        }
        for (int n = 0; n < 8; n++)
            r[n] = mixed[n];
    }
}

// Two blocks at once, one in each half of a vector.
static bool inverse_dct(int16_t *blocks, int count, const int16_t *quantiser, uint8_t *out,
                        ptrdiff_t out_step) {
    Vector seen = _mm256_setzero_si256();
    for (; count > 0; count -= 2, blocks += 128, out += 16) {
        Vector rows[8];
        for (int y = 0; y < 8; y++) {
            const __m128i *row = (const __m128i *)blocks + y;
            __m128i factors = _mm_loadu_si128((const __m128i *)quantiser + y);
            rows[y] = _mm256_mullo_epi16(_mm256_loadu2_m128i(row + 8, row),
                                         _mm256_broadcastsi128_si256(factors));
        }
        for (int n = 0; n < 8; n++)
            store(blocks + 16 * n, _mm256_setzero_si256());
        dct_pass(rows, DCT_FIRST_SHIFT);
        for (int y = 0; y < 8; y++)
            seen = _mm256_or_si256(seen, _mm256_abs_epi16(rows[y]));
        dct_pass(rows, DCT_SECOND_SHIFT);
        for (int y = 0; y < 8; y += 2) {
            Vector bytes = _mm256_packs_epi16(rows[y], rows[y + 1]);
            bytes = _mm256_permute4x64_epi64(_mm256_xor_si256(bytes, _mm256_set1_epi8(-128)), 0xD8);
            _mm256_storeu2_m128i((__m128i *)(out + (y + 1) * out_step),
                                 (__m128i *)(out + y * out_step), bytes);
        }
    }
    return _mm256_testz_si256(seen, _mm256_set1_epi16(-DCT_LIMIT));
}

// For 16 pixels, as 16-bit values.
INLINE void convert(Vector y, Vector cb, Vector cr, Vector *rgb) {
    Vector middle = _mm256_set1_epi16(128), half = _mm256_set1_epi32(1 << 15);
    Vector u = _mm256_sub_epi16(cb, middle), v = _mm256_sub_epi16(cr, middle);
    Vector low = add(dot(_mm256_unpacklo_epi16(u, v), GREEN_CB, GREEN_CR), half);
    Vector high = add(dot(_mm256_unpackhi_epi16(u, v), GREEN_CB, GREEN_CR), half);
    Vector red = _mm256_mulhrs_epi16(v, _mm256_set1_epi16(RED_CR));
    Vector green = _mm256_packs_epi32(_mm256_srai_epi32(low, 16), _mm256_srai_epi32(high, 16));
    Vector blue = _mm256_mulhrs_epi16(u, _mm256_set1_epi16(BLUE_CB));
    rgb[0] = _mm256_add_epi16(_mm256_add_epi16(y, v), red);
    rgb[1] = _mm256_add_epi16(_mm256_sub_epi16(y, v), green);
    rgb[2] = _mm256_add_epi16(_mm256_add_epi16(y, _mm256_add_epi16(u, u)), blue);
}

INLINE Vector low_bytes(Vector v) { return _mm256_unpacklo_epi8(v, _mm256_setzero_si256()); }
INLINE Vector high_bytes(Vector v) { return _mm256_unpackhi_epi8(v, _mm256_setzero_si256()); }

static void to_rgb(const uint8_t *y, const uint8_t *cb, const uint8_t *cr, int count, uint8_t *rgb,
                   ptrdiff_t plane_step) {
    for (int x = 0; x < count; x += 32) {
        Vector luma = load(y + x), u = load(cb + x), v = load(cr + x), low[3], high[3];
        convert(low_bytes(luma), low_bytes(u), low_bytes(v), low);
        convert(high_bytes(luma), high_bytes(u), high_bytes(v), high);
        for (int n = 0; n < 3; n++)
            store(rgb + n * plane_step + x, _mm256_packus_epi16(low[n], high[n]));
    }
}

static void blend(const uint8_t *in, ptrdiff_t step, Tap tap, const int16_t *weights, size_t length,
                  uint8_t *out) {
    if (length < 32) {
        PORTABLE.blend(in, step, tap, weights, length, out);
        return;
    }
    Vector half = _mm256_set1_epi32(1 << (tap.shift - 1)), shift = _mm256_set1_epi32(tap.shift);
    for (size_t next = 0; next < length; next += 32) {
        size_t x = next < length - 32 ? next : length - 32; // the last overlaps the one before
        Vector sums[4] = {half, half, half, half};
        for (int k = 0; k < tap.count; k += 2) {
            int32_t two_weights;
            memcpy(&two_weights, weights + k, 4);
            Vector factors = _mm256_set1_epi32(two_weights);
            Vector first = load(in + k * step + x), second = load(in + (k + 1) * step + x);
            Vector low = _mm256_unpacklo_epi8(first, second);
            Vector high = _mm256_unpackhi_epi8(first, second);
            Vector pairs[4] = {low_bytes(low), high_bytes(low), low_bytes(high), high_bytes(high)};
            for (int n = 0; n < 4; n++)
                sums[n] = add(sums[n], _mm256_madd_epi16(pairs[n], factors));
        }
        for (int n = 0; n < 4; n++)
            sums[n] = _mm256_srav_epi32(sums[n], shift);
        store(out + x, _mm256_packus_epi16(_mm256_packs_epi32(sums[0], sums[1]),
                                           _mm256_packs_epi32(sums[2], sums[3])));
    }
}

// 32 rows of 16 bytes.
INLINE void transpose_tile(const uint8_t *in, ptrdiff_t in_step, uint8_t *out, ptrdiff_t out_step) {
    Vector rows[16], mixed[16];
    for (int y = 0; y < 16; y++)
        rows[y] = _mm256_loadu2_m128i((const __m128i *)(in + (y + 16) * in_step),
                                      (const __m128i *)(in + y * in_step));
#pragma GCC unroll 4
    for (int round = 0; round < 4; round++) {
        for (int n = 0; n < 8; n++) {
            mixed[2 * n] = _mm256_unpacklo_epi8(rows[n], rows[n + 8]);
            mixed[2 * n + 1] = _mm256_unpackhi_epi8(rows[n], rows[n + 8]);
        }
        for (int n = 0; n < 16; n++)
            rows[n] = mixed[n];
    }
    for (int x = 0; x < 16; x++)
        store(out + x * out_step, rows[x]);
}

static void transpose(const uint8_t *in, ptrdiff_t in_step, size_t rows, size_t columns,
                      uint8_t *out, ptrdiff_t out_step) {
    if (rows < 32 || columns < 16) {
        PORTABLE.transpose(in, in_step, rows, columns, out, out_step);
        return;
    }
    for (size_t next_x = 0; next_x < columns; next_x += 16) {
        ptrdiff_t x = next_x < columns - 16 ? next_x : columns - 16;
        for (size_t next_y = 0; next_y < rows; next_y += 32) {
            ptrdiff_t y = next_y < rows - 32 ? next_y : rows - 32;
            transpose_tile(in + y * in_step + x, in_step, out + x * out_step + y, out_step);
        }
    }
}

const Routines AVX2 = {"AVX2", skip_mcus, read_mcus, read_two_rows, inverse_dct,
                       widen,  to_rgb,    blend,     transpose,     &RECOLOURING};
#endif
