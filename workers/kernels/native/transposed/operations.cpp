// One task widens a head in its thread's cache, and multiplies all tokens by it there.
#include "../binding.h"
#include "tasks.h"

namespace moesaic::transposed {
namespace {

constexpr int kChunkRows = 6 * kMatrixTileSide;
constexpr int kLineWords = kLineBytes / sizeof(Word);

int whole_lines(int words) { return Kernels::divide_up(words, kLineWords) * kLineWords; }

void linear(Kernels& kernels, const void* rows, int tokens, const Word* data, int heads, int head_rows, RowFormat format,
            const int32_t* order, void* out) {
  const Isa& isa = kernels.isa();
  const RowFormat plain = {head_rows, 0, 0, 0};
  const int columns = format.inputs, panel_count = Kernels::divide_up(columns, isa.panel_columns);
  const int words = Kernels::divide_up(head_rows * kernels.element_bytes(), sizeof(Word));
  const ptrdiff_t matrix_words = whole_lines(panel_count * isa.panel_columns * words), stride = whole_lines(head_rows + 1);
  const Word* const sides = data + ptrdiff_t(heads) * head_rows * level_words(format);
  const bool uses_unit = isa.arrange && kernels.dtype() == Dtype::kBfloat16;
  kernels.pool().run(heads, [&](ptrdiff_t head) {
    Word* const panels = Kernels::scratch(matrix_words + 2 * kChunkRows * stride);
    Word *const staged = panels + matrix_words, *const arranged = staged + kChunkRows * stride;
    const ptrdiff_t first_row = head * head_rows;
    const Head own = {format, head_rows, data + first_row * level_words(format), sides + first_row * side_words(format), order};
    isa.transposed->widen(kernels.dtype(), own, panels);
    for (ptrdiff_t first = 0; first < tokens; first += kChunkRows) {
      const int count = std::min<int>(kChunkRows, tokens - first);
      const void* inputs[kChunkRows];
      void* outputs[kChunkRows];
      for (int i = 0; i < count; ++i) {
        const ptrdiff_t offset = ((first + i) * heads + head) * kernels.element_bytes();
        isa.stage(kernels.dtype(), Kernels::bytes(rows) + offset * head_rows, head_rows, staged + i * stride);
        inputs[i] = staged + i * stride;
        outputs[i] = Kernels::bytes(out) + offset * columns;
      }
      if (uses_unit) isa.arrange(inputs, count, words, arranged);
      isa.multiply({kernels.dtype(), Epilogue::kRounded, inputs, outputs, count, panels, plain, words, 0, panel_count, columns,
                    nullptr, {}, nullptr, uses_unit ? arranged : nullptr});
    }
  });
}

}  // namespace

void bind(nb::module_ module) { module.def("linear", operation(linear)); }

}  // namespace moesaic::transposed
