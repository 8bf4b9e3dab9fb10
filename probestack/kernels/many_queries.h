// Attention for many queries, as in a prompt. Its speed is that of two matrix products.
//
// Each query has a vector lane of its own, so the softmax never sums across lanes, and the keys
// are never transposed.
#pragma once

#include <vector>

#include "group.h"

// One number for each member of a group.
struct Tile {
    Floats vectors[GROUP_VECTORS];

    float& operator[](int member) { return floats_of(vectors)[member]; }
};

constexpr int PRODUCT_ROWS = LANES == 16 ? 8 : 4;  // The sums of so many tiles fit the registers.

// Multiply a matrix of (PRODUCT_ROWS, n), which has these strides, with n tiles. Each vector of
// the result is passed to `receive`, after its row and its place in the tile.
template <typename Receiver>
void multiply(const float* left, int64_t row_stride, int64_t column_stride, const Tile* right,
              int64_t n, Receiver receive) {
    Floats sums[PRODUCT_ROWS][GROUP_VECTORS] = {};
#pragma GCC unroll 2
    for (int64_t column = 0; column < n; column++, left += column_stride) {
        Floats factors[GROUP_VECTORS];
        for (int v = 0; v < GROUP_VECTORS; v++) factors[v] = in_register(right[column].vectors[v]);
        for (int row = 0; row < PRODUCT_ROWS; row++)
            for (int v = 0; v < GROUP_VECTORS; v++)
                sums[row][v] += left[row * row_stride] * factors[v];
    }
#pragma GCC unroll 8
    for (int row = 0; row < PRODUCT_ROWS; row++)
#pragma GCC unroll 3
        for (int v = 0; v < GROUP_VECTORS; v++) receive(row, v, sums[row][v]);
}

// One thread's buffers, which serve one group after another.
template <typename Stored>
class ManyQueries {
  public:
    explicit ManyQueries(const Block& block)
        : block(block),
          key_vectors(vectors_for(block.key_size)),
          entry_vectors(key_vectors + vectors_for(block.value_size)),
          chunk(CHUNK_KEYS * entry_vectors),
          queries(block.key_size),
          weighted(vectors_for(block.value_size) * LANES) {}

    void attend(const Group<Stored>& group) {
        begin(group);
        for (int64_t start = group.first_key; start < group.stop_key; start += CHUNK_KEYS) {
            const int n_keys = std::min<int64_t>(CHUNK_KEYS, group.stop_key - start);
            load_chunk(group, start, n_keys);
            score(group, start, n_keys);
            add_values(n_keys, exponentiate(n_keys));
        }
        for (int member = 0; member < group.n_members; member++)
            group.write(member, &weighted[0][member], MAX_MEMBERS, largest[member], total[member]);
    }

  private:
    static constexpr int CHUNK_KEYS = LANES == 16 ? 32 : 64;

    const Block& block;
    const int64_t key_vectors, entry_vectors;
    std::vector<Floats> chunk;            // (key, key feature and then value feature), padded
    std::vector<Tile> queries, weighted;  // (feature, member)
    Tile scores[CHUNK_KEYS], largest, total;
    Ints offsets[GROUP_VECTORS];

    void begin(const Group<Stored>& group) {
        for (int lane = 0; lane < MAX_MEMBERS; lane++) {
            const int member = std::min(lane, group.n_members - 1);  // Spare lanes repeat the last.
            const Stored* query = group.query(member);
            for (int64_t f = 0; f < block.key_size; f++) queries[f][lane] = widened(query[f]);
            offsets[lane / LANES][lane % LANES] = group.offsets[member];
            largest[lane] = MASKED;
        }
        total = Tile{};
        std::fill(weighted.begin(), weighted.end(), Tile{});
    }

    Floats* key_at(int key) { return &chunk[key * entry_vectors]; }

    Floats* value_at(int key) { return key_at(key) + key_vectors; }

    void load_chunk(const Group<Stored>& group, int64_t start, int n_keys) {
        for (int key = 0; key < n_keys; key++) {
            widen(group.key(start + key), block.key_size, key_at(key));
            widen(group.key(start + key) + block.key_size, block.value_size, value_at(key));
        }
    }

    void score(const Group<Stored>& group, int64_t start, int n_keys) {
        const float scale = block.scale;
        for (int first = 0; first < n_keys; first += PRODUCT_ROWS) {
            auto keep = [&](int row, int v, Floats product) {
                const Ints key = Ints{} + int32_t(start + first + row);
                scores[first + row].vectors[v] = group.masked(product * scale, offsets[v], key);
            };
            multiply(floats_of(key_at(first)), entry_vectors * LANES, 1, queries.data(),
                     block.key_size, keep);
        }
    }

    // Turn the scores into weights, and return the factor by which the earlier sums must shrink.
    Tile exponentiate(int n_keys) {
        Tile shrink;
        for (int v = 0; v < GROUP_VECTORS; v++) {
            Floats now = largest.vectors[v], sum = {};
            for (int key = 0; key < n_keys; key++) now = larger(now, scores[key].vectors[v]);
            for (int key = 0; key < n_keys; key++) {
                scores[key].vectors[v] = exp_of_negative(scores[key].vectors[v] - now);
                sum += scores[key].vectors[v];
            }
            shrink.vectors[v] = exp_of_negative(largest.vectors[v] - now);
            total.vectors[v] = total.vectors[v] * shrink.vectors[v] + sum;
            largest.vectors[v] = now;
        }
        return shrink;
    }

    void add_values(int n_keys, const Tile& shrink) {
        for (int64_t first = 0; first < block.value_size; first += PRODUCT_ROWS) {
            Tile* sums = &weighted[first];
            auto add = [&](int row, int v, Floats product) {
                sums[row].vectors[v] = sums[row].vectors[v] * shrink.vectors[v] + product;
            };
            multiply(floats_of(value_at(0)) + first, 1, entry_vectors * LANES, scores, n_keys, add);
        }
    }
};
