# Builds docker/Dockerfile for both architectures, and the demo in each image. If the repository variable IMAGE
# is set to REGISTRY/NAME, a manual run also pushes IMAGE:CUDA-ARCH.
name: Images

on:
  workflow_dispatch:
    inputs:
      cuda:
        description: CUDA versions, as a JSON list
        default: '["12.8", "12.9", "13.0"]'
  pull_request:
    paths: ["docker/**", ".github/workflows/image.yml"]

permissions:
  contents: read

jobs:
  image:
    name: CUDA ${{ matrix.cuda }} for ${{ matrix.arch }}
    runs-on: ${{ matrix.arch == 'aarch64' && 'ubuntu-24.04-arm' || 'ubuntu-24.04' }}
    permissions:
      contents: read
      packages: write
    strategy:
      fail-fast: false
      matrix:
        arch: [aarch64, x86_64]
        cuda: ${{ fromJSON(inputs.cuda || '["12.8", "13.0"]') }}
    env:
      CUDA: ${{ matrix.cuda }}
      TAG: ${{ vars.IMAGE || 'manylinux-cuda' }}:${{ matrix.cuda }}-${{ matrix.arch }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - run: docker build --file docker/Dockerfile --build-arg CUDA --tag "$TAG" .
      - uses: ./ # zizmor: ignore[self-repository]
        env:
          TMS_WHEELKIT_IMAGE: ${{ env.TAG }}
        with:
          source: csrc
          arch: ${{ matrix.arch }}
          cuda: ${{ matrix.cuda }}
      - name: Push
        if: github.event_name == 'workflow_dispatch' && vars.IMAGE != ''
        env:
          REGISTRY_USER: ${{ vars.REGISTRY_USER || github.actor }}
          REGISTRY_TOKEN: ${{ secrets.REGISTRY_TOKEN || github.token }}
        run: |
          docker login "${TAG%%/*}" --username "$REGISTRY_USER" --password-stdin <<< "$REGISTRY_TOKEN"
          docker push "$TAG"
