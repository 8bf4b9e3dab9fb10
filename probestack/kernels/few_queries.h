// Attention for a few queries, as in decoding. Its speed is that of the memory.
//
// The vector lanes hold one query's features, and then its scores for LANES keys.
#pragma once

#include <vector>

#include "group.h"

// One thread's buffers, which serve one group after another.
template <typename Stored>
class FewQueries {
  public:
    explicit FewQueries(const Block& block)
        : block(block), value_vectors(block.value_size / LANES), weighted(LANES * value_vectors) {}

    bool suits(const Group<Stored>& group) const {
        return group.n_members <= LANES && block.key_size % LANES == 0 &&
               block.value_size % LANES == 0;
    }

    void attend(const Group<Stored>& group) {
        const int n_members = group.n_members;
        std::fill_n(weighted.begin(), n_members * value_vectors, Floats{});
        std::fill_n(totals, n_members, Floats{});
        std::fill_n(largest, n_members, MASKED);
        for (int64_t start = group.first_key; start < group.stop_key; start += LANES) {
            for (int key = 0; key < LANES; key++)  // Spare lanes repeat the last key.
                keys[key] = group.key(std::min(start + key, group.stop_key - 1));
            // Each stage is a loop of its own, so that the members' long chains of steps overlap.
            for (int member = 0; member < n_members; member++) {
                prefetch(group, start, member, 0, block.key_size);
                score(group, member);
            }
            for (int member = 0; member < n_members; member++) exponentiate(group, start, member);
            for (int member = 0; member < n_members; member++) {
                prefetch(group, start, member, block.key_size, block.value_size);
                add_values(member);
            }
        }
        for (int member = 0; member < n_members; member++)
            group.write(member, floats_of(sums_of(member)), 1, largest[member],
                        sum_of_lanes(totals[member]));
    }

  private:
    static constexpr int PREFETCH_DISTANCE = 64, CACHE_LINE = 64, TO_SECOND_LEVEL = 2;

    const Block& block;
    const int64_t value_vectors;
    std::vector<Floats> weighted;  // (member, value feature)
    const Stored* keys[LANES];
    Floats scores[LANES], totals[LANES];  // (member, key)
    Floats shrinks[LANES];                // the factor by which a member's earlier sums must shrink
    float largest[LANES];

    Floats* sums_of(int member) { return &weighted[member * value_vectors]; }

    // Ask the memory for n features of this member's share of some later keys. Unless this is
    // inlined, the compiler drops it as a function without an effect.
    [[gnu::always_inline]] static void prefetch(const Group<Stored>& group, int64_t start,
                                                int member, int64_t first, int64_t n) {
        const int64_t later = start + PREFETCH_DISTANCE,
                      stop = std::min(later + LANES, group.stop_key);
        for (int64_t key = later + member; key < stop; key += group.n_members)
            for (int64_t f = first; f < first + n; f += CACHE_LINE / sizeof(Stored))
                __builtin_prefetch(group.key(key) + f, 0, TO_SECOND_LEVEL);
    }

    void score(const Group<Stored>& group, int member) {
        Floats products[LANES] = {};
        for (int64_t f = 0; f < block.key_size; f += LANES) {
            const Floats query = loaded(group.query(member) + f);
            for (int key = 0; key < LANES; key++) products[key] += query * loaded(keys[key] + f);
        }
        scores[member] = sums_of_lanes(products) * float(block.scale);
    }

    // Turn a member's scores into weights.
    void exponentiate(const Group<Stored>& group, int64_t start, int member) {
        const Ints numbers = lane_numbers() + int32_t(start);
        Floats seen = group.masked(scores[member], Ints{} + group.offsets[member], numbers);
        seen = numbers < int32_t(group.stop_key) ? seen : all_lanes(MASKED);
        const float now = std::max(largest[member], largest_lane(seen));
        scores[member] = exp_of_negative(seen - now);
        shrinks[member] = exp_of_negative(all_lanes(largest[member] - now));
        totals[member] = totals[member] * shrinks[member] + scores[member];
        largest[member] = now;
    }

    void add_values(int member) {
        const float* weights = floats_of(&scores[member]);
        for (int64_t v = 0; v < value_vectors; v++) {
            Floats parts[4] = {};  // Separate sums do not wait for each other.
            for (int key = 0; key < LANES; key++)
                parts[key % 4] += weights[key] * loaded(keys[key] + block.key_size + v * LANES);
            Floats& sum = sums_of(member)[v];
            sum = sum * shrinks[member] + (parts[0] + parts[1]) + (parts[2] + parts[3]);
        }
    }
};
