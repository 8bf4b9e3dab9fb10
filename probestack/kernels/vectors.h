// Arithmetic on the widest vectors of floats that the processor has.
#pragma once

#include <cstdint>
#include <cstring>
#include <initializer_list>

#if defined(__AVX512F__)
constexpr int LANES = 16;
#elif defined(__AVX__)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif

using Floats = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));

// A bfloat16 is the upper half of a float32.
using BFloat16 = uint16_t;

inline float widened(float value) { return value; }

inline float widened(BFloat16 value) { return __builtin_bit_cast(float, uint32_t{value} << 16); }

inline int64_t vectors_for(int64_t n_floats) { return (n_floats + LANES - 1) / LANES; }

inline float* floats_of(Floats* vectors) { return reinterpret_cast<float*>(vectors); }

inline Floats loaded(const float* source) {
    Floats vector;
    std::memcpy(&vector, source, sizeof vector);
    return vector;
}

inline Floats loaded(const BFloat16* source) {
    int16_t halves __attribute__((vector_size(2 * LANES)));
    std::memcpy(&halves, source, sizeof halves);
#if defined(__AVX512F__)  // The portable form takes four instructions there, and this takes one.
    const Ints whole = __builtin_ia32_pmovzxwd512_mask(halves, Ints{}, -1);
#else
    const Ints whole = __builtin_convertvector(halves, Ints);
#endif
    return __builtin_bit_cast(Floats, whole << 16);
}

// Copy n numbers into the first lanes of some vectors.
template <typename Stored>
inline void widen(const Stored* source, int64_t n, Floats* target) {
    for (int64_t v = 0; v < n / LANES; v++) target[v] = loaded(source + v * LANES);
    for (int64_t f = n - n % LANES; f < n; f++) floats_of(target)[f] = widened(source[f]);
}

// Make the compiler load a value once. A load at each use is slower than the arithmetic.
inline Floats in_register(Floats value) {
#if defined(__AVX__)
    asm("" : "+v"(value));
#endif
    return value;
}

inline Floats all_lanes(float value) { return value - Floats{}; }

inline Ints lane_numbers() {
    Ints numbers;
    for (int lane = 0; lane < LANES; lane++) numbers[lane] = lane;
    return numbers;
}

inline Floats larger(Floats first, Floats second) { return first > second ? first : second; }

inline float largest_lane(Floats values) {
    for (int distance = LANES / 2; distance; distance /= 2)
        values = larger(values, __builtin_shuffle(values, lane_numbers() ^ distance));
    return values[0];
}

inline float sum_of_lanes(Floats values) {
    for (int distance = LANES / 2; distance; distance /= 2)
        values += __builtin_shuffle(values, lane_numbers() ^ distance);
    return values[0];
}

// Return a vector whose lane i is the sum of the lanes of vectors[i]. The input is overwritten.
inline Floats sums_of_lanes(Floats (&vectors)[LANES]) {
    const Ints even = 2 * lane_numbers(), odd = even + 1;
    for (int n_pairs = LANES / 2; n_pairs; n_pairs /= 2) {
        for (int pair = 0; pair < n_pairs; pair++) {
            Floats left = vectors[2 * pair], right = vectors[2 * pair + 1];
            vectors[pair] =
                __builtin_shuffle(left, right, even) + __builtin_shuffle(left, right, odd);
        }
    }
    return vectors[0];
}

// Return exp(x) for x <= 0, to the precision of float32. NaN stays NaN.
inline Floats exp_of_negative(Floats x) {
    // exp(x) is 2^n exp(rest), and the rest is small enough for a short Taylor series.
    constexpr float LN_2 = 0.69314718056f;
    Ints n = __builtin_convertvector(x * (1 / LN_2) - 0.5f, Ints);
    Floats rest = x - __builtin_convertvector(n, Floats) * LN_2;
    Floats series = all_lanes(1.f / 5040);
    for (float factor : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f})
        series = series * rest + factor;
    Floats power_of_two = __builtin_bit_cast(Floats, (n + 127) << 23);
    // Smaller weights change no sum, and their products would be slow subnormal numbers.
    return x < -60.f ? Floats{} : series * power_of_two;
}
