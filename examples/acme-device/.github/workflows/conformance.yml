name: Conformance

on:
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  conformance:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install the harness and the device
        env:
          # A wheel, a folder or a git+https address. The harness is not on PyPI.
          CONFORMANCE_SOURCE: ${{ vars.CONFORMANCE_SOURCE }}
        run: pip install torch "${CONFORMANCE_SOURCE:?set this repository variable}" .
      - name: Run the custom op's suite
        run: pytest --device=acme suite --baseline=baseline.toml --require-reasons
      - uses: actions/upload-artifact@v6
        if: ${{ always() }}
        with:
          name: conformance-report
          path: conformance-report
