//! A step reaches nothing of the host's, and is the same for every user.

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
