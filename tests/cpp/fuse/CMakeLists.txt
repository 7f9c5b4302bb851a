cupola_test(fuse cupola_fuse)
