#include "import/zip_archive.hpp"

#include <minizip/unzip.h>

#include <algorithm>
#include <cstring>

#include "ir/error.hpp"
#include "ir/tensor.hpp"

namespace cupola::aten {
namespace {

// minizip reads the mapping through these callbacks, so both see the same bytes.
struct Cursor {
  const MappedFile& file;
  uint64_t position = 0;
};

zlib_filefunc64_def callbacks_for(Cursor& cursor) {
  zlib_filefunc64_def callbacks{};
  callbacks.opaque = &cursor;
  callbacks.zopen64_file = [](voidpf opaque, const void*, int) { return opaque; };
  callbacks.zclose_file = [](voidpf, voidpf) { return 0; };
  callbacks.zerror_file = [](voidpf, voidpf) { return 0; };
  callbacks.ztell64_file = [](voidpf, voidpf stream) -> ZPOS64_T { return static_cast<Cursor*>(stream)->position; };
  callbacks.zread_file = [](voidpf, voidpf stream, void* to, uLong wanted) {
    auto& [file, position] = *static_cast<Cursor*>(stream);
    const uint64_t count = std::min<uint64_t>(wanted, file.size - position);
    if (count > 0) std::memcpy(to, file.data.get() + position, count);
    position += count;
    return static_cast<uLong>(count);
  };
  callbacks.zseek64_file = [](voidpf, voidpf stream, ZPOS64_T offset, int origin) {
    auto& [file, position] = *static_cast<Cursor*>(stream);
    const uint64_t base = origin == ZLIB_FILEFUNC_SEEK_END   ? file.size
                          : origin == ZLIB_FILEFUNC_SEEK_CUR ? position
                                                             : 0;
    if (offset > file.size - base) return -1L;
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

std::optional<MappedFile> read_member(unzFile zip, const unz_file_info64& info, const MappedFile& file) {
  constexpr uint64_t kBestDeflateRatio = 1032;
  if (unzOpenCurrentFile(zip) != UNZ_OK) return std::nullopt;
  const uint64_t start = unzGetCurrentFileZStreamPos64(zip), size = info.uncompressed_size;
  std::optional<MappedFile> member;
  if (info.compression_method != 0) {
    if (size / kBestDeflateRatio <= file.size) member = inflate_member(zip, size);
  } else if (start <= file.size && size <= file.size - start) {
    member = MappedFile{{file.data, file.data.get() + start}, size};
  }
  unzCloseCurrentFile(zip);
  // PyTorch can be told to leave the checksums zero.
  if (!member || info.crc == 0) return member;
  return crc32_z(0, reinterpret_cast<const Bytef*>(member->data.get()), size) == info.crc ? member : std::nullopt;
}

}  // namespace

std::map<std::string, MappedFile> read_zip(const std::filesystem::path& path) {
  const MappedFile file = map_file(path);
  Cursor cursor{file};
  zlib_filefunc64_def callbacks = callbacks_for(cursor);
  const std::unique_ptr<void, decltype(&unzClose)> zip(unzOpen2_64("", &callbacks), unzClose);
  if (!zip) {
    const bool starts_well = file.size >= 2 && std::memcmp(file.data.get(), "PK", 2) == 0;
    fail(ErrorKind::BadFile, "'{}' is {}", to_utf8(path),
         starts_well ? "truncated or damaged: its ZIP directory is missing" : "not a .pt2 file: it is no ZIP archive");
  }
  std::map<std::string, MappedFile> members;
  std::string name(UINT16_MAX, '\0');
  for (int status = unzGoToFirstFile(zip.get()); status != UNZ_END_OF_LIST_OF_FILE;
       status = unzGoToNextFile(zip.get())) {
    unz_file_info64 info{};
    if (status != UNZ_OK ||
        unzGetCurrentFileInfo64(zip.get(), &info, name.data(), UINT16_MAX, nullptr, 0, nullptr, 0) != UNZ_OK) {
      fail(ErrorKind::BadFile, "'{}' is damaged: its ZIP directory is unreadable", to_utf8(path));
    }
    const std::string member_name = name.substr(0, info.size_filename);
    const auto member = read_member(zip.get(), info, file);
    if (!member) fail(ErrorKind::BadFile, "'{}' is damaged in '{}'", to_utf8(path), member_name);
    members.emplace(member_name, *member);
  }
  return members;
}

}  // namespace cupola::aten
