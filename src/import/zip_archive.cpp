#include "import/zip_archive.hpp"

#include <minizip/unzip.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <optional>
#include <utility>
#include <vector>

#include "ir/error.hpp"
#include "ir/tensor.hpp"
#include "platform/formats.hpp"

namespace cupola::aten {
namespace {

// A size or an offset of 4 GB or more is this in the directory, and has its real value in an extra field. The minizip
// of Debian 12 overlooks that field on 64-bit machines, so it is applied here to whatever still has this value.
constexpr uint64_t kInExtraField = 0xFFFFFFFF;

struct Entry {
  std::string path;
  unz_file_info64 info;
  uint64_t wide_offset = kInExtraField;
};

void apply_wide_values(std::string_view extra, Entry& entry) {
  constexpr uint16_t kZip64 = 1;
  std::vector<uint64_t> values;  // of these, those that are wide: the size, the compressed size and the offset
  for (std::array<uint16_t, 2> head{}; extra.size() >= sizeof(head);) {
    std::memcpy(head.data(), extra.data(), sizeof(head));
    const std::string_view field = extra.substr(sizeof(head), head[1]);
    extra.remove_prefix(sizeof(head) + field.size());
    if (head[0] != kZip64 || field.size() < sizeof(uint64_t)) continue;
    values.resize(field.size() / sizeof(uint64_t));
    std::memcpy(values.data(), field.data(), values.size() * sizeof(uint64_t));
  }
  size_t next = 0;
  for (ZPOS64_T* size : {&entry.info.uncompressed_size, &entry.info.compressed_size}) {
    if (*size == kInExtraField && next < values.size()) *size = values[next++];
  }
  if (next < values.size()) entry.wide_offset = values.back();
}

// minizip reads the mapping through these callbacks, so both see the same bytes.
struct Cursor {
  const MappedFile& file;
  uint64_t position = 0;
  // While a member is being read: its wide offset, and what minizip's positions lack once it has looked for that.
  uint64_t wide_offset = kInExtraField, bias = 0;
  bool inflating = false;  // then it may read ahead past the end, not knowing a wide size
};

zlib_filefunc64_def callbacks_for(Cursor& cursor) {
  zlib_filefunc64_def callbacks{};
  callbacks.opaque = &cursor;
  callbacks.zopen64_file = [](voidpf opaque, const void*, int) { return opaque; };
  callbacks.zclose_file = [](voidpf, voidpf) { return 0; };
  callbacks.zerror_file = [](voidpf, voidpf) { return 0; };
  callbacks.ztell64_file = [](voidpf, voidpf stream) -> ZPOS64_T { return static_cast<Cursor*>(stream)->position; };
  callbacks.zread_file = [](voidpf, voidpf stream, void* to, uLong wanted) {
    auto& [file, position, wide_offset, bias, inflating] = *static_cast<Cursor*>(stream);
    const uint64_t count = std::min<uint64_t>(wanted, file.size - position);
    if (count > 0) std::memcpy(to, file.data.get() + position, count);
    position += count;
    if (inflating) std::fill_n(static_cast<char*>(to) + count, wanted - count, 0);
    return inflating ? wanted : static_cast<uLong>(count);
  };
  callbacks.zseek64_file = [](voidpf, voidpf stream, ZPOS64_T offset, int origin) {
    auto& [file, position, wide_offset, bias, inflating] = *static_cast<Cursor*>(stream);
    if (origin == ZLIB_FILEFUNC_SEEK_SET) {
      if (const uint64_t wide = std::exchange(wide_offset, kInExtraField); offset == kInExtraField)
        bias = wide - offset;
      offset += bias;
    }
    const uint64_t base = origin == ZLIB_FILEFUNC_SEEK_END   ? file.size
                          : origin == ZLIB_FILEFUNC_SEEK_CUR ? position
                                                             : 0;
    if (base + offset > file.size) return -1L;  // a step back wraps round
    position = base + offset;
    return 0L;
  };
  return callbacks;
}

std::optional<MappedFile> inflate_member(unzFile zip, uint64_t size) {
  constexpr uint64_t kChunk = 1 << 30;
  const MappedFile member{Tensor::allocate(DType::U8, {static_cast<int64_t>(size)}).data, size};
  for (uint64_t done = 0; done < size; done += kChunk) {
    const auto count = static_cast<unsigned>(std::min(kChunk, size - done));
    if (unzReadCurrentFile(zip, member.data.get() + done, count) != static_cast<int>(count)) return std::nullopt;
  }
  return member;
}

std::optional<MappedFile> read_member(unzFile zip, const Entry& entry, Cursor& cursor) {
  const MappedFile& file = cursor.file;
  const unz_file_info64& info = entry.info;
  cursor.wide_offset = entry.wide_offset;
  if (unzOpenCurrentFile(zip) != UNZ_OK) return std::nullopt;
  const uint64_t start = unzGetCurrentFileZStreamPos64(zip) + cursor.bias, size = info.uncompressed_size;
  std::optional<MappedFile> member;
  if (info.compression_method != 0) {
    cursor.inflating = true;
    member = inflate_member(zip, size);
    cursor.inflating = false;
  } else if (start <= file.size && size <= file.size - start) {
    member = MappedFile{{file.data, file.data.get() + start}, size};
  }
  unzCloseCurrentFile(zip);
  cursor.bias = 0;
  // PyTorch can be told to leave the checksums zero.
  if (!member || info.crc == 0) return member;
  return crc32_z(0, reinterpret_cast<const Bytef*>(member->data.get()), size) == info.crc ? member : std::nullopt;
}

// Calls `visit` with the directory entry of each member, which is then the current one.
template <class Visit>
void for_each_member(unzFile zip, std::string_view name, const Visit& visit) {
  std::string path(UINT16_MAX, '\0'), extra(UINT16_MAX, '\0');
  for (int status = unzGoToFirstFile(zip); status != UNZ_END_OF_LIST_OF_FILE; status = unzGoToNextFile(zip)) {
    unz_file_info64 info{};
    if (status != UNZ_OK ||
        unzGetCurrentFileInfo64(zip, &info, path.data(), UINT16_MAX, extra.data(), UINT16_MAX, nullptr, 0) != UNZ_OK) {
      fail(ErrorKind::BadFile, "'{}' is damaged: its ZIP directory is unreadable", name);
    }
    Entry entry{path.substr(0, info.size_filename), info};
    apply_wide_values(std::string_view(extra).substr(0, info.size_file_extra), entry);
    visit(entry);
  }
}

// From the directory alone, so that no member is read first.
void check_limits(unzFile zip, uint64_t file_bytes, std::string_view name) {
  constexpr uint64_t kMostMembers = 1'000'000, kEncrypted = 1;
  uint64_t count = 0, stored_left = file_bytes, inflated_left = expansion_limit(file_bytes);
  for_each_member(zip, name, [&](const Entry& entry) {
    const unz_file_info64& info = entry.info;
    if (++count > kMostMembers) fail(ErrorKind::BadFile, "'{}' has more than {} members", name, kMostMembers);
    if ((info.flag & kEncrypted) != 0) fail(ErrorKind::BadFile, "'{}' is encrypted", name);
    const bool deflated = info.compression_method == Z_DEFLATED;
    if (!deflated && info.compression_method != 0) {
      fail(ErrorKind::BadFile, "'{}' uses ZIP compression method {} for '{}'; only deflate is read", name,
           info.compression_method, entry.path);
    }
    // Members that overlap could be read again and again.
    const uint64_t stored = deflated ? info.compressed_size : info.uncompressed_size;
    if (stored > stored_left) fail(ErrorKind::BadFile, "'{}' is damaged: its members do not fit in it", name);
    stored_left -= stored;
    if (!deflated) return;
    if (info.uncompressed_size >= kInExtraField) {
      fail(ErrorKind::BadFile, "'{}' compresses '{}', which has 4 GB or more: store it without compression", name,
           entry.path);
    }
    if (info.uncompressed_size > inflated_left) {
      fail(ErrorKind::BadFile, "'{}' would inflate to more than the limit of {} bytes: store it without compression",
           name, expansion_limit(file_bytes));
    }
    inflated_left -= info.uncompressed_size;
  });
}

}  // namespace

Members read_zip(const MappedFile& file, std::string_view name) {
  Cursor cursor{file};
  zlib_filefunc64_def callbacks = callbacks_for(cursor);
  const std::unique_ptr<void, decltype(&unzClose)> zip(unzOpen2_64("", &callbacks), unzClose);
  if (!zip && file.text().starts_with("PK")) {
    fail(ErrorKind::BadFile, "'{}' is truncated or damaged: its ZIP directory is missing", name);
  }
  if (!zip) {
    const std::string_view kind = kind_of_file(file.text());
    fail(ErrorKind::BadFile, "'{}' is not a .pt2 file: it is {}", name, kind.empty() ? "no ZIP archive" : kind);
  }
  check_limits(zip.get(), file.size, name);
  Members members;
  for_each_member(zip.get(), name, [&](const Entry& entry) {
    const auto member = read_member(zip.get(), entry, cursor);
    if (!member) fail(ErrorKind::BadFile, "'{}' is damaged in '{}'", name, entry.path);
    members.emplace(entry.path, *member);
  });
  return members;
}

}  // namespace cupola::aten
