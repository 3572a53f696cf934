//! A server that stalls is given up on soon.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::harness::server::response;
use crate::harness::{Project, Run};

/// Sends what `answer` gives for a request and its number, and then keeps the connection open. Returns
/// `HOST:PORT`, and the count of requests.
fn stalling_server(
    answer: impl Fn(&str, usize) -> Vec<u8> + Send + 'static,
) -> (String, Arc<AtomicUsize>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let requests = Arc::new(AtomicUsize::new(0));
    let count = requests.clone();
    std::thread::spawn(move || {
        let mut open = Vec::new();
        for mut stream in listener.incoming().map_while(Result::ok) {
            let mut request = [0; 4096];
            // A probe of the host sends nothing, and a TLS handshake is turned away.
            if stream.read(&mut request).is_ok() && request[0].is_ascii_uppercase() {
                let number = count.fetch_add(1, Ordering::Relaxed);
                stream.write_all(&answer(&String::from_utf8_lossy(&request), number)).unwrap();
                open.push(stream);
            }
        }
    });
    (address, requests)
}

fn impatient(project: &Project, arguments: &str) -> std::process::Command {
    project.sh(&format!("IMGBUILD_HTTP_TIMEOUT=2 exec timeout 100 imgbuild {arguments}"))
}

#[test]
fn a_download_that_stalls_is_tried_only_once_more() {
    for length in [0, 5000] {
        let (address, requests) = stalling_server(move |_, number| {
            let mut whole = response(200, &[], &[b'x'; 10_000]);
            whole.truncate(if number == 0 { usize::MAX } else { length });
            whole
        });
        let project = Project::new();
        project.spec(&format!("sources.s.url = 'http://{address}/file'\nbuild.run = 'true'"));
        project.sh("imgbuild lock app; rm -r store").succeeds();
        impatient(&project, "make app").fails(1, "/file has stopped answering");
        assert_eq!(requests.load(Ordering::Relaxed), 1 + 2);
        project
            .imgbuild("make app")
            .env("IMGBUILD_HTTP_TIMEOUT", "soon")
            .fails(2, "a number of seconds");
    }
}

#[test]
fn a_registry_that_stalls_is_tried_only_once_more() {
    let (address, requests) = stalling_server(|request, _| {
        if request.starts_with("GET /v2/ ") { response(200, &[], b"") } else { Vec::new() }
    });
    impatient(&Project::empty(), &format!("pull docker://{address}/app"))
        .fails(1, "/app has stopped answering");
    assert_eq!(requests.load(Ordering::Relaxed), 1 + 2);
}

#[test]
fn git_gives_up_on_a_server_that_stalls() {
    let (address, _) = stalling_server(|_, _| Vec::new());
    let project = Project::new();
    project.spec(&format!(
        "sources.s = {{ git = 'http://{address}/a.git', rev = 'v1' }}\nbuild.run = 'true'"
    ));
    impatient(&project, "lock app").env("no_proxy", "127.0.0.1").fails(1, "too slow");
}
