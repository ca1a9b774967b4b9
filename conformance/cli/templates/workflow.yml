name: Conformance

on:
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  conformance:
    # A runner with the device, its driver and its build of torch. Add your runner's labels.
    runs-on: self-hosted
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - name: Install the harness
        env:
          # A wheel, a folder or a git+https address. The harness is not on PyPI.
          CONFORMANCE_SOURCE: ${{ vars.CONFORMANCE_SOURCE }}
        run: |
          python3 -m venv --system-site-packages "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install "${CONFORMANCE_SOURCE:?set this repository variable}"
          echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"
      # Build and install your backend here.
      - name: Run the suites
        run: pytest --device=@DEVICE@ --emulate=never --baseline=@BASELINE@ --build-id="$GITHUB_RUN_ID"
      - name: Show the summary
        if: ${{ always() && hashFiles('conformance-report/summary.md') != '' }}
        run: cat conformance-report/summary.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: ${{ always() }}
        with:
          name: conformance-report
          path: conformance-report
