name: Test

on:
  push:
    branches: [main]
  pull_request:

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
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: actions/setup-python@5fda3b95a4ea91299a34e894583c3862153e4b97 # v7.0.0
        with:
          python-version: "3.11"
      - run: make test

  cross-built-demo:
    uses: ./.github/workflows/build-wheels.yml # zizmor: ignore[self-repository]
    with:
      source: csrc
      artifact: cross-built-demo

  native-demo:
    uses: ./.github/workflows/build-wheels.yml # zizmor: ignore[self-repository]
    with:
      source: csrc
      native-arm: true
      artifact: native-demo

  load-on-arm:
    name: The cross-built wheel loads on a real aarch64 machine
    needs: cross-built-demo
    runs-on: ubuntu-24.04-arm
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: cross-built-demo
          path: wheelhouse
      - uses: ./ # zizmor: ignore[self-repository]
        with:
          command: verify
          wheels: wheelhouse/*_aarch64.whl
          args: --load
