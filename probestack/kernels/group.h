// The unit of work in attention: some queries of one row that share a head of keys and values.
#pragma once

#include <algorithm>
#include <cmath>

#include "vectors.h"

// The arguments of one call, which `BlockAttention` passes in this order.
struct Block {
    const void* queries;     // (token, head, key feature)
    const void* cached;      // (row, kv_head, key, key feature and then value feature)
    const int64_t* tokens;   // (row, query). A short row repeats its last token.
    const int64_t* offsets;  // (row, query): each query's position among the keys
    const int64_t* keys;     // (row, key): each key's index in `cached`, or null if that is `key`
    float* output;           // (token, head, value feature)
    float* logsumexp;        // (token, head)
    int64_t n_rows, n_queries, n_keys, n_heads, n_kv_heads, key_size, value_size;
    int64_t row_stride, head_stride, key_stride;  // of `cached`
    int64_t window;                               // the number of latest keys that a query sees
    int64_t merges;  // whether the output already holds the attention to other keys
    double scale;

    // A row's queries for one head of keys: each token has one for each head that shares it.
    int64_t n_sharing_queries() const { return n_queries * n_heads / n_kv_heads; }
};

// The score of a hidden key. It is finite, so that hiding all keys gives no NaN.
constexpr float MASKED = -1e30f;

constexpr int GROUP_VECTORS = 3, MAX_MEMBERS = GROUP_VECTORS * LANES;

// Its members are the row's sharing queries from number `first` on, up to MAX_MEMBERS of them.
template <typename Stored>
class Group {
  public:
    const Block& block;
    int n_members = 0;
    int32_t offsets[MAX_MEMBERS];
    int64_t first_key, stop_key = 0;  // No member sees a key outside this range.

    Group(const Block& block, int64_t row, int64_t kv_head, int64_t first)
        : block(block), first_key(block.n_keys) {
        cached = static_cast<const Stored*>(block.cached) + row * block.row_stride +
                 kv_head * block.head_stride;
        key_indices = block.keys ? block.keys + row * block.n_keys : nullptr;
        const int64_t n_sharing_heads = block.n_heads / block.n_kv_heads;
        const int64_t stop = std::min(first + MAX_MEMBERS, block.n_sharing_queries());
        const int64_t* tokens = block.tokens + row * block.n_queries;
        for (int64_t number = first; number < stop; number++) {
            const int64_t query = number / n_sharing_heads;
            const int64_t head = kv_head * n_sharing_heads + number % n_sharing_heads;
            const bool is_padding = query > 0 && tokens[query] == tokens[query - 1];
            if (is_padding) break;
            add_member(tokens[query] * block.n_heads + head,
                       block.offsets[row * block.n_queries + query]);
        }
    }

    const Stored* query(int member) const {
        return static_cast<const Stored*>(block.queries) + indices[member] * block.key_size;
    }

    // Return a key's features, which its value's follow.
    const Stored* key(int64_t number) const {
        return cached + (key_indices ? key_indices[number] : number) * block.key_stride;
    }

    // Hide the keys that come after their query, and those outside its window.
    Floats masked(Floats scores, Ints query_offsets, Ints key_numbers) const {
        const Ints distances = query_offsets - key_numbers;
        const Ints is_seen = (distances >= 0) & (distances < int32_t(block.window));
        return is_seen ? scores : all_lanes(MASKED);
    }

    // Store a member's weighted mean of the values, or merge it with that of other keys. The
    // weights are exp(score - largest), and `weighted` and `total` are sums over the keys.
    void write(int member, const float* weighted, int64_t stride, float largest,
               float total) const {
        float* output = block.output + indices[member] * block.value_size;
        float& logsumexp = block.logsumexp[indices[member]];
        if (!block.merges) {
            for (int64_t f = 0; f < block.value_size; f++)
                output[f] = weighted[f * stride] * (1 / total);
            logsumexp = largest + std::log(total);
            return;
        }
        const float common = std::max(largest, logsumexp);
        const float earlier = std::exp(logsumexp - common), shrink = std::exp(largest - common);
        const float whole = earlier + total * shrink;
        for (int64_t f = 0; f < block.value_size; f++)
            output[f] = output[f] * (earlier / whole) + weighted[f * stride] * (shrink / whole);
        logsumexp = common + std::log(whole);
    }

  private:
    int64_t indices[MAX_MEMBERS];  // among (token, head)
    const Stored* cached;
    const int64_t* key_indices;

    void add_member(int64_t index, int64_t offset) {
        indices[n_members] = index;
        offsets[n_members++] = offset;
        first_key = std::min(first_key, std::max<int64_t>(0, offset + 1 - block.window));
        stop_key = std::max(stop_key, std::min(offset + 1, block.n_keys));
    }
};
