/* Compiles model.pt2, runs it on one row of 16 numbers, and prints the row of 8 that results.
 * It is built for the MSVC ABI with no Windows SDK, so it declares what it takes from the C runtime. */
#include <cupola/cupola.h>

int printf(const char* format, ...);
void exit(int status);
int _fltused; /* MSVC's ABI asks for this wherever floats are used */

static void check(cupola_status status) {
  if (status == CUPOLA_OK) return;
  printf("%s\n", cupola_last_error());
  exit((int)status);
}

static int count_call(void* calls, const char* phase, int32_t done, int32_t total) {
  ++*(int*)calls;
  return phase == NULL || done > total;
}

void start(void) {
  int calls = 0;
  const cupola_compile_options options = {.struct_size = sizeof options, .progress = count_call, .user = &calls};
  cupola_program* program = NULL;
  cupola_engine* engine = NULL;
  check(cupola_program_load("model.pt2", &program));
  check(cupola_compile(program, &options, &engine));
  cupola_program_destroy(program);

  float x[16], y[8];
  int64_t x_shape[] = {1, 16}, y_shape[] = {1, 8};
  for (int i = 0; i < 16; ++i) x[i] = (float)(i % 7) / 4;
  const cupola_dtype float32 = {CUPOLA_TYPE_FLOAT, 32, 1};
  const cupola_tensor input = {x, cupola_engine_device(engine), 2, float32, x_shape, NULL, 0};
  const cupola_tensor output = {y, cupola_engine_device(engine), 2, float32, y_shape, NULL, 0};
  check(cupola_engine_run(engine, &input, 1, &output, 1, NULL));
  cupola_engine_destroy(engine);

  printf("%s %d", cupola_dtype_name(float32), calls);
  for (int i = 0; i < 8; ++i) printf(" %.9g", y[i]);
  exit(0);
}
