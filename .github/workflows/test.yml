name: Test

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  test:
    name: make test on ${{ matrix.runner }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - run: make test

  cross-built-demo:
    uses: ./.github/workflows/build-wheels.yml
    with:
      source: csrc
      artifact: cross-built-demo

  native-demo:
    uses: ./.github/workflows/build-wheels.yml
    with:
      source: csrc
      native-arm: true
      artifact: native-demo

  load-on-arm:
    name: The cross-built wheel loads on a real ARM processor
    needs: cross-built-demo
    runs-on: ubuntu-24.04-arm
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v8
        with:
          name: cross-built-demo
          path: wheelhouse
      - uses: ./
        with:
          command: verify
          wheels: wheelhouse/*_aarch64.whl
          args: --load
