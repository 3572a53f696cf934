#!/bin/sh
# How the peers install W's packages: with no solver, no sync and no second copy.
set -eu
dpkg --force-unsafe-io --install /mnt/deb/*.deb
/mnt/micromamba create --yes --quiet --offline --root-prefix /mamba --prefix /opt/env --file /mnt/conda.txt
rm -rf /mamba
