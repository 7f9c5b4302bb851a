#include "backends/tensorrt/library.hpp"

#include <array>

#include "onnx/model.hpp"
#include "platform/system.hpp"

namespace cupola::tensorrt {
namespace {

// As getInferLibVersion gives it, without the patch. Zero where the build found no headers.
constexpr int kHeaders = CUPOLA_TENSORRT_VERSION;
constexpr std::array kMajors = {11, 10};

LibrarySpec spec_of(std::string_view stem) {
  constexpr bool kWindows = std::filesystem::path::preferred_separator == '\\';
  const std::string wanted = kHeaders == 0 ? "10 or 11" : std::to_string(kHeaders / 10000);
  LibrarySpec spec{fmt::format("TensorRT's {}", stem),
                   {},
                   fmt::format("Install TensorRT {}, with `pip install tensorrt` or from NVIDIA's packages, or "
                               "set TENSORRT_ROOT to its folder.",
                               wanted)};
  for (const int major : kMajors) {
    std::string file = kWindows ? fmt::format("{}_{}.dll", stem, major) : fmt::format("lib{}.so.{}", stem, major);
    if (kHeaders == 0 || kHeaders / 10000 == major) {
      spec.files.push_back(std::move(file));
    } else {
      spec.unsuitable.emplace_back(std::move(file), "Cupola was built for TensorRT " + wanted);
    }
  }
  return spec;
}

int version_of(const SharedLibrary& found) {
  return reinterpret_cast<int32_t (*)()>(require_function(found, "getInferLibVersion"))();
}

SharedLibrary open_any() { return open_library(spec_of("nvinfer"), cuda::search_folders()); }

// `found` is what the search for the library gave.
[[noreturn]] void refuse_without_headers(std::string_view found) {
  fail(ErrorKind::Unavailable,
       "This build of Cupola has no TensorRT backend, since it found no NvInfer.h and NvOnnxParser.h of TensorRT 10 or "
       "11 in TENSORRT_ROOT, the CUDA toolkit, the conda prefix, /usr/local or /usr. Install those, which pip's "
       "packages lack, and build Cupola again. {}",
       found);
}

SharedLibrary open_usable() {
  if (kHeaders == 0) {
    std::string found;
    try {
      found = fmt::format("The library itself is at {}.", to_utf8(open_any().path()));
    } catch (const Error& error) {
      found = error.what();
    }
    refuse_without_headers(found);
  }
  const SharedLibrary found = open_any();
  if (version_of(found) < kHeaders) {
    fail(ErrorKind::Unavailable,
         "{} is TensorRT {}, which is older than the headers of {} that Cupola was built with. Install a newer one, or "
         "build Cupola with its headers.",
         to_utf8(found.path()), cuda::dotted_version(version_of(found)), cuda::dotted_version(kHeaders));
  }
  return found;
}

}  // namespace

const SharedLibrary& library() {
  static const Opened<SharedLibrary> opened(open_usable);
  return opened.get();
}

SharedLibrary companion(std::string_view stem) { return cuda::open_companion(library(), spec_of(stem)); }

Finding diagnose() {
  return make_finding("TensorRT", /*required=*/false, [](Finding& finding) {
    try {
      const SharedLibrary found = open_any();
      finding.path = to_utf8(found.path());
      finding.version = cuda::dotted_version(version_of(found));
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it is part of the problem below
    }
    companion("nvonnxparser");
    onnx::require_protobuf();
  });
}

}  // namespace cupola::tensorrt
