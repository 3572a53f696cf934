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
    timeout-minutes: 45
    # The tests take Debian's mirror from the machine's apt, and make namespaces and FUSE mounts.
    container:
      image: rust:1.95-bookworm
      options: --privileged
      volumes:
        # An overlay cannot be built on the container's own.
        - scratch:/var/tmp
    steps:
      - uses: actions/checkout@v4
      - run: rustup component add clippy rustfmt
      - name: Allow user namespaces
        run: echo 0 > /proc/sys/kernel/apparmor_restrict_unprivileged_userns
      - run: .ci/run
