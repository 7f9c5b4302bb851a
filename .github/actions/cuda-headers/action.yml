name: Install NVIDIA's headers
description: Takes them from pip where there is no toolkit
runs:
  using: composite
  steps:
    - shell: bash
      run: |
        python -m pip install scikit-build-core
        PYTHONPATH=python/build_backend python -c 'import cupola_build; print(*cupola_build.header_wheels(), end="")' |
          xargs -r python -m pip install
