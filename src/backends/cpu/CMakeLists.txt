cupola_component(cpu cupola_fuse cupola_platform hwy::hwy)

if(NOT MSVC)
  # A product fuses with a sum only where the source says so. The inner loops need unrolling to stay in registers,
  # so they are optimised in every configuration.
  target_compile_options(cupola_cpu PRIVATE -ffp-contract=off)
  set_source_files_properties(vector_routines.cpp microkernels.cpp PROPERTIES COMPILE_OPTIONS -O2)
endif()
