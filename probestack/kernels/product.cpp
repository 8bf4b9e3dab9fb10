// Products with a matrix that is packed once and used many times, such as a layer's weights.
//
// A usual routine rearranges the matrix at every call, which takes most of its time if the other
// side has few rows. All arithmetic is in float32, whatever the matrix is stored as.

#include <algorithm>

#include "vectors.h"

// A panel holds the weights of PANEL_WIDTH outputs, as (input, output).
constexpr int PANEL_WIDTH = 2 * LANES;
// The sums of so many rows with one panel fit the registers.
constexpr int TILE_ROWS = 6;
// So many rows stay in the second level of the cache, while each panel passes them.
constexpr int64_t BLOCK_ROWS = 22 * TILE_ROWS, BLOCK_INPUTS = 768;
constexpr int PREFETCH_BYTES = 2048;

// The arguments of each call, which `PackedMatrices` passes in this order.
struct Packing {
    const void* matrices;  // (matrix, output, input), with the strides below
    void* panels;          // (matrix, panel, input, output)
    int64_t n_matrices, n_outputs, n_inputs, matrix_stride, output_stride, input_stride;
};

struct Product {
    const float* rows;      // (matrix, row, input)
    const void* panels;     // (matrix, panel, input, output)
    const int64_t* chosen;  // (matrix,): each one's index in `panels`
    float* result;          // (matrix, row, output)
    int64_t n_matrices, n_rows, n_outputs, n_inputs;
};

static int64_t parts_of(int64_t n, int64_t part) { return (n + part - 1) / part; }

template <typename Stored>
static void pack(const Packing& job, int n_threads) {
    constexpr int64_t STRIP = 64;  // Strips of so many inputs are read well along either axis.
    const int64_t n_panels = parts_of(job.n_outputs, PANEL_WIDTH);
#pragma omp parallel for collapse(3) num_threads(n_threads)
    for (int64_t matrix = 0; matrix < job.n_matrices; matrix++) {
        for (int64_t start = 0; start < job.n_inputs; start += STRIP) {
            for (int64_t panel = 0; panel < n_panels; panel++) {
                const int64_t first = panel * PANEL_WIDTH, stride = job.output_stride;
                const int64_t width = std::min<int64_t>(PANEL_WIDTH, job.n_outputs - first);
                const Stored* source = static_cast<const Stored*>(job.matrices) +
                                       matrix * job.matrix_stride + first * stride +
                                       start * job.input_stride;
                Stored* target = static_cast<Stored*>(job.panels) +
                                 ((matrix * n_panels + panel) * job.n_inputs + start) * PANEL_WIDTH;
                for (int64_t n = std::min(STRIP, job.n_inputs - start); n; n--) {
                    if (stride == 1 && width == PANEL_WIDTH)
                        std::memcpy(target, source, PANEL_WIDTH * sizeof(Stored));
                    else
                        for (int output = 0; output < PANEL_WIDTH; output++)
                            target[output] = output < width ? source[output * stride] : 0;
                    source += job.input_stride, target += PANEL_WIDTH;
                }
            }
        }
    }
}

// One number for each output of a panel.
struct Pair {
    Floats first, second;
};

inline Pair pair_at(const float* weights) { return {loaded(weights), loaded(weights + LANES)}; }

// It is quickest to widen the even outputs into one vector, and the odd ones into the other.
inline Pair pair_at(const BFloat16* weights) {
    Ints both;
    std::memcpy(&both, weights, sizeof both);
    return {__builtin_bit_cast(Floats, both << 16), __builtin_bit_cast(Floats, both & ~0xffff)};
}

// Undo the order that `pair_at` gives for weights of this type.
inline Pair in_order(Pair sums, float) { return sums; }

inline Pair in_order(Pair sums, BFloat16) {
    const Ints lanes = lane_numbers() / 2 + lane_numbers() % 2 * LANES;
    return {__builtin_shuffle(sums.first, sums.second, lanes),
            __builtin_shuffle(sums.first, sums.second, lanes + LANES / 2)};
}

// A few rows, and the part of one panel that they are multiplied with.
template <typename Stored>
struct PanelTile {
    const float* rows;
    const Stored* panel;
    float* result;
    int64_t n_inputs, n_outputs, row_stride, result_stride;
    bool adds;  // whether the result already holds the sums over earlier inputs

    template <int N_ROWS = TILE_ROWS>
    void multiply(int n_rows) const {
        if constexpr (N_ROWS > 1)
            if (n_rows < N_ROWS) return multiply<N_ROWS - 1>(n_rows);
        Pair sums[N_ROWS] = {};
#pragma GCC unroll 4
        for (int64_t input = 0; input < n_inputs; input++) {
            __builtin_prefetch(panel + input * PANEL_WIDTH + PREFETCH_BYTES / sizeof(Stored));
            const Pair weights = pair_at(panel + input * PANEL_WIDTH);
            for (int row = 0; row < N_ROWS; row++) {
                sums[row].first += rows[row * row_stride + input] * weights.first;
                sums[row].second += rows[row * row_stride + input] * weights.second;
            }
        }
#pragma GCC unroll 8
        for (int row = 0; row < N_ROWS; row++) {
            const Pair ordered = in_order(sums[row], Stored{});
            store(ordered.first, result + row * result_stride, n_outputs);
            store(ordered.second, result + row * result_stride + LANES, n_outputs - LANES);
        }
    }

    // Write the sums, but no more than n of them.
    [[gnu::always_inline]] void store(Floats sums, float* target, int64_t n) const {
        if (n < LANES) {
            for (int lane = 0; lane < n; lane++)
                target[lane] = sums[lane] + (adds ? target[lane] : 0);
            return;
        }
        if (adds) sums += loaded(target);
        std::memcpy(target, &sums, sizeof sums);
    }
};

// Multiply a block of one matrix's rows and inputs with each of this thread's panels.
template <typename Stored>
static void multiply_block(const Product& job, int64_t matrix, int64_t first_row, int64_t n_rows,
                           int64_t first_input, int64_t n_inputs) {
    const int64_t n_panels = parts_of(job.n_outputs, PANEL_WIDTH);
    // A static schedule gives a panel to the same thread for all inputs, so no thread need wait.
#pragma omp for schedule(static) nowait
    for (int64_t panel = 0; panel < n_panels; panel++) {
        const int64_t first_output = panel * PANEL_WIDTH;
        const int64_t place = (job.chosen[matrix] * n_panels + panel) * job.n_inputs + first_input;
        for (int64_t row = matrix * job.n_rows + first_row, n_left = n_rows; n_left;) {
            // A tile of one or two rows is slow, so the last two tiles share their rows evenly.
            const bool is_last_but_one = n_left > TILE_ROWS && n_left < 2 * TILE_ROWS;
            const int n = is_last_but_one ? n_left / 2 : std::min<int64_t>(n_left, TILE_ROWS);
            PanelTile<Stored>{job.rows + row * job.n_inputs + first_input,
                              static_cast<const Stored*>(job.panels) + place * PANEL_WIDTH,
                              job.result + row * job.n_outputs + first_output,
                              n_inputs,
                              job.n_outputs - first_output,
                              job.n_inputs,
                              job.n_outputs,
                              first_input > 0}
                .multiply(n);
            row += n, n_left -= n;
        }
    }
}

template <typename Stored>
static void multiply(const Product& job, int n_threads) {
    const int64_t n_rows = parts_of(job.n_rows, parts_of(job.n_rows, BLOCK_ROWS));
    const int64_t n_inputs = parts_of(job.n_inputs, parts_of(job.n_inputs, BLOCK_INPUTS));
#pragma omp parallel num_threads(n_threads)
    for (int64_t matrix = 0; matrix < job.n_matrices; matrix++)
        for (int64_t row = 0; row < job.n_rows; row += n_rows)
            for (int64_t input = 0; input < job.n_inputs; input += n_inputs)
                multiply_block<Stored>(job, matrix, row, std::min(n_rows, job.n_rows - row), input,
                                       std::min(n_inputs, job.n_inputs - input));
}

extern "C" {
int panel_width() { return PANEL_WIDTH; }
void pack_float32(const Packing* job, int n_threads) { pack<float>(*job, n_threads); }
void pack_bfloat16(const Packing* job, int n_threads) { pack<BFloat16>(*job, n_threads); }
void multiply_float32(const Product* job, int n_threads) { multiply<float>(*job, n_threads); }
void multiply_bfloat16(const Product* job, int n_threads) { multiply<BFloat16>(*job, n_threads); }
}
