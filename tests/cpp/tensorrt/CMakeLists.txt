cupola_test(tensorrt cupola_runtime)
