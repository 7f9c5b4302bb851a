cupola_component(fuse cupola_ir)
