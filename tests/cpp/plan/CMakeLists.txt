cupola_test(plan cupola_plan)
