if(TARGET cupola_cuda)
  cupola_test(cuda cupola_cuda cupola_cpu cupola_test_cases)
endif()
