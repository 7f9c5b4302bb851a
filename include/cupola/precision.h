/* The data that lower precision is measured on. docs/precision.md has the settings that go with it. */
#ifndef CUPOLA_PRECISION_H
#define CUPOLA_PRECISION_H

#include <cupola/cupola.h>

#ifdef __cplusplus
extern "C" {
#endif

/* NOLINTBEGIN(modernize-*, performance-enum-size): this header is C. */

typedef enum cupola_batch_use {
  CUPOLA_BATCH_CALIBRATION = 0, /* like the data that the engine will meet: it sets the ranges of INT8 and FP8 */
  CUPOLA_BATCH_EXAMPLE = 1 /* stands in for calibration data, where there is none, for float16 and narrow weights */
} cupola_batch_use;

/* Copies one batch: the model's tensor inputs in order, in host memory. Any after those, such as labels, are ignored.
 * Batches may have any number of samples, and floats or integers of any width. Together they may take 4 GiB. */
CUPOLA_API cupola_status cupola_settings_add_batch(cupola_settings* settings, cupola_batch_use use,
                                                   const cupola_tensor* inputs, size_t input_count);
CUPOLA_API cupola_status cupola_settings_clear_batches(cupola_settings* settings);

/* NOLINTEND(modernize-*, performance-enum-size) */

#ifdef __cplusplus
}
#endif

#endif
