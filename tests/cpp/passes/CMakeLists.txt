cupola_test(passes cupola_passes cupola_plan cupola_cpu)
