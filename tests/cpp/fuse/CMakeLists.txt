cupola_test(fuse cupola_test_cases)
