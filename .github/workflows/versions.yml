# The version matrix. noxfile.py lists diffusers' releases; each gets a job, and so does the oldest torch.
name: versions

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  releases:
    runs-on: ubuntu-latest
    outputs:
      sessions: ${{ steps.list.outputs.sessions }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install nox uv
      - id: list
        shell: bash
        run: nox --list --json | jq -r '"sessions=\(map(.session) | tojson)"' >> "$GITHUB_OUTPUT"

  test:
    needs: releases
    name: ${{ matrix.session }}, torch ${{ matrix.torch }}
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        session: ${{ fromJSON(needs.releases.outputs.sessions) }}
        python: ["3.11"]
        torch: ["2.13.0"]
        include: # the lowest Python, torch and diffusers that pyproject.toml allows
          - session: diffusers(0.30.3)
            python: "3.10"
            torch: "2.6.0"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: pip install nox uv
      - run: pip install "torch==${{ matrix.torch }}"
      - run: nox --session "${{ matrix.session }}"

  oldest-torch:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.10"
      - run: pip install nox uv
      - run: nox --session oldest_torch -- -n auto
