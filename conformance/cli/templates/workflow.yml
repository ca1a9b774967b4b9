name: Conformance

on:
  pull_request:
  schedule:
    - cron: "17 2 * * *"  # Every case, each night. A pull request gets ten minutes.
  workflow_dispatch:

permissions:
  contents: read

jobs:
  conformance:
    # WARNING: a self-hosted runner runs the code of a pull request on your machine. This leaves
    # out those from forks, but a fork can edit this file. So also require approval for outside
    # contributors, in the repository's settings for Actions.
    if: ${{ github.event_name != 'pull_request' || !github.event.pull_request.head.repo.fork }}
    # A runner of version 2.327.1 or later, with the device. Add your runner's labels.
    runs-on: self-hosted
    timeout-minutes: 240
    env:
      # A script on the runner that activates the environment with your torch, and that sources
      # your vendor's settings, such as CANN's set_env.sh.
      CONFORMANCE_ENVIRONMENT: ${{ vars.CONFORMANCE_ENVIRONMENT }}
      # A wheel, a folder or a git+https address. The harness is not on PyPI.
      CONFORMANCE_SOURCE: ${{ vars.CONFORMANCE_SOURCE }}
      BUDGET: ${{ github.event_name == 'pull_request' && '--budget=10m' || '--budget=none' }}
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v5
      - name: Install the harness beside your torch
        run: |
          # shellcheck source=/dev/null
          source "${CONFORMANCE_ENVIRONMENT:?set this repository variable}"
          python -m pip install "${CONFORMANCE_SOURCE:?set this repository variable}"
      # Build and install your backend here.
      - name: Run the suites
        run: |
          # shellcheck source=/dev/null
          source "$CONFORMANCE_ENVIRONMENT"
          python -m pytest --device=@DEVICE@@IMPORT_OPTIONS@ --emulate=never --suite=all "$BUDGET" \
            --baseline=@BASELINE@ --build-id="$GITHUB_RUN_ID"
      - name: Show the summary
        if: ${{ always() && hashFiles('conformance-report/summary.md') != '' }}
        run: cat conformance-report/summary.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v6
        if: ${{ always() }}
        with:
          name: conformance-report
          path: conformance-report
