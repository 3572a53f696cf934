//! A client of the OCI distribution protocol, for one repository.
//!
//! It is written on reqwest because a long transfer needs what oci-client lacks: retries, a new token
//! midway, and uploads that go on where they stopped.

mod auth;
mod connection;
mod credentials;
mod referrers;
mod upload;

use std::io::Read;
use std::sync::{Arc, Mutex};

use anyhow::{Result, bail, ensure};
use reqwest::StatusCode;
use reqwest::blocking::Response;
use reqwest::header::{ACCEPT, CONTENT_TYPE};

pub use connection::Access;
pub use upload::Upload;

use crate::base::diagnostic::Diagnostic;
use crate::base::digest::Digest;
use crate::base::parallel::{lock, side_by_side};
use crate::format::oci::{Blob, Descriptor, MANIFEST_TYPES, MAX_JSON_SIZE, Name};
use crate::net::fetch::http::{self, AttemptError};
use crate::net::fetch::{Download, Fetcher, Gateway, Origin};
use connection::Connection;

pub struct Repository<'a> {
    fetcher: &'a Fetcher<'a>,
    pub name: Name,
    access: Access,
    /// Made on first use, so that what is cached costs no request.
    connection: Mutex<Option<Arc<Connection>>>,
}

impl<'a> Repository<'a> {
    pub fn new(fetcher: &'a Fetcher<'a>, name: &Name, access: Access) -> Self {
        Self { fetcher, name: name.clone(), access, connection: Mutex::default() }
    }

    fn connection(&self) -> Result<Arc<Connection>> {
        let mut slot = lock(&self.connection);
        if let Some(connection) = &*slot {
            return Ok(connection.clone());
        }
        ensure!(!self.fetcher.is_offline(), http::offline_error());
        Ok(slot
            .insert(Connection::open(self.fetcher.config, &self.name, self.access)?.into())
            .clone())
    }

    /// The manifest or index with this tag or digest, if there is one.
    pub fn manifest(&self, reference: &str) -> Result<Option<Vec<u8>>> {
        let json = self.small(&format!("manifests/{reference}"))?;
        if let Some((json, digest)) =
            json.as_ref().zip(reference.starts_with("sha256:").then(|| reference.parse::<Digest>()))
        {
            ensure!(
                Digest::of(json) == digest?,
                "the registry's manifest {reference} does not match its digest"
            );
        }
        Ok(json)
    }

    /// A config, or another blob that is read whole.
    pub fn small_blob(&self, digest: Digest) -> Result<Vec<u8>> {
        let Some(blob) = self.small(&format!("blobs/{digest}"))? else {
            bail!("the registry lacks the blob {digest}")
        };
        ensure!(
            Digest::of(&blob) == digest,
            "the registry's blob {digest} does not match its digest"
        );
        Ok(blob)
    }

    fn small(&self, path: &str) -> Result<Option<Vec<u8>>> {
        let connection = self.connection()?;
        let url = connection.url(path);
        http::retry(&self.subject(), || {
            let response = connection.send(&url, &|client| {
                Ok(client.get(url.clone()).header(ACCEPT, MANIFEST_TYPES.join(", ")))
            })?;
            match response.status() {
                StatusCode::NOT_FOUND => Ok(None),
                StatusCode::OK => {
                    let mut body = Vec::new();
                    response
                        .take(MAX_JSON_SIZE + 1)
                        .read_to_end(&mut body)
                        .map_err(AttemptError::passing)?;
                    crate::format::oci::check_json_size(body.len() as u64)?;
                    Ok(Some(body))
                }
                _ => Err(refusal(response).into()),
            }
        })
    }

    /// Returns whether the registry keeps track of the manifest's subject by itself.
    pub fn put_manifest(&self, reference: &str, media_type: &str, json: &[u8]) -> Result<bool> {
        let connection = self.connection()?;
        let url = connection.url(&format!("manifests/{reference}"));
        http::retry(&self.subject(), || {
            let put = |client: &reqwest::blocking::Client| {
                Ok(client.put(url.clone()).header(CONTENT_TYPE, media_type).body(json.to_vec()))
            };
            let response = connection.send(&url, &put)?;
            if !response.status().is_success() {
                return Err(refusal(response).into());
            }
            Ok(response.headers().contains_key("oci-subject"))
        })
    }

    /// Brings a blob into the store.
    pub fn fetch(&self, blob: &Descriptor) -> Result<()> {
        if self.is_stored(blob) { Ok(()) } else { self.fetcher.fetch_all(&[self.download(blob)?]) }
    }

    /// Brings layers into the store, and makes them readable.
    pub fn import(&self, layers: &[Blob]) -> Result<()> {
        let blobs = layers.iter().map(|layer| &layer.descriptor);
        if blobs.clone().all(|blob| self.is_stored(blob)) {
            let open = |number: usize| self.fetcher.store.layer(&layers[number]).map(drop);
            return side_by_side(layers.len(), rayon::current_num_threads(), open);
        }
        let downloads: Vec<_> = blobs.map(|blob| self.download(blob)).collect::<Result<_>>()?;
        self.fetcher.fetch_layers(&downloads, layers)
    }

    fn is_stored(&self, blob: &Descriptor) -> bool {
        self.fetcher.store.has_blob(blob.digest, blob.size)
    }

    /// It connects to the registry, if nothing has yet.
    fn download(&self, blob: &Descriptor) -> Result<Download> {
        let connection = self.connection()?;
        Ok(Download {
            name: format!("{}@{}", self.subject(), blob.digest),
            digest: blob.digest,
            size: blob.size,
            origin: Origin::Guarded(connection.url(&format!("blobs/{}", blob.digest)), connection),
        })
    }

    fn subject(&self) -> String {
        format!("{}/{}", self.name.registry, self.name.repository)
    }
}

/// What a registry says when it will not do something.
fn refusal(response: Response) -> Diagnostic {
    let status = response.status();
    let body: serde_json::Value =
        serde_json::from_reader(response.take(1 << 16)).unwrap_or_default();
    let errors = body["errors"].as_array().into_iter().flatten();
    let said: Vec<_> = errors
        .filter_map(|error| error["message"].as_str())
        .map(|it| it.replace(char::is_control, " "))
        .collect();
    let refusal =
        Diagnostic::failure(format!("the registry answered {status}")).quote(&said.join("\n"));
    match status {
        StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => refusal
            .hint("check the repository's name, and log in with `docker login`, `podman login` or `apptainer registry login`"),
        _ => refusal,
    }
}
