cupola_test(ir cupola_ir)
