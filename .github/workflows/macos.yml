# This workflow has not run yet: see docs/dev/performance.md.
name: macOS

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: macos-15 # Apple silicon
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - name: Keep the test models between runs
        uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface/hub
          key: models-${{ runner.os }}-${{ hashFiles('tests/tiny.py') }}
          restore-keys: models-${{ runner.os }}-
      - run: .ci/run
      - name: Check the tokens against mlx-lm's, in bfloat16 and in 4 bits
        if: ${{ !cancelled() }}
        run: |
          status=0
          for model in HuggingFaceTB/SmolLM2-135M-Instruct mlx-community/Qwen3-0.6B-4bit; do
            report=check-${model##*/}.json
            scripts/run bench --only check --model "$model" --json >"$report" || status=1
            # A pass on the CPU would say nothing about Metal.
            jq -e '.machine.backend == "Metal"' "$report" || status=1
          done
          exit "$status"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: checks
          path: check-*.json
