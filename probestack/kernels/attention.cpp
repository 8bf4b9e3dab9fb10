// Attention for one block of queries on a CPU, with keys that are read where they lie.
//
// The softmax is taken online: the keys come a few at a time, and the sums so far shrink whenever
// a larger score turns up. All arithmetic is in float32.

#include "few_queries.h"
#include "many_queries.h"

template <typename Stored>
static void attend(const Block& block, int n_threads) {
#pragma omp parallel num_threads(n_threads)
    {
        FewQueries<Stored> few(block);
        ManyQueries<Stored> many(block);
        const int64_t n_sharing = block.n_sharing_queries();
#pragma omp for collapse(3) schedule(dynamic) nowait
        for (int64_t row = 0; row < block.n_rows; row++) {
            for (int64_t kv_head = 0; kv_head < block.n_kv_heads; kv_head++) {
                for (int64_t first = 0; first < n_sharing; first += MAX_MEMBERS) {
                    const Group<Stored> group(block, row, kv_head, first);
                    if (group.first_key >= group.stop_key) continue;
                    if (few.suits(group))
                        few.attend(group);
                    else
                        many.attend(group);
                }
            }
        }
    }
}

extern "C" void attend_float32(const Block* block, int n_threads) {
    attend<float>(*block, n_threads);
}

extern "C" void attend_bfloat16(const Block* block, int n_threads) {
    attend<BFloat16>(*block, n_threads);
}
