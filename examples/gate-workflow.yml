# Copy this to .github/workflows/ in your project. Once a week, it tries the newest Ray against
# the one that you have pinned, with your own tests.
name: RLlib upgrade gate

on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  gate:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # external-env is not on a package index. The variable says where pip finds your copy.
      - run: pip install "${SOURCE:?Set the repository variable EXTERNAL_ENV_SOURCE}"
        env:
          SOURCE: ${{ vars.EXTERNAL_ENV_SOURCE }}
      - run: pip install ".[test]"
      - run: external-env gate --candidate latest --with . --bisect tests
      - if: always()
        run: test ! -f gate-report/report.md || cat gate-report/report.md >> "$GITHUB_STEP_SUMMARY"
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: gate-report
          path: gate-report
