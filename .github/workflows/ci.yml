name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    name: ${{ matrix.part }}
    strategy:
      fail-fast: false
      matrix:
        part: [lint, quick, stacks]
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
      - name: Cache the peers
        uses: actions/cache@v4
        with:
          path: target/peers
          key: peers-bookworm-${{ hashFiles('tests/install', 'tests/install_peers.py', 'tests/requirements.txt') }}
      - name: Cache cargo's downloads and build
        uses: actions/cache@v4
        with:
          # The image sets CARGO_HOME to /usr/local/cargo.
          path: |
            /usr/local/cargo/registry
            target/release
            fuzz/target
          key: cargo-1.95-${{ matrix.part }}-${{ hashFiles('Cargo.lock', 'fuzz/Cargo.lock') }}
          restore-keys: cargo-1.95-${{ matrix.part }}-
      - name: Allow user namespaces
        run: echo 0 > /proc/sys/kernel/apparmor_restrict_unprivileged_userns
      - run: .ci/run ${{ matrix.part }}
