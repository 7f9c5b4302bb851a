cupola_test(cpu cupola_cpu cupola_passes cupola_test_cases)

# The library lies beside its headers. It is not built for the sanitizers, or for another processor.
get_target_property(root cupola_cpu ONEDNN_ROOT)
if(root AND NOT CUPOLA_SANITIZE AND NOT CMAKE_CROSSCOMPILING)
  set_tests_properties(cpu PROPERTIES ENVIRONMENT "ONEDNN_ROOT=${root}")
endif()
