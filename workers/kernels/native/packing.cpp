// The layouts of packed matrices and experts, and packing them.
#include <algorithm>
#include <cstring>

#include "kernels.h"

namespace moesaic {
namespace {

// Turns four words of each of four rows, from `word` on, into four columns.
void transpose_4x4(const char* const* rows, int word, Word* to, ptrdiff_t stride) {
  using Four = Word __attribute__((vector_size(4 * sizeof(Word))));
  Four in[4];
  for (int row = 0; row < 4; ++row) std::memcpy(&in[row], rows[row] + word * sizeof(Word), sizeof(Four));
  for (int i = 0; i < 4; ++i) {
    const Four out = {in[0][i], in[1][i], in[2][i], in[3][i]};
    std::memcpy(to + i * stride, &out, sizeof out);
  }
}

}  // namespace

int Kernels::words(int inputs) const { return divide_up(inputs * element_bytes_, sizeof(Word)); }

int Kernels::panels(int outputs) const { return divide_up(outputs, isa_.panel_columns); }

int Kernels::padded_head_dim(int dim) const { return divide_up(dim, kHeadAlignment) * kHeadAlignment; }

int64_t Kernels::row_bytes(RowFormat format) const {
  if (!format.bits) return format.inputs * element_bytes_;
  return divide_up(level_words(format) + side_words(format), 4) * 4 * sizeof(Word);
}

int Kernels::column_words(RowFormat format) const {
  if (!format.bits) return words(format.inputs);
  return level_words(format) + divide_up(side_words(format), format.shared ? isa_.lanes : 1);
}

int64_t Kernels::matrix_bytes(int outputs, RowFormat format) const {
  return int64_t(panels(outputs)) * isa_.panel_columns * column_words(format) * sizeof(Word);
}

int64_t Kernels::matrices_bytes(ExpertFormat format) const {
  return matrix_bytes(format.first_outputs(), format.gated) + matrix_bytes(format.gated.inputs, format.down);
}

// An expert is its gate and up matrices, sharing each panel half and half, its down matrix, any order, and any biases.
int64_t Kernels::expert_bytes(ExpertFormat format) const {
  const int width = format.gated.inputs;
  return matrices_bytes(format) + (format.ordered ? width * sizeof(int32_t) : 0) +
         (format.biased ? divide_up(format.first_outputs() + width, 16) * 16 * sizeof(float) : 0);
}

// `source(column)` gives that column's weights, or null for padding. The next panel's are `ahead_rows` further on.
template <class Source>
void Kernels::pack_panel(int panel, RowFormat format, int ahead_rows, void* packed, const Source& source) const {
  const ptrdiff_t columns = isa_.panel_columns, word_count = column_words(format), size = row_bytes(format);
  const int whole_words = format.shared ? level_words(format) : format.bits ? word_count : size / sizeof(Word);
  std::vector<Word> zeros;
  const char* from[task_sizes::kMostColumns];
  for (int column = 0; column < columns; ++column) {
    if (!(from[column] = source(column))) zeros.resize(divide_up(size, sizeof(Word))), from[column] = bytes(zeros.data());
  }
  Word* to = static_cast<Word*>(packed) + panel * word_count * columns;
  // Both sides are cold, and processors do not foresee this order. So for each line that is moved, one line of the next
  // panel's rows is asked for, in the order of their addresses, and one of the target.
  int word = 0, ahead_column = 0, ahead_word = 0;
  for (; word + kLineWords <= whole_words; word += kLineWords, to += kLineWords * columns) {
    for (int column = 0; column < columns; column += 4) {
      for (int line = 0; line < 4; ++line) {
        __builtin_prefetch(from[ahead_column] + ahead_rows * size + ahead_word * sizeof(Word), 0, 2);
        __builtin_prefetch(to + (2 * columns + column + line) * kLineWords, 1);
        if ((ahead_word += kLineWords) + kLineWords > whole_words) ahead_word = 0, ++ahead_column;
        transpose_4x4(from + column, word + 4 * line, to + 4 * line * columns + column, columns);
      }
    }
  }
  for (; word < whole_words; ++word)
    for (int column = 0; column < columns; ++column) std::memcpy(to++, from[column] + word * sizeof(Word), sizeof(Word));
  if (format.shared) {
    std::fill_n(to, (word_count - whole_words) * columns, 0);
    for (; word < whole_words + side_words(format); ++word)
      for (int column = 0; column < columns; column += isa_.lanes)
        std::memcpy(to++, from[column] + word * sizeof(Word), sizeof(Word));
    return;
  }
  for (int column = 0; whole_words < word_count && column < columns; ++column) {
    to[column] = 0;
    std::memcpy(to + column, from[column] + whole_words * sizeof(Word), element_bytes_);
  }
}

void Kernels::pack_plain_panel(int panel, const void* weight, int outputs, RowFormat format, void* packed) const {
  const int64_t size = row_bytes(format);
  pack_panel(panel, format, isa_.panel_columns, packed, [&](int column) {
    const int output = panel * isa_.panel_columns + column;
    return output < outputs ? bytes(weight) + output * size : nullptr;
  });
}

void Kernels::pack(const void* weight, int outputs, RowFormat format, void* packed) {
  pool_.run(panels(outputs), [&](int panel) { pack_plain_panel(panel, weight, outputs, format, packed); });
}

void Kernels::pack_expert(ExpertFormat format, const void* gate, const void* up, const void* down, void* blob) {
  const int half = isa_.panel_columns / 2, width = format.gated.inputs, inner = format.down.inputs;
  const int64_t size = row_bytes(format.gated);
  for (int panel = 0; !format.is_gated() && panel < panels(inner); ++panel)
    pack_plain_panel(panel, up, inner, format.gated, blob);
  for (int panel = 0; format.is_gated() && panel < panels(format.first_outputs()); ++panel)
    pack_panel(panel, format.gated, half, blob, [&](int column) {
      const int output = panel * half + column % half;
      return output < inner ? bytes(column < half ? gate : up) + output * size : nullptr;
    });
  for (int panel = 0; panel < panels(width); ++panel)
    pack_plain_panel(panel, down, width, format.down, bytes(blob) + matrix_bytes(format.first_outputs(), format.gated));
}

}  // namespace moesaic
