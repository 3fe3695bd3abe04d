name: GPU tests

# Not on pull requests: a fork's code must not run on our own machine.
on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: [self-hosted, linux, x64, gpu]
    timeout-minutes: 180 # racecheck is slow on the balancer
    steps:
      - uses: actions/checkout@v4
      - run: make install
      - name: Fail rather than skip the GPU tests
        run: .venv/bin/python -c "import lplb_ext; lplb_ext.warmup(30, 48)"
      - run: make test
      - run: LPLB_SHARED_KIB=99 make test
      - run: .venv/bin/torchrun --standalone --nproc-per-node gpu -m lplb_ext bench
      - run: make sanitize
      - run: make soak
