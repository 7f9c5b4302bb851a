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
      - uses: ./.github/actions/cuda-headers
      - run: cmake --preset msvc -DPython_EXECUTABLE="$pythonLocation/python.exe"
      - run: cmake --build --preset msvc --parallel
      - run: ctest --preset msvc
      - run: build-msvc/bin/Release/cupola.exe doctor
      - run: cpack --config build-msvc/CPackConfig.cmake -C Release -B dist
      - uses: actions/upload-artifact@v4
        with:
          name: cupola-windows-x64
          path: dist/*.zip

  bridge:
    runs-on: windows-2022
    strategy:
      matrix:
        torch: ["torch==2.11.0 torchvision", "torch torchvision"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install ${{ matrix.torch }}
      - uses: ./.github/actions/cuda-headers
      - run: cmake --preset msvc-torch -DPython_EXECUTABLE="$pythonLocation/python.exe"
      - run: cmake --build --preset msvc-torch --parallel
      - name: Put the DLLs on the path
        run: |
          cygpath -w "$pythonLocation/Lib/site-packages/torch/lib" >>"$GITHUB_PATH"
          cygpath -w "$PWD/build-msvc-torch/bin/Release" >>"$GITHUB_PATH"
      - run: ctest --preset msvc-torch -R bridge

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
