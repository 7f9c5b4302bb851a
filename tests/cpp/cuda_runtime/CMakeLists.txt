cupola_test(cuda_runtime cupola_cuda)
