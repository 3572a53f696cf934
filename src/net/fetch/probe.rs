//! Finds out, before any work starts, whether the hosts that it needs can be reached.

use std::collections::{BTreeMap, BTreeSet};
use std::net::TcpStream;
use std::time::Duration;

use anyhow::{Result, bail};
use url::Url;

use super::{Fetcher, http};
use crate::base::diagnostic::Diagnostic;
use crate::system::host;

const TIMEOUT: Duration = Duration::from_secs(4);
const SECOND_TRY_AFTER: Duration = Duration::from_millis(500);
const PROXY_VARIABLES: [&str; 6] =
    ["ALL_PROXY", "HTTPS_PROXY", "HTTP_PROXY", "all_proxy", "http_proxy", "https_proxy"];

/// For each repository or source, the addresses of which one must answer.
pub type Needs = BTreeMap<String, Vec<Url>>;

impl Fetcher<'_> {
    pub fn require(&self, needs: &Needs) -> Result<()> {
        let mut hosts: BTreeMap<_, (&[Url], BTreeSet<&str>)> = BTreeMap::new();
        let is_on_the_web = |url: &Url| url.scheme().starts_with("http");
        for (name, addresses) in
            needs.iter().filter(|(_, it)| it.iter().all(is_on_the_web) && !self.is_offline())
        {
            let Some(first) = addresses.first() else { continue };
            let host = &first[url::Position::BeforeHost..url::Position::AfterPort];
            hosts.entry(host).or_insert((addresses, BTreeSet::new())).1.insert(name);
        }
        let answers: Vec<bool> = std::thread::scope(|scope| {
            let probes = Vec::from_iter(
                hosts.values().map(|(it, _)| scope.spawn(|| it.iter().any(answers))),
            );
            probes.into_iter().map(|probe| probe.join().expect("a probe does not panic")).collect()
        });
        if answers.iter().all(|&it| it) {
            return Ok(());
        }
        let width = hosts.keys().map(|host| host.len()).max().unwrap_or(0);
        let lines = hosts.iter().zip(answers).map(|((host, (_, names)), answers)| {
            let state = if answers { "answers  " } else { "NO ANSWER" };
            format!(
                "{state}  {host:width$}  for {}",
                Vec::from_iter(names.iter().copied()).join(", ")
            )
        });
        bail!(Diagnostic::failure("this build needs hosts that cannot be reached")
            .quote(&Vec::from_iter(lines).join("\n"))
            .hint("behind a proxy, set `https_proxy` and `http_proxy`")
            .hint("to use another address, put `NAME = \"https://…\"` or `\"https://HOST\" = \"https://…\"` under `[mirrors]` in config.toml")
            .hint("with no network, run `imgbuild bundle` on a machine that has one, and `imgbuild make` its file here"))
    }
}

fn answers(url: &Url) -> bool {
    is_open(url) || {
        std::thread::sleep(SECOND_TRY_AFTER);
        is_open(url)
    }
}

/// Only a request can tell where a proxy leads. Without one, a connection says enough.
fn is_open(url: &Url) -> bool {
    if !http::is_loopback(url) && PROXY_VARIABLES.iter().any(|name| host::variable(name).is_some())
    {
        // An untrusted certificate is an answer too, and gets its own advice later.
        let ask = |client: reqwest::blocking::Client| {
            http::send(client.head(url.clone()).timeout(4 * TIMEOUT))
        };
        let is_silence = |setback| matches!(setback, http::AttemptError::Passing { error, .. } if error.is::<reqwest::Error>());
        return http::client(url, Vec::new())
            .map_or(true, |client| !ask(client).is_err_and(is_silence));
    }
    let addresses = url.socket_addrs(|| None).unwrap_or_default();
    // One of each family, since a machine may have no route for the other.
    let of_family = [true, false].map(|is_v4| addresses.iter().find(|it| it.is_ipv4() == is_v4));
    of_family.iter().flatten().any(|address| TcpStream::connect_timeout(address, TIMEOUT).is_ok())
}
