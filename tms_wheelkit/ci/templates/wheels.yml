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
    uses: %(uses)s
    with:
%(inputs)s
