// Changes of colour, and blurring. Compilers vectorise them well, so each instruction set's file
// just includes them.
#pragma once

#include "internal.h"

static void scale_levels(const uint8_t *restrict in, size_t count, float factor, float offset,
                         uint8_t *restrict out) {
    for (size_t n = 0; n < count; n++)
        out[n] = clamp((int)(in[n] * factor + offset), 0, 255);
}

// With Pillow's weights.
INLINE uint8_t grey_of(const uint8_t *rgb) {
    return (19595 * rgb[0] + 38470 * rgb[1] + 7471 * rgb[2] + 32768) >> 16;
}

static void to_grey(const uint8_t *restrict in, size_t pixels, int channels,
                    uint8_t *restrict out) {
    if (channels == 1) {
        for (size_t n = 0; n < pixels; n++)
            out[n] = grey_of(in + 3 * n);
    } else {
        for (size_t n = 0; n < pixels; n++)
            out[3 * n] = out[3 * n + 1] = out[3 * n + 2] = grey_of(in + 3 * n);
    }
}

// In 16 bits, so that twice as many fit in a vector.
INLINE int16_t min16(int16_t a, int16_t b) { return a < b ? a : b; }
INLINE int16_t max16(int16_t a, int16_t b) { return a > b ? a : b; }

// How far a channel lies below the largest. `hue` counts from the start of that channel's dip.
INLINE int16_t dip(int16_t hue, int16_t chroma) {
    int16_t circle = 6 * chroma;
    hue = hue >= circle ? (int16_t)(hue - circle) : hue;
    return max16(0, min16(chroma, min16(hue, 4 * chroma - hue)));
}

// A hue is measured in steps of which the circle has 6 * chroma, so nothing need be divided.
static void turn_hue(const uint8_t *restrict in, size_t pixels, float turn, uint8_t *restrict out) {
    for (size_t n = 0; n < pixels; n++) {
        int16_t red = in[3 * n], green = in[3 * n + 1], blue = in[3 * n + 2];
        int16_t most = max16(red, max16(green, blue));
        int16_t chroma = most - min16(red, min16(green, blue)), circle = 6 * chroma;
        int16_t hue = 4 * chroma + red - green;
        hue = most == green ? (int16_t)(2 * chroma + blue - red) : hue;
        hue = most == red ? (int16_t)(green - blue) : hue;
        hue += (int16_t)(circle * turn + 0.5f);
        hue = hue < 0 ? (int16_t)(hue + circle) : hue;
        hue = hue >= circle ? (int16_t)(hue - circle) : hue;
        out[3 * n] = most - dip(hue + 5 * chroma, chroma);
        out[3 * n + 1] = most - dip(hue + 3 * chroma, chroma);
        out[3 * n + 2] = most - dip(hue + chroma, chroma);
    }
}

// Beyond its ends a line is mirrored, and the end itself is not repeated.
INLINE int64_t reflected(int64_t at, int64_t length) {
    while (length > 1 && (at < 0 || at >= length))
        at = at < 0 ? -at : 2 * (length - 1) - at;
    return length > 1 ? at : 0;
}

INLINE void blur_down(const uint8_t *restrict in, int64_t row, int64_t height, int64_t length,
                      const Bell *bell, uint16_t *restrict sums) {
    uint16_t weight = bell->weights[0];
    for (int64_t x = 0; x < length; x++)
        sums[x] = weight * in[row * length + x];
    for (int k = 1; k <= bell->radius; k++) {
        const uint8_t *above = in + reflected(row - k, height) * length;
        const uint8_t *below = in + reflected(row + k, height) * length;
        weight = bell->weights[k];
        for (int64_t x = 0; x < length; x++)
            sums[x] += weight * (uint16_t)(above[x] + below[x]);
    }
}

// The high and low bytes are added up apart, which keeps the sums exact in 16 bits.
INLINE void blur_across(const uint16_t *restrict line, int64_t length, int64_t channels,
                        const Bell *bell, uint16_t *restrict highs, uint16_t *restrict lows,
                        uint8_t *restrict out) {
    uint16_t weight = bell->weights[0];
    for (int64_t x = 0; x < length; x++) {
        highs[x] = weight * (line[x] >> 8);
        lows[x] = weight * (line[x] & 255);
    }
    for (int k = 1; k <= bell->radius; k++) {
        const uint16_t *left = line - k * channels, *right = line + k * channels;
        weight = bell->weights[k];
        for (int64_t x = 0; x < length; x++) {
            highs[x] += weight * (uint16_t)((left[x] >> 8) + (right[x] >> 8));
            lows[x] += weight * (uint16_t)((left[x] & 255) + (right[x] & 255));
        }
    }
    for (int64_t x = 0; x < length; x++)
        out[x] = (uint16_t)(highs[x] + (lows[x] >> 8) + 128) >> 8;
}

static Status blur(const Stack *in, const Bell *down, const Bell *across, uint8_t *out) {
    int64_t channels = in->pixel_bytes, length = in->width * channels;
    int64_t margin = across->radius * channels;
    uint16_t *highs = malloc((3 * length + 2 * margin) * sizeof *highs);
    if (!highs)
        return NO_MEMORY;
    uint16_t *lows = highs + length, *line = lows + length + margin;
    for (int64_t n = 0; n < in->count; n++) {
        for (int64_t row = 0; row < in->height; row++, out += length) {
            blur_down(in->data + n * in->height * length, row, in->height, length, down, line);
            for (int k = 1; k <= across->radius; k++) {
                int64_t left = -k, right = in->width - 1 + k;
                for (int64_t c = 0; c < channels; c++) {
                    line[left * channels + c] = line[reflected(left, in->width) * channels + c];
                    line[right * channels + c] = line[reflected(right, in->width) * channels + c];
                }
            }
            blur_across(line, length, channels, across, highs, lows, out);
        }
    }
    free(highs);
    return DONE;
}

static const Recolouring RECOLOURING = {scale_levels, to_grey, turn_hue, blur};
