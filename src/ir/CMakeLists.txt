cupola_component(ir fmt::fmt)
