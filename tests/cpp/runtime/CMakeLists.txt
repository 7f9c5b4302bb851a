cupola_test(runtime cupola_runtime)
