// A piece is a band of rows by a block of columns. oneDNN makes its sums in scratch memory, and the epilogue runs on
// them while they are in cache. The pieces depend on the shape alone, so results do not depend on the threads.
#include "backends/cpu/onednn_product.hpp"

#include <algorithm>
#include <bit>
#include <map>
#include <tuple>

#include "backends/cpu/epilogue.hpp"
#include "backends/cpu/narrow_product.hpp"
#include "backends/cpu/onednn_library.hpp"
#include "backends/cpu/product.hpp"
#include "platform/system.hpp"

namespace cupola::cpu {
namespace {

using onednn::Primitive;

constexpr int64_t kLeastBlockColumns = 64, kMostBlockColumns = 256, kBlockWeights = 1 << 16;
constexpr int64_t kLeastBandRows = 64, kMostPieceSums = 1 << 15, kMostPieceWork = 1 << 24;
constexpr int64_t kStripRows = 12;
// Fewer multiplications than this cannot repay the library's cost for each call. Reading the weights counts as rows.
constexpr int64_t kLeastWork = 1 << 20, kRowsPerRead = 16;

bool is_static(std::span<const Expr> sizes) { return std::ranges::all_of(sizes, &Expr::is_constant); }

std::vector<int64_t> constants(std::span<const Expr> sizes) { return evaluate(sizes, {}); }

// Every primitive is made with the kernel, so only the batch and a matmul's rows may vary.
bool suits_onednn(const Group& group) {
  const auto* conv = std::get_if<ConvCore>(&group.core);
  if ((conv == nullptr && !std::holds_alternative<MatMulCore>(group.core)) || !has_packable_weights(group))
    return false;
  const Operand& x = *operands_of(group.core)[0];
  const Window weights = weights_of(group, {});
  const DType type = group.slots[x.slot].dtype;
  const int64_t depth = weights.shape[2];
  const bool in_floats = (type == DType::F32 || type == DType::BF16) && weights.dtype == type;
  const bool in_bytes = is_narrow(group) && is_integer(type) && weights.dtype == DType::I8 && depth <= kLongestByteSum;
  if ((!in_floats && !in_bytes) || weights.shape[0] * weights.shape[1] * depth == 0) return false;
  if (conv == nullptr) {
    const Expr& step = x.strides[1];
    return weights.shape[0] == 1 && x.strides[2] == 1 && step.is_constant() &&
           (step.constant() >= depth || x.shape[1] == 1);
  }
  const Operand image{.shape = {x.shape.begin() + 1, x.shape.end()},
                      .strides = {x.strides.begin() + 1, x.strides.end()}};
  return is_static(image.shape) && element_count(image.shape) != 0 && image.is_dense() &&
         is_static(std::span(conv->output).subspan(1));
}

// From dense [outer, spatial..., channels] to oneDNN's order of axes.
Window channels_second(DType dtype, const std::vector<int64_t>& shape) {
  Window window{.dtype = dtype, .shape = shape, .strides = constants(dense_strides(Shape(shape.begin(), shape.end())))};
  for (auto* axes : {&window.shape, &window.strides}) std::rotate(axes->begin() + 1, axes->end() - 1, axes->end());
  return window;
}

// Rows of one matrix, or whole lines of one image.
struct Band {
  int64_t row, rows, input_offset;
  // For a whole block of columns, and for the last block.
  std::shared_ptr<const Primitive> whole, last;

  const Primitive& primitive(bool is_last) const { return is_last ? *last : *whole; }
};

struct Blocks {
  int64_t columns, width;
  size_t packed_stride = 0;

  int64_t count() const { return divide_up(columns, width); }
  int64_t width_of(int64_t block) const { return std::min(width, columns - block * width); }
};

class OneDnnJob final : public Job {
 public:
  // `bands` cover the first matrix or image.
  OneDnnJob(const Group& group, Sizes sizes, std::vector<Band> bands, const Blocks& blocks)
      : input_(Window::of(*operands_of(group.core)[0], group, sizes)),
        weights_(weights_of(group, {})),
        bands_(std::move(bands)),
        blocks_(blocks),
        rows_(bands_.back().row + bands_.back().rows),
        epilogue_(group, sizes, kStripRows, std::min(blocks.width, kMostBlockColumns)) {
    size_t library_bytes = 0;
    for (const Band& band : bands_) {
      most_rows_ = std::max(most_rows_, band.rows);
      library_bytes = std::max({library_bytes, band.whole->scratch_bytes(), band.last->scratch_bytes()});
    }
    layout_.reserve(epilogue_.scratch_bytes());
    // The epilogue reads whole vectors.
    sums_offset_ = layout_.reserve((most_rows_ * blocks.width + microkernels().lanes) * sizeof(float));
    library_offset_ = layout_.reserve(library_bytes);
  }

  size_t scratch_bytes() const override { return layout_.bytes(); }

  void run(const Call& call) const override {
    const int64_t bands = input_.shape[0] * std::ssize(bands_), blocks = blocks_.count();
    // Each thread reads all of the smaller operand, and only its share of the other.
    const bool by_rows = input_.shape[0] * rows_ >= blocks_.columns;
    const int64_t cost = std::max(most_rows_, kRowsPerRead) * blocks_.width * (weights_.shape[2] + 32) / 16;
    parallel_runs(bands * blocks, cost, [&](int64_t first, int64_t last, int thread) {
      for (int64_t piece = first; piece < last; ++piece) {
        run_piece(call, call.scratch_of(thread), by_rows ? piece / blocks : piece % bands,
                  by_rows ? piece % blocks : piece / bands);
      }
    });
  }

 private:
  void run_piece(const Call& call, std::byte* scratch, int64_t band_number, int64_t block) const {
    const int64_t batch = band_number / std::ssize(bands_), width = blocks_.width_of(block);
    const Band& band = bands_[band_number % std::ssize(bands_)];
    const Block sums{scratch + sums_offset_, width};
    band.primitive(block + 1 == blocks_.count())
        .run(input_.block(call, batch * input_.strides[0] + band.input_offset, 0, 1).data,
             static_cast<const std::byte*>(call.slots[weights_.slot]) + block * blocks_.packed_stride, sums.data,
             scratch + library_offset_);
    Epilogue::Runner epilogue(epilogue_, call, scratch);
    for (int64_t c = 0; c < width; c += kMostBlockColumns) {
      for (int64_t r = 0; r < band.rows; r += kStripRows) {
        epilogue.run(sums.from(r, c, sizeof(float)), batch * rows_ + band.row + r, std::min(kStripRows, band.rows - r),
                     block * blocks_.width + c, std::min(kMostBlockColumns, width - c));
      }
    }
  }

  Window input_, weights_;
  std::vector<Band> bands_;
  Blocks blocks_;
  int64_t rows_, most_rows_ = 0;
  Epilogue epilogue_;
  Layout layout_;
  size_t sums_offset_ = 0, library_offset_ = 0;
};

class OneDnnKernel final : public CpuKernel {
 public:
  explicit OneDnnKernel(Group group)
      : group_(std::move(group)),
        input_(*operands_of(group_.core)[0]),
        input_type_(group_.slots[input_.slot].dtype),
        weights_(weights_of(group_, {})) {
    const auto* conv = std::get_if<ConvCore>(&group_.core);
    const int64_t depth = weights_.shape[2], columns = weights_.shape[0] * weights_.shape[1];
    const int64_t width = std::min(round_up(divide_up(kBlockWeights, depth), kLeastBlockColumns), kMostBlockColumns);
    // oneDNN cannot read only some of an image's channels, so groups stay together.
    blocks_ = {columns, conv != nullptr && conv->attr.groups > 1 ? columns : std::min(width, columns)};
    const int64_t most_rows =
        std::max(std::min(kMostPieceSums, kMostPieceWork / depth) / blocks_.width, kLeastBandRows);
    conv != nullptr ? cut_image(*conv, most_rows) : cut_matrix(most_rows);
    blocks_.packed_stride = round_up(static_cast<int64_t>(bands_[0].whole->packed_bytes()), 64);
    packing_name_ = fmt::format("onednn: {} columns from {}, {}, then {}", columns, weights_.offset,
                                bands_[0].whole->packing_name(), bands_[0].last->packing_name());
  }

  std::optional<Packing> packing(int slot) const override {
    if (slot != weights_.slot) return std::nullopt;
    const auto pack = [band = bands_[0], blocks = blocks_, weights = weights_](const std::byte* from, std::byte* to) {
      for (int64_t block = 0; block < blocks.count(); ++block) {
        const int64_t start = weights.offset + block * blocks.width * weights.strides[1];
        band.primitive(block + 1 == blocks.count())
            .pack(from + start * size_of(weights.dtype), to + block * blocks.packed_stride);
      }
    };
    return Packing{packing_name_, (blocks_.count() - 1) * blocks_.packed_stride + bands_[0].last->packed_bytes(), pack};
  }

  std::unique_ptr<Job> bind(Sizes sizes) const override {
    if (input_.shape[1].is_constant()) return std::make_unique<OneDnnJob>(group_, sizes, bands_, blocks_);
    std::vector<Band> bands;
    const int64_t rows = evaluate(input_.shape[1], sizes);
    int64_t row = 0;
    for (const Band& kind : bands_) {
      for (; row + kind.rows <= rows; row += kind.rows)
        bands.push_back({row, kind.rows, row * input_.strides[1].constant(), kind.whole, kind.last});
    }
    return std::make_unique<OneDnnJob>(group_, sizes, std::move(bands), blocks_);
  }

 private:
  // What tells the primitives of two bands apart: the lines of results and of inputs, and the padding before them.
  using Kind = std::tuple<int64_t, int64_t, int64_t>;

  // The first band's primitives choose how the weights are packed.
  void add_band(Band band, const Kind& kind, const std::function<Primitive::Shapes(int64_t width)>& shapes_for) {
    const auto [known, is_new] = band_of_kind_.try_emplace(kind, bands_.size());
    const auto make = [&](bool is_last) {
      return make_primitive(shapes_for(blocks_.width_of(is_last ? blocks_.count() - 1 : 0)),
                            bands_.empty() ? nullptr : &bands_[0].primitive(is_last));
    };
    band.whole = is_new ? make(false) : bands_[known->second].whole;
    band.last = !is_new ? bands_[known->second].last : blocks_.columns % blocks_.width == 0 ? band.whole : make(true);
    bands_.push_back(std::move(band));
  }

  // Where the rows vary, there is one band for each power of two, from which `bind` makes up any number.
  void cut_matrix(int64_t most_rows) {
    const int64_t depth = weights_.shape[2], step = std::max(input_.strides[1].constant(), depth);
    const auto add = [&](int64_t row, int64_t rows) {
      add_band({row, rows, row * step}, {rows, rows, 0}, [&](int64_t width) -> Primitive::Shapes {
        const std::vector strides = {weights_.strides[2], std::max<int64_t>(weights_.strides[1], 1)};
        return {{.dtype = input_type_, .shape = {rows, depth}, .strides = {step, 1}},
                {.dtype = weights_.dtype, .shape = {depth, width}, .strides = strides},
                {.shape = {rows, width}, .strides = {width, 1}}};
      });
    };
    if (!input_.shape[1].is_constant()) {
      for (auto rows = static_cast<int64_t>(std::bit_floor<uint64_t>(most_rows)); rows > 0; rows /= 2) add(0, rows);
      return;
    }
    const int64_t rows = input_.shape[1].constant(), height = divide_up(rows, divide_up(rows, most_rows));
    for (int64_t row = 0; row < rows; row += height) add(row, std::min(height, rows - row));
  }

  void cut_image(const ConvCore& conv, int64_t most_rows) {
    std::vector<int64_t> input = constants(std::span(input_.shape).subspan(1)),
                         output = constants(std::span(conv.output).subspan(1)), filter = constants(conv.weight.shape);
    const int64_t lines = output[0], input_lines = input[0];
    const int64_t pixels = element_count(std::span(conv.output).subspan(2, output.size() - 2)).constant();
    const int64_t line_stride = element_count(std::span(input_.shape).subspan(2)).constant();
    const int64_t height = divide_up(lines, divide_up(lines, std::max<int64_t>(most_rows / pixels, 1)));
    input.insert(input.begin(), 1);
    output.insert(output.begin(), 1);
    ConvAttr attr = conv.attr;
    for (int64_t line = 0; line < lines; line += height) {
      output[1] = std::min(height, lines - line);
      const int64_t top = line * attr.stride[0] - conv.attr.pad_before[0];
      const int64_t bottom = top + (output[1] - 1) * attr.stride[0] + (filter[1] - 1) * attr.dilation[0] + 1;
      const int64_t first = std::max<int64_t>(top, 0), end = std::min(bottom, input_lines);
      if (first >= end) fail(ErrorKind::Unsupported, "some lines read nothing but padding");
      std::tie(input[1], attr.pad_before[0], attr.pad_after[0]) = std::tuple(end - first, first - top, bottom - end);
      const Band band{line * pixels, output[1] * pixels, first * line_stride};
      add_band(band, {output[1], input[1], first - top}, [&](int64_t width) -> Primitive::Shapes {
        output.back() = width;
        filter[0] = width / attr.groups;
        Window weights = channels_second(weights_.dtype, filter);
        if (attr.groups > 1) {
          weights.strides.insert(weights.strides.begin(), filter[0] * weights.strides[0]);
          weights.shape.insert(weights.shape.begin(), attr.groups);
        }
        return {channels_second(input_type_, input), weights, channels_second(DType::F32, output), attr};
      });
    }
  }

  Group group_;
  Operand input_;
  DType input_type_;
  Window weights_;
  Blocks blocks_{};
  std::vector<Band> bands_;
  std::map<Kind, size_t> band_of_kind_;
  std::string packing_name_;
};

}  // namespace

std::shared_ptr<const Kernel> make_onednn_kernel(const Group& group) {
  if (!suits_onednn(group) || product_shape(group)[0] == 0) return nullptr;
  return std::make_shared<OneDnnKernel>(group);
}

std::optional<Tactic> onednn_tactic(const Group& group, Sizes hints) {
  if (environment_variable("CUPOLA_NO_ONEDNN") == "1" || !suits_onednn(group)) return std::nullopt;
  const std::vector<int64_t> shape = evaluate(product_shape(group), hints);
  if (std::max(shape[0], kRowsPerRead) * shape[1] < kLeastWork / weights_of(group, {}).shape[2]) return std::nullopt;
  const LibraryInfo* library = onednn::find_library();
  if (library == nullptr) return std::nullopt;
  // With the version in its name, another version is checked and timed afresh.
  return Tactic{.name = "onednn " + library->version,
                .build = [&group] { return make_onednn_kernel(group); },
                .prepares_each_size = true};
}

}  // namespace cupola::cpu
