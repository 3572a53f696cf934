"""The cases that are compared. A case leaves its outputs for those after it."""

from timing import Case, Side

REGISTRY = "127.0.0.1:5000"
SIF = "out/w-sm_80.sif"
MAKE = "imgbuild make --no-test --offline"
FORGET = "rm -rf store scratch out; cp -al downloads store"
EDIT = 'echo "int edit_$(date +%s%N);" >> top/hello.c'
PACKAGES = "packages base.oci"
CACHES = "store scratch"

STORAGE = "--root $PWD/containers --runroot $PWD/run --storage-driver overlay"
# With no `--layers`, buildah makes one layer, and writes that straight to the layout.
BUILDAH = f"""buildah {STORAGE} build --isolation chroot --network host --pull=never \\
    --signature-policy policy.json --ulimit nofile=1024:1024 --ulimit nproc=1024:1024 \\
    --from oci:base.oci --build-context packages=packages \\
    --disable-compression=false --tag oci:buildah.oci:latest top"""
BUILDX = """docker buildx build --network host --provenance=false --file top/Containerfile \\
    --build-context base=oci-layout://$PWD/base.oci --build-context packages=packages top"""
TO_LAYOUT = "--output type=oci,tar=false,dest=buildkit.oci"
APPTAINER = "apptainer build --force --disable-cache"
ZSTD = "--mksquashfs-args '-comp zstd -Xcompression-level 1'"


def definition(name: str, options: str, sif: str) -> Side:
    script = f"{APPTAINER} {options} --bind $PWD/packages:/mnt {sif} w.def"
    return Side(name, script, output=sif, reads=PACKAGES)


def cold() -> Case:
    level_1 = "--mksquashfs-args '-comp gzip -Xcompression-level 1'"
    return Case(
        "Cold, packages on disk",
        [
            Side("imgbuild, to OCI and SIF", f"{MAKE} w", FORGET, SIF, PACKAGES),
            Side(
                "buildah, to OCI",
                BUILDAH,
                "rm -rf containers run buildah.oci",
                "buildah.oci",
                PACKAGES,
            ),
            Side(
                "BuildKit, to OCI",
                f"{BUILDX} {TO_LAYOUT}",
                "docker builder prune --all --force; rm -rf buildkit.oci",
                "buildkit.oci",
                PACKAGES,
                uses_daemon=True,
            ),
            definition("Apptainer, to a SIF", "", "apptainer.sif"),
            definition("Apptainer, to a SIF at gzip 1", level_1, "level-1.sif"),
        ],
    )


def unchanged() -> Case:
    return Case(
        "Nothing changed",
        [
            Side("imgbuild", f"{MAKE} w"),
            Side("BuildKit, with no export", f"{BUILDX} --output type=cacheonly", uses_daemon=True),
        ],
    )


def edited() -> Case:
    compile_in_place = """cp top/hello.c folder; apptainer exec --writable --no-home folder \\
        gcc -DTARGET='"sm_80"' -o /usr/local/bin/hello /hello.c"""
    return Case(
        "Top layer edited, to a new SIF",
        [
            Side("imgbuild", f"{MAKE} w", EDIT, SIF, CACHES),
            Side(
                "BuildKit, then Apptainer with zstd",
                f"{BUILDX} {TO_LAYOUT}; {APPTAINER} {ZSTD} zstd.sif oci:buildkit.oci",
                f"{EDIT}; rm buildkit.oci/index.json",
                "zstd.sif",
                "buildkit.oci docker",
                uses_daemon=True,
            ),
            Side(
                "A folder changed by hand, then zstd",
                f"{compile_in_place}; {APPTAINER} {ZSTD} zstd.sif folder",
                "[ -d folder ] || umoci raw unpack --image out/w-sm_80.oci:latest folder",
                "zstd.sif",
                "folder",
            ),
            Side(
                "cp and sync", f"cp --reflink=never {SIF} copy; sync copy", "rm -f copy", reads=SIF
            ),
        ],
    )


def parts_of_an_edit() -> Case:
    """Times the parts of an edit, which give its lower bound on this machine."""
    write = f"python3 -S bare_write.py {SIF} copy"
    return Case(
        "An edit's parts",
        [
            Side("imgbuild, all of it", f"{MAKE} w", EDIT, reads=CACHES),
            Side("With no SIF or check", f"{MAKE} w --format oci --no-check", EDIT, reads=CACHES),
            Side("SHA-256 of the SIF", f"openssl sha256 {SIF}", reads=SIF),
            Side("Writing and syncing as many bytes", write, "rm -f copy"),
            Side("Deleting them", "rm copy", write),
        ],
        closeness=3,
    )


def variant() -> Case:
    ran = '["spec: script", "finish"]'
    script = f"{MAKE} w --gpu sm_90 --json | jq --exit-status '.ran == {ran}'"
    side = Side("imgbuild", script, f"{EDIT}; {MAKE} w", "out/w-sm_90.sif", CACHES)
    return Case("One more GPU variant", [side])


def pull(title: str, name: str, push: str) -> Case:
    image = f"docker://{REGISTRY}/{name}"
    return Case(
        title,
        [
            Side(
                "imgbuild",
                f"IMGBUILD_STORE=empty imgbuild pull {image} -o {name}.sif",
                f"{push} {image}; rm -rf empty {name}.sif",
                f"{name}.sif",
                "registry",
            ),
            Side(
                "apptainer pull",
                f"apptainer pull --force --no-https --disable-cache {name}-peer.sif {image}",
                output=f"{name}-peer.sif",
                reads="registry",
            ),
            Side(
                "apptainer build with zstd",
                f"{APPTAINER} --no-https {ZSTD} zstd.sif {image}",
                output="zstd.sif",
                reads="registry",
            ),
        ],
    )


def pull_ours() -> Case:
    return pull("Pull of imgbuild's image", "ours", "imgbuild push oci:out/w-sm_80.oci")


def pull_foreign() -> Case:
    return pull("Pull of buildah's image", "foreign", "imgbuild push oci:buildah.oci")


def start() -> Case:
    """Both SIFs hold the same files, with valid bytecode."""
    script = "apptainer exec {} python -c 'import torch'"
    return Case(
        "import torch",
        [
            Side("imgbuild's SIF", script.format("ours.sif"), reads="ours.sif"),
            Side("Apptainer's SIF", script.format("ours-peer.sif"), reads="ours-peer.sif"),
        ],
        closeness=3,
    )


def tenfold() -> Case:
    return Case(
        "Cold, by size",
        [
            Side("imgbuild, W", f"{MAKE} w", FORGET, SIF, PACKAGES),
            Side(
                "imgbuild, ten times W",
                f"{MAKE} tenfold",
                FORGET,
                "out/tenfold-sm_80.sif",
                PACKAGES,
            ),
        ],
    )


ALL = [cold, unchanged, edited, parts_of_an_edit, variant, pull_ours, pull_foreign, start, tenfold]
