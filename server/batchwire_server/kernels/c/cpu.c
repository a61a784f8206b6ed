// Choosing the routines that this CPU can run.
#include "internal.h"

#ifdef __x86_64__
#include <cpuid.h>

// Asked directly, since __builtin_cpu_supports wrongly says no when built by Zig.
static bool has_avx2(void) {
    unsigned a, b, c, d, saved_registers;
    const unsigned first = bit_OSXSAVE | bit_AVX | bit_MOVBE, more = bit_AVX2 | bit_BMI | bit_BMI2;
    if (!__get_cpuid(1, &a, &b, &c, &d) || (c & first) != first)
        return false;
    __asm__("xgetbv" : "=a"(saved_registers), "=d"(d) : "c"(0));
    if ((saved_registers & 6) != 6) // the system does not keep the wide registers
        return false;
    return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (b & more) == more;
}
#endif

const Routines *routines = &PORTABLE;

static const Routines *fastest(void) {
#if defined(__x86_64__)
    return has_avx2() ? &AVX2 : &PORTABLE;
#elif defined(__aarch64__)
    return &NEON;
#else
    return &PORTABLE;
#endif
}

__attribute__((constructor)) static void choose_fastest(void) { routines = fastest(); }

const char *bw_instruction_set(void) { return routines->name; }

int bw_choose_instruction_set(const char *name) {
    const Routines *named = strcmp(name, PORTABLE.name) == 0 ? &PORTABLE : fastest();
    if (strcmp(name, named->name) != 0)
        return 0;
    routines = named;
    return 1;
}
