name: tms-wheelkit
description: Build or verify small CUDA wheels for aarch64 and x86_64
branding:
  icon: package
  color: green

inputs:
  command:
    description: build, verify or matrix
    default: build
  source:
    description: The project folder or sdist. verify takes its settings from it.
    default: .
  wheels:
    description: What verify checks, one per line. A wheel, a glob, a folder or name==version.
    default: wheelhouse
  arch:
    description: As --arch. Several values are split by commas or spaces.
  cuda:
    description: As --cuda
  python:
    description: As --python. Without it or the setting, 3.12.
  torch:
    description: As --torch
  gpu:
    description: As --gpu
  output-dir:
    description: As --output-dir
  objects:
    description: As --objects
  shard:
    description: As --shard
  time-limit:
    description: As --time-limit. On GitHub's own runners, 5h30m unless another is given.
  config:
    description: As --config
  args:
    description: Any other flags, quoted as in a shell. Nothing in them is expanded.
  cache:
    description: Keep the toolchain, downloads and compile results in GitHub's cache
    default: "true"

outputs:
  wheels:
    description: The paths of the wheels that passed, one per line
    value: ${{ steps.run.outputs.wheels }}
  report:
    description: The path of the JSON report
    value: ${{ steps.run.outputs.report }}
  matrix:
    description: What the matrix command printed, for fromJSON
    value: ${{ steps.run.outputs.matrix }}

runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v7
      with:
        python-version: "3.12"
        update-environment: false

    - id: install
      name: Install tms-wheelkit
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
      run: |
        venv="$RUNNER_TEMP/tms-wheelkit-$(cksum <<< "$GITHUB_ACTION_PATH" | cut -d ' ' -f 1)"
        if [ ! -x "$venv/bin/tms-wheelkit" ]; then
          "$PYTHON" -I -m venv --clear "$venv"
          # The versions that this commit was tested with; a constraints file cannot hold their hashes.
          sed -n 's/ *\\$//; /^[A-Za-z0-9].*==/p' "$GITHUB_ACTION_PATH/requirements-dev.txt" > "$venv/pins.txt"
          "$venv/bin/python" -I -m pip install --quiet --disable-pip-version-check --no-compile \
            --constraint "$venv/pins.txt" "$GITHUB_ACTION_PATH"
        fi
        echo "python=$venv/bin/python" >> "$GITHUB_OUTPUT"

    - id: cache
      name: Name the cache
      if: inputs.cache == 'true' && inputs.command != 'matrix'
      shell: bash
      env:
        PYTHON: ${{ steps.install.outputs.python }}
        WHEELKIT_INPUTS: ${{ toJSON(inputs) }}
      run: exec "$PYTHON" -P -m tms_wheelkit.cli.action cache

    - id: restore
      if: steps.cache.outputs.prefix != ''
      uses: actions/cache/restore@v6
      with:
        path: ${{ steps.cache.outputs.paths }}
        key: ${{ steps.cache.outputs.prefix }}
        restore-keys: ${{ steps.cache.outputs.prefix }}

    - id: restore-compiled
      if: steps.cache.outputs.compiled-prefix != ''
      uses: actions/cache/restore@v6
      with:
        path: ${{ steps.cache.outputs.compiled-path }}
        key: ${{ steps.cache.outputs.compiled-prefix }}
        restore-keys: ${{ steps.cache.outputs.compiled-prefix }}

    - id: run
      name: Run tms-wheelkit
      shell: bash
      env:
        PYTHON: ${{ steps.install.outputs.python }}
        WHEELKIT_INPUTS: ${{ toJSON(inputs) }}
      run: exec "$PYTHON" -P -m tms_wheelkit.cli.action run 2>&1

    # After a failure or the time limit too, so that the next run goes on.
    - if: >-
        !cancelled() && steps.cache.outputs.compiled-prefix != '' && steps.run.outputs.compiled-key != ''
        && steps.run.outputs.compiled-key != steps.restore-compiled.outputs.cache-matched-key
      uses: actions/cache/save@v6
      with:
        path: ${{ steps.cache.outputs.compiled-path }}
        key: ${{ steps.run.outputs.compiled-key }}

    # The key names what the cache holds, so it is saved only when it has gained something.
    - if: >-
        !cancelled() && steps.cache.outputs.prefix != '' && steps.run.outputs.cache-key != ''
        && steps.run.outputs.cache-key != steps.restore.outputs.cache-matched-key
      uses: actions/cache/save@v6
      with:
        path: ${{ steps.cache.outputs.paths }}
        key: ${{ steps.run.outputs.cache-key }}
