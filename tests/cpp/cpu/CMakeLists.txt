cupola_test(cpu cupola_cpu cupola_test_cases)
