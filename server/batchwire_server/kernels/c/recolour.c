// The way in to recolour.h, as compiled for this CPU.
#include "internal.h"

void bw_scale_levels(const uint8_t *in, size_t count, float factor, float offset, uint8_t *out) {
    routines->recolouring->scale_levels(in, count, factor, offset, out);
}

void bw_to_grey(const uint8_t *in, size_t pixels, int channels, uint8_t *out) {
    routines->recolouring->to_grey(in, pixels, channels, out);
}

void bw_turn_hue(const uint8_t *in, size_t pixels, float turn, uint8_t *out) {
    routines->recolouring->turn_hue(in, pixels, turn, out);
}

int bw_blur(const Stack *in, const Bell *down, const Bell *across, uint8_t *out) {
    return routines->recolouring->blur(in, down, across, out);
}
