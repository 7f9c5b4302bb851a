#pragma once

#error "Cupola has no INT8 calibration yet: remove the calibrator, and run the model in float16 or bfloat16"
