//! Damages one file at a time, of each kind and in each way, and runs every command that hands out bytes.
//!
//! `FAULTS` sets how many faults are tried. A fault's number decides its kind, and seeds the rest.

use proptest::prelude::RngExt;
use proptest::test_runner::{RngAlgorithm, TestRng};
use serde_json::Value;

use super::{Fault, Made, check_layout, name};
use crate::harness::registry::Registry;
use crate::harness::{Run, sha256};

/// Each kind of file, as a script that lists the files of that kind.
const KINDS: [&str; 11] = [
    "find store/v1/blobs -name $(sha256sum < www/file | cut -c-64)",
    // Layers, and the repacked copy of the base.
    "find store/v1/blobs -type f -size +8k",
    // Manifests, configs and the bill of materials.
    "find store/v1/blobs -type f -size -9k",
    "find store/v1/indexes -type f",
    "find store/v1/results -type f",
    "find store/v1/notes -type f",
    "find store/v1/verified -type f",
    "find store/v1/uses store/v1/logs store/v1/locks -type f",
    // The download is turned into one that was interrupted.
    r#"hex=$(sha256sum < www/file | cut -c-64); rm -f store/v1/blobs/$hex
    partial=store/v1/partial/$(printf %s "$hex@$(uname -n)" | sha256sum | cut -c-64)
    head -c 200000 www/file > $partial; echo $partial"#,
    "find scratch -path '*/trees/*' -type f",
    "find out/app.oci/blobs -type f -links 1",
];
const FAULTS: [Fault; 4] = [Fault::Rot, Fault::FlipBit, Fault::CutShort, Fault::Delete];
/// `verify` sleeps for two seconds, so several stores are damaged side by side.
const MAX_STORES: usize = 12;
const MIN_FAULTS_PER_STORE: usize = 4;

#[test]
fn each_gives_the_right_bytes_or_an_error_that_names_the_file() {
    let count = std::env::var("FAULTS").map_or(2 * KINDS.len(), |count| count.parse().unwrap());
    let numbers: Vec<_> = (0..count).collect();
    let registry = &Registry::start();
    std::thread::scope(|scope| {
        for numbers in numbers.chunks(count.div_ceil(MAX_STORES).max(MIN_FAULTS_PER_STORE)) {
            scope.spawn(move || {
                let trial = Trial::new(registry, numbers[0]);
                for &number in numbers {
                    trial.run(number);
                }
            });
        }
    });
}

/// A store, and what each command gave before anything was damaged.
struct Trial<'a> {
    made: Made,
    registry: &'a Registry,
    published: String,
    digest: Value,
    verified: String,
}

impl<'a> Trial<'a> {
    fn new(registry: &'a Registry, number: usize) -> Self {
        let made = Made::new();
        let project = &made.project;
        let published = registry.docker(&format!("right-{number}"));
        let digest =
            project.imgbuild(&format!("push app {published} --json")).json()["tags"][0]["digest"]
                .take();
        project.imgbuild("bundle app -o right.bundle").succeeds();
        let verified = project.imgbuild("verify app --json").succeeds();
        Self { made, registry, published, digest, verified }
    }

    fn run(&self, number: usize) {
        let project = &self.made.project;
        let seed = hex::decode(sha256(number.to_string())).unwrap();
        let mut random = TestRng::from_seed(RngAlgorithm::ChaCha, &seed);
        let (round, kind) = (number / KINDS.len(), number % KINDS.len());
        // The first round is all rot, which is hardest to find. The next three have each other fault.
        let fault = FAULTS[if round % 4 == 0 { 0 } else { 1 + (round % 4 + kind) % 3 }];
        let listed = project.sh(KINDS[kind]).succeeds();
        let mut files: Vec<_> = listed.lines().collect();
        files.sort_unstable();
        let file = project.path(files[random.random_range(0..files.len())]);
        let at = random.random_range(0..file.metadata().unwrap().len().max(1));
        fault.apply_at(&file, at, random.random_range(0..8));
        let case = format!("fault {number}, {fault:?} at {at} in {}", file.display());

        let succeeds = |script: &str| {
            let outcome = project.sh(script).outcome();
            assert_eq!(outcome.status, 0, "{case}: {script}: {}{}", outcome.stdout, outcome.stderr);
            outcome.stdout
        };
        let make = || {
            let script = "rm out/app.sif; imgbuild make app; cmp out/app.sif right.sif";
            assert_eq!(succeeds(script), self.made.printed, "{case}");
            // `make` does not read what a layout has already, so only a new one must be free of rot.
            if fault != Fault::Rot {
                succeeds(&check_layout("out/app.oci"));
            }
            let check = check_layout("new/app.oci");
            succeeds(&format!("imgbuild make app --format oci -o new; {check}; rm -r new"));
        };
        let pull = || {
            let pull = format!("imgbuild pull {} -o pulled.sif", self.published);
            succeeds(&format!("{pull}; cmp pulled.sif right.sif; rm pulled.sif"));
        };
        // Only a push cannot make again what it lacks. The registry checks each blob's digest.
        let push = || {
            let to = self.registry.docker(&format!("fault-{number}"));
            let outcome = project.imgbuild(&format!("push app {to} --json")).outcome();
            let is_right =
                outcome.status == 0 && outcome.stdout.contains(self.digest.as_str().unwrap());
            let is_named = outcome.status == 1 && outcome.stderr.contains(name(&file));
            assert!(is_right || is_named, "{case}: {}", outcome.stderr);
        };
        let bundle = || drop(succeeds("imgbuild bundle app; cmp app.bundle right.bundle"));
        let verify = || assert_eq!(succeeds("imgbuild verify app --json"), self.verified, "{case}");
        let mut commands: [&dyn Fn(); 5] = [&make, &pull, &push, &bundle, &verify];
        // The first command that needs the file mends it, so each must get to be the first.
        commands.rotate_left(random.random_range(0..5));
        for command in commands {
            command();
        }
        // The next fault must meet a sound layout.
        succeeds(&format!("imgbuild make app; {}", check_layout("out/app.oci")));
    }
}
