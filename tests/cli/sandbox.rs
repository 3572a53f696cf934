//! A step reaches nothing of the host's, and is the same for every user.

use crate::harness::missing_feature::MissingFeature;
use crate::harness::server::{Server, response};
use crate::harness::{Project, Run};

/// What a script prints, which must be the same for this user and for an unprivileged one.
#[track_caller]
fn printed(script: &str) -> String {
    let [first, second] =
        [Project::new(), Project::new().with_unprivileged_user()].map(|project| {
            project.spec(&format!("build.run = '''\n{{\n{script}\n}} > /printed 2>&1'''"));
            project.imgbuild("make app --jobs 1").env("HOST_SECRET", "hunter2").succeeds();
            project.cat("printed")
        });
    assert_eq!(first, second);
    first
}

#[test]
fn a_step_cannot_reach_the_network() {
    let server = Server::start(|_, _| response(200, &[], b"reached"));
    let fetch = format!("wget -qO- {}", server.url);
    assert_eq!(Project::empty().sh(&format!("busybox {fetch}")).succeeds(), "reached");
    assert!(printed(&format!("{fetch} || true")).contains("Connection refused"));
    assert_eq!(server.requests().len(), 1);
    assert_eq!(printed("ip -o link show up | cut -d: -f2; ip route"), " lo\n");
}

#[test]
fn a_step_has_a_loopback_of_its_own() {
    let script =
        "echo hi > /tmp/index.html; httpd -p 127.0.0.1:80 -h /tmp; wget -qO- http://127.0.0.1/";
    assert_eq!(printed(script), "hi\n");
}

#[test]
fn a_step_cannot_reach_host_files() {
    let host = Project::empty();
    let secret = host.write("secret", "hunter2").path("secret");
    host.chmod(".", 0o755);
    let script = format!(
        "for root in '' /.. /proc/1/root /proc/self/root /proc/1/cwd/..; do cat $root{} 2>/dev/null || echo no; done
         ls /; ls /dev | xargs; cat /proc/1/exe >/dev/null 2>&1 || echo 'no binary'",
        secret.display()
    );
    insta::assert_snapshot!(printed(&script).replace('\n', " "));
}

#[test]
fn a_step_inherits_no_open_file() {
    let project = Project::new();
    project
        .spec("build.run = 'if cat <&7; then exit 1; fi; test -z \"$(cat)\"'")
        .write("secret", "hunter2");
    project.sh("imgbuild make app 7< secret < secret").succeeds();
}

#[test]
fn a_step_cannot_reach_the_host_environment() {
    let script = "env | grep -v -e ^SHLVL= -e ^PWD= -e ^_= | sort; cat /proc/[0-9]*/environ 2>/dev/null | grep -c hunter2 || true";
    insta::assert_snapshot!(printed(script));
}

#[test]
fn a_step_cannot_change_the_store_through_its_inputs() {
    let project = Project::new();
    project.write("data", "original").spec(&format!(
        "sources.data.url = 'file://{}'
         build.run = '''
         mount -o remount,rw,bind /dev/imgbuild/source-data || true
         chmod u+w /dev/imgbuild/source-data || true
         if echo changed > /dev/imgbuild/source-data; then exit 1; fi
         grep -q '^proc /proc proc ro,' /proc/mounts'''",
        project.path("data").display()
    ));
    project.make();
    assert_eq!(
        project.read(&format!("store/v1/blobs/{}", crate::harness::sha256("original"))),
        "original"
    );
}

#[test]
fn identity_time_and_place_are_fixed() {
    let script = "id -u; hostname; umask; pwd; date +%Z; echo $$; stat -c '%n %a' / /tmp /dev; touch f; chown 42:42 f; stat -c %u f";
    insta::assert_snapshot!(printed(script).replace('\n', ", "));
}

#[test]
fn what_a_step_leaves_running_is_ended() {
    assert_eq!(printed("setsid sleep 1000 & echo started"), "started\n");
}

#[test]
fn a_step_dies_with_imgbuild() {
    let project = Project::new();
    project.spec("build.run = 'sleep 987654321'");
    let script = "is_running() { grep -qsa '98765432[1]' /proc/[0-9]*/cmdline; }
        imgbuild make app & until is_running; do kill -0 $!; sleep 0.05; done
        kill -KILL $!
        for try in $(seq 200); do is_running || exit 0; sleep 0.05; done; exit 1";
    project.sh(script).succeeds();
}

/// `raw rename FROM TO` and `raw mark FILE` make the system calls themselves, as `mv` would hide an error.
const RAW_CALLS: &str = r#"
#include <stdio.h>
#include <string.h>
#include <sys/xattr.h>
int main(int count, char **words) {
    static const unsigned net_raw[5] = {0x02000001, 1 << 13};
    if (!strcmp(words[1], "rename")) return rename(words[2], words[3]) != 0;
    return setxattr(words[2], "security.capability", net_raw, sizeof net_raw, 0) != 0;
}"#;

fn with_raw_calls(project: Project) -> Project {
    project.write("raw.c", RAW_CALLS).sh("mkdir raw; musl-gcc -static raw.c -o raw/raw").succeeds();
    project.layer("lower", "sources.raw.path = '../raw'\nbuild.run = '''cp raw/raw /bin/
        mkdir -p /old/inner/empty /other; echo a > /old/inner/file; ln -s inner /old/link; chmod 750 /old/inner'''");
    project
}

#[test]
fn a_script_can_rename_a_lower_folder_with_an_overlay_and_without() {
    let [overlaid, copied] =
        [MissingFeature::None, MissingFeature::ExtendedAttributes].map(|feature| {
            let project = with_raw_calls(Project::new().with_unprivileged_user());
            project.layer(
                "upper",
                "needs = ['lower']\nbuild.run = '''
            echo b > /old/inner/added; raw rename /old/ /new; cd /; raw rename other new/other
            if raw rename /new /build/new; then exit 1; fi
            find /new | sort | xargs stat -c '%n %a' > /found'''",
            );
            feature.simulate(|| project.spec("layers = ['upper']").make());
            assert_eq!(project.cat("new/inner/file") + &project.cat("new/inner/added"), "a\nb\n");
            assert!(project.cat("found").contains("/new/inner 750\n"));
            assert!(project.has("/new/other") && !project.has("/old") && !project.has("/other"));
            project.digest_of("out/app.sif")
        });
    assert_eq!(overlaid, copied);
}

#[test]
fn a_capability_that_the_image_loses_is_named() {
    let project = with_raw_calls(Project::new().with_unprivileged_user());
    let warnings = |script: &str| {
        project.spec(&format!("layers = ['lower']\nbuild.run = '{script}'"));
        let outcome = project.imgbuild("make app").outcome();
        assert_eq!(outcome.status, 0, "{}", outcome.stderr);
        outcome.stderr
    };
    assert!(
        warnings("raw mark /old/inner/file").contains("extended attributes on `/old/inner/file`")
    );
    assert!(
        !warnings("rm -r /old; mkdir /old; chmod 775 /bin/raw").contains("extended attributes")
    );
}

#[test]
fn a_compiler_is_never_told_to_use_this_machine_s_cpu() {
    let project = Project::new().with_unprivileged_user();
    project.spec(
        r#"build.run = '''
        printf '#!/bin/sh\necho "$@" >> /seen\n' > x86_64-linux-gnu-gcc-14; chmod +x *; cp x86* other
        FLAGS="-march=$(echo native) -O2 -mtune=native" sh -c './x86* $FLAGS; ./other $FLAGS; ./x86* -march=znver3 $FLAGS' '''"#,
    );
    let outcome = project.imgbuild("make app").outcome();
    assert!(outcome.stderr.contains("gave a compiler `-march=native`"), "{}", outcome.stderr);
    assert_eq!(
        project.cat("seen"),
        "-march=x86-64 -O2 -pipe\n-march=native -O2 -mtune=native\n-march=znver3 -pipe -O2 -pipe\n"
    );
}

#[test]
fn a_watched_script_gets_its_signals_and_none_interrupts_a_call() {
    let script = "for round in $(seq 200); do sh -c ': & exec /bin/true'; done
        sh -c 'trap \"echo caught\" USR1; kill -USR1 $$'
        sleep 9 & kill -STOP $!; until grep -q 'State:.[tT]' /proc/$!/status; do :; done
        kill -CONT $!; kill $!; wait $! 2> /dev/null || echo $?";
    assert_eq!(printed(script), "caught\n143\n");
}

#[test]
fn a_machine_that_forbids_ptrace_builds_and_warns() {
    let project = Project::new();
    project.spec("build.run = 'touch /built'");
    let outcome = MissingFeature::Ptrace.simulate(|| project.imgbuild("make app").outcome());
    assert!(
        outcome.stderr.contains("does not allow ptrace") && project.has("/built"),
        "{}",
        outcome.stderr
    );
}
