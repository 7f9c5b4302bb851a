cupola_component(onnx cupola_ir cupola_passes cupola_platform)
include(schema.cmake)
