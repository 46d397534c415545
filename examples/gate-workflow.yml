# Copy this to .github/workflows/ in your project. Once a week, it tries the newest Ray against
# the one that constraints.txt pins, with your own tests. Such a file has a line like ray==2.61.0,
# and `external-env new` writes one.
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
      # Without a pin, the baseline would be the newest Ray too, and nothing could differ.
      - run: grep -i '^ray==' constraints.txt
      # external-env is not on a package index. The secret says where pip finds your copy.
      - run: pip install -c constraints.txt "${SOURCE:?Set the repository secret EXTERNAL_ENV_SOURCE}"
        env:
          SOURCE: ${{ secrets.EXTERNAL_ENV_SOURCE }}
      - run: pip install -c constraints.txt ".[test]"
      - run: external-env gate --candidate latest --with . --bisect tests
      - if: always()
        run: test ! -f gate-report/report.md || cat gate-report/report.md >> "$GITHUB_STEP_SUMMARY"
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: gate-report
          path: gate-report
