# Builds and verifies the wheels that [tool.tms-wheelkit] in pyproject.toml describes.
name: Wheels

on:
  pull_request:
  workflow_dispatch:
  push:
    # Pull requests and tags start from the caches of the default branch.
    branches: %(branches)s
    tags: ["v[0-9]*", "[0-9]*"]

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  wheels:
    uses: %(uses)s
    with:
%(inputs)s
