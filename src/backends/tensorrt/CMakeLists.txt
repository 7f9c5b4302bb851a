# The backend opens TensorRT at run time, so the build needs only its headers. Without them it says what is missing.
include(headers.cmake)
cupola_component(tensorrt cupola_cuda cupola_onnx)
cupola_use_headers(cupola_tensorrt "${CUPOLA_TENSORRT_INCLUDE_DIR}")
target_compile_definitions(cupola_tensorrt PRIVATE CUPOLA_TENSORRT_VERSION=${CUPOLA_TENSORRT_VERSION})
