# Builds and verifies the wheels that [tool.tms-wheelkit] in pyproject.toml describes.
name: Wheels

on:
  pull_request:
  workflow_dispatch:
  release:
    types: [published]

permissions:
  contents: read

jobs:
  wheels:
    uses: ./.github/workflows/tms-wheelkit.yml
    with:
      source: "."
      tool-repository: ${{ vars.WHEELKIT_REPOSITORY }}
      tool-ref: ${{ vars.WHEELKIT_REF }}

  # Needs a trusted publisher on PyPI that names this file and the environment "pypi".
  publish:
    if: github.event_name == 'release'
    needs: wheels
    runs-on: ubuntu-24.04
    environment: pypi
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v8
        with:
          name: wheels
          path: dist
      - uses: pypa/gh-action-pypi-publish@release/v1
        with:
          packages-dir: dist
