cupola_component(lower cupola_import cupola_ir)
