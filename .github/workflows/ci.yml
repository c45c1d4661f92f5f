name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Keep the starter model
        uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface/hub
          key: starter-model
      - run: bash .ci/run
