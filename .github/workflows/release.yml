name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: write

jobs:
  release:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install 1.95 --profile minimal && RUSTUP_TOOLCHAIN=1.95 .github/release out
      - name: Publish, if the tag names this version
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          test -f "out/imgbuild-${GITHUB_REF_NAME#v}-x86_64-linux.tar.gz"
          gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes out/*
