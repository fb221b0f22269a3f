# Fail a pull request that leaves a new fault of norm.py uncaught by its tests. See docs/tests.md.
name: kernelmut

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read
  security-events: write

jobs:
  audit:
    # With no GPU, kernels run on Triton's interpreter. Make the baseline on the same kind of machine.
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install
        env:
          # A repository variable: where you get kernelmut, as git+URL@COMMIT.
          KERNELMUT: ${{ vars.KERNELMUT }}
        run: pip install pytest "$KERNELMUT"

      - name: Audit
        run: kernelmut audit norm.py --pytest test_norm.py --baseline kernelmut-baseline.json

      - name: Write reports
        id: reports
        if: ${{ !cancelled() }}
        # Exit code 1 means new survivors, for which the audit has already failed the job.
        run: |
          for suffix in html md xml sarif; do
            kernelmut report --matrix .kernelmut-pytest \
              --baseline kernelmut-baseline.json --out "reports/kernelmut.$suffix" || [ $? -eq 1 ]
          done
          cat reports/kernelmut.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() && steps.reports.outcome == 'success' }}
        with:
          name: kernelmut
          path: reports
      - uses: github/codeql-action/upload-sarif@v4
        if: ${{ !cancelled() && steps.reports.outcome == 'success' }}
        with:
          sarif_file: reports/kernelmut.sarif
          category: kernelmut
