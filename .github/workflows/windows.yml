# The native build. docs/platforms.md says what has been run.
name: Windows

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  library:
    runs-on: windows-2022
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install NVIDIA's headers
        run: |
          python -m pip install scikit-build-core
          PYTHONPATH=python/build_backend python -c 'import cupola_build; print(*cupola_build.header_wheels(), end="")' |
            xargs -r python -m pip install
      - run: cmake --preset msvc -DPython_EXECUTABLE="$pythonLocation/python.exe"
      - run: cmake --build --preset msvc --parallel
      - run: ctest --preset msvc
      - run: cmake --install build-msvc --config Release --prefix dist/cupola --component core
      - run: dist/cupola/bin/cupola.exe doctor
      - uses: actions/upload-artifact@v4
        with:
          name: cupola-windows-x64
          path: dist/cupola

  wheel:
    runs-on: windows-2022
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip wheel --no-deps --wheel-dir dist .
      - run: python -m pip install dist/*.whl numpy pytest
      - run: python -m pytest tests/python/test_compile.py tests/python/test_save_and_load.py
      - uses: actions/upload-artifact@v4
        with:
          name: cupola-windows-wheel
          path: dist/*.whl
