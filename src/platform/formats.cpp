#include "platform/formats.hpp"

#include <algorithm>
#include <utility>

namespace cupola {

bool is_sane_shape(std::span<const int64_t> shape) {
  double count = 1;
  for (const int64_t size : shape) count *= static_cast<double>(std::max<int64_t>(size, 1));
  return shape.size() <= kMostTensorAxes && count <= 0x1p50 &&
         std::ranges::none_of(shape, [](int64_t size) { return size < 0; });
}

std::string_view kind_of_file(std::string_view bytes) {
  constexpr std::string_view kPage = "a web page, as a failed download leaves";
  constexpr std::pair<std::string_view, std::string_view> kStarts[] = {
      {"version https://git-lfs", "a Git LFS pointer: fetch the real file with `git lfs pull`"},
      {"\x1f\x8b", "compressed with gzip: unpack it first"},
      {"\x28\xb5\x2f\xfd", "compressed with zstd: unpack it first"},
      {"\3757zXZ", "compressed with xz: unpack it first"},
      {"BZh", "compressed with bzip2: unpack it first"},
      {"<!DOCTYPE", kPage},
      {"<!doctype", kPage},
      {"<html", kPage},
      {"\211CUPOLA\n", "a Cupola engine"},
      {"\211CUPOLA\r\n", "a Cupola engine whose line ends were converted: copy it as a binary file"},
      {"\223NUMPY", "a .npy file"},
      {"\x80\x02\x8a\x0a", "an old checkpoint of torch.save, and Cupola never unpickles"},
      {"\x80\x04\x95", "a pickle, and Cupola never unpickles"},
      {"\x80\x05\x95", "a pickle, and Cupola never unpickles"},
      {"PK\3\4", "a ZIP archive, as np.savez, torch.save and torch.export.save write"}};
  if (bytes.empty()) return "empty";
  for (const auto& [start, kind] : kStarts) {
    if (bytes.starts_with(start)) return kind;
  }
  return {};
}

}  // namespace cupola
