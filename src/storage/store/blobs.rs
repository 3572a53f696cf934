//! Layers in the store, and their indexes.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Store;
use crate::base::digest::{Digest, Hashing};
use crate::base::parallel::lock;
use crate::format::blob::{self, Index, IndexedBlob, Stack, Storage, Writer};
use crate::format::oci::{Blob, Descriptor, GZIP_LAYER_TYPE};

/// An index of another version, or one that fails its checksum, is ignored, and made again.
const INDEX_VERSION: u32 = 2;
const BUFFER_SIZE: usize = 1 << 20;

impl Store {
    /// Stores the layer that `fill` writes.
    pub fn add_layer(
        &self,
        fill: impl FnOnce(&mut Writer<BufWriter<&File>>) -> Result<()>,
    ) -> Result<Blob> {
        let draft = self.draft()?;
        let index = draft.fill(|file| {
            let mut writer = Writer::new(BufWriter::with_capacity(BUFFER_SIZE, file));
            fill(&mut writer)?;
            writer.finish()
        })?;
        let descriptor = Descriptor::new(GZIP_LAYER_TYPE, index.blob, index.size);
        let blob = Blob { descriptor, diff_id: index.diff_id };
        draft.commit(&self.blob_path(index.blob))?;
        self.keep(&blob, index)?;
        Ok(blob)
    }

    /// Copies a blob in, unless it is there. One that does not match its digest never enters.
    pub fn add_blob<R: Read>(
        &self,
        wanted: &Descriptor,
        open: impl FnOnce() -> Result<R>,
    ) -> Result<()> {
        if self.has_blob(wanted.digest, wanted.size) {
            return Ok(());
        }
        let mut draft = self.draft()?;
        let mut hashing = Hashing::new(&mut draft);
        let source = open()?.take(wanted.size.saturating_add(1));
        io::copy(&mut BufReader::with_capacity(BUFFER_SIZE, source), &mut hashing)?;
        let (digest, size) = hashing.digest_and_size();
        ensure!(
            (digest, size) == (wanted.digest, wanted.size),
            "the blob {} does not match its digest and size",
            wanted.digest
        );
        draft.commit(&self.blob_path(digest))
    }

    /// Opens a stored layer. The first time, it is indexed, or repacked if another tool wrote it.
    pub fn layer(&self, blob: &Blob) -> Result<Arc<IndexedBlob>> {
        self.layer_from(blob, || fs_err::File::open(self.blob_path(blob.descriptor.digest)))
    }

    /// Like [`Self::layer`]. What `open` gives must not end before the blob is in the store.
    pub fn layer_from<R: Read + Seek>(
        &self,
        blob: &Blob,
        open: impl FnOnce() -> io::Result<R>,
    ) -> Result<Arc<IndexedBlob>> {
        let digest = blob.descriptor.digest;
        if let Some(layer) = lock(&self.open_layers).get(&digest) {
            return Ok(layer.clone());
        }
        match self.read_index(digest, blob.diff_id) {
            Some(index) => Ok(self.remember(digest, index)),
            None => {
                self.index(blob, open).with_context(|| format!("cannot read the layer {digest}"))
            }
        }
    }

    /// Like [`Self::layer`], with every file hashed. Only a build compares files, so a pull is spared that.
    pub fn hashed_layer(&self, blob: &Blob) -> Result<Arc<IndexedBlob>> {
        let _one_at_a_time = lock(&self.hashing);
        let layer = self.layer(blob)?;
        if layer.index.entries.iter().any(|entry| entry.kind.is_unhashed()) {
            return self.keep(blob, layer.hashed_index()?);
        }
        Ok(layer)
    }

    pub fn layers<'a>(
        &self,
        blobs: impl IntoIterator<Item = &'a Blob>,
    ) -> Result<Vec<Arc<IndexedBlob>>> {
        blobs.into_iter().map(|blob| self.layer(blob)).collect()
    }

    /// Frees their memory on another thread, since a command that is about to end need not wait for that.
    pub fn close_layers(&self) {
        let open =
            (std::mem::take(&mut *lock(&self.open_layers)), lock(&self.tallest_stack).take());
        std::thread::Builder::new().spawn(move || drop(open)).ok();
    }

    pub fn stack<'a>(&self, blobs: impl IntoIterator<Item = &'a Blob>) -> Result<Stack> {
        self.stack_of(self.layers(blobs)?)
    }

    pub fn hashed_stack(&self, blobs: &[Blob]) -> Result<Stack> {
        self.stack_of(blobs.iter().map(|blob| self.hashed_layer(blob)).collect::<Result<_>>()?)
    }

    fn stack_of(&self, layers: Vec<Arc<IndexedBlob>>) -> Result<Stack> {
        let mut tallest = lock(&self.tallest_stack);
        let height = tallest.as_ref().map_or(0, |stack| stack.layers.len());
        if layers.len() < height {
            drop(tallest);
            return Stack::new(layers);
        }
        let is_beneath = |it: &Stack| it.layers.iter().zip(&layers).all(|(a, b)| Arc::ptr_eq(a, b));
        let mut stack = tallest.take().filter(is_beneath).map_or_else(|| Stack::new(vec![]), Ok)?;
        layers.into_iter().skip(stack.layers.len()).try_for_each(|layer| stack.push(layer))?;
        Ok(tallest.insert(stack).clone())
    }

    /// What `derive` makes of a layer, which is kept under `name` and made only once.
    pub fn derived<T: Serialize + DeserializeOwned>(
        &self,
        layer: &IndexedBlob,
        name: (&str, u32),
        derive: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let path = self.path("indexes", Digest::of_value(&(name, layer.index.blob)));
        if let Some(kept) = read_sealed(&path).and_then(|it| postcard::from_bytes(&it).ok()) {
            return Ok(kept);
        }
        let derived = derive()?;
        self.draft_with(&sealed(&derived)?)?.commit(&path)?;
        Ok(derived)
    }

    /// The digest of a blob's tar, if it has an index that can be believed.
    pub(super) fn indexed_tar(&self, digest: Digest) -> Option<Digest> {
        let bytes = read_sealed(&self.path("indexes", digest))?;
        Some(postcard::from_bytes::<(u32, Digest)>(&bytes).ok()?.1)
    }

    fn read_index(&self, digest: Digest, diff_id: Digest) -> Option<Index> {
        let bytes = read_sealed(&self.path("indexes", digest))?;
        let ((version, found), rest) = postcard::take_from_bytes::<(u32, Digest)>(&bytes).ok()?;
        let index: Index = (version == INDEX_VERSION && found == diff_id)
            .then(|| postcard::from_bytes(rest))?
            .ok()?;
        self.has_blob(index.blob, index.size).then_some(index)
    }

    fn index<R: Read + Seek>(
        &self,
        blob: &Blob,
        open: impl FnOnce() -> io::Result<R>,
    ) -> Result<Arc<IndexedBlob>> {
        let Descriptor { digest, size, .. } = blob.descriptor;
        // A buffer smaller than a member lets most bytes go straight to their place.
        let mut bytes = BufReader::new(open()?);
        if let Some(index) =
            blob::index(&mut bytes, digest, size).ok().filter(|it| it.diff_id == blob.diff_id)
        {
            return self.keep(blob, index);
        }
        let mut bytes = BufReader::with_capacity(BUFFER_SIZE, bytes.into_inner());
        bytes.rewind()?;
        let draft = self.draft()?;
        let (index, diff_id) = draft
            .fill(|file| blob::repack(bytes, size, BufWriter::with_capacity(BUFFER_SIZE, file)))?;
        ensure!(
            diff_id == blob.diff_id,
            "its tar is {diff_id}, and its image says {}",
            blob.diff_id
        );
        draft.commit(&self.blob_path(index.blob))?;
        self.keep(blob, index)
    }

    /// Keeps `index`, and with it the blob that it describes, as the readable form of `blob`.
    fn keep(&self, blob: &Blob, index: Index) -> Result<Arc<IndexedBlob>> {
        let digest = blob.descriptor.digest;
        let bytes = sealed(&(INDEX_VERSION, blob.diff_id, &index))?;
        self.draft_with(&bytes)?.commit(&self.path("indexes", digest))?;
        Ok(self.remember(digest, index))
    }

    fn remember(&self, digest: Digest, index: Index) -> Arc<IndexedBlob> {
        let layer =
            Arc::new(IndexedBlob { storage: Storage::File(self.blob_path(index.blob)), index });
        lock(&self.open_layers).insert(digest, layer.clone());
        layer
    }
}

/// A value, and then the digest of that.
fn sealed(value: &impl Serialize) -> Result<Vec<u8>> {
    let mut bytes = postcard::to_stdvec(value)?;
    bytes.extend(Digest::of(&bytes).bytes());
    Ok(bytes)
}

fn read_sealed(path: &Path) -> Option<Vec<u8>> {
    std::fs::read(path).ok().filter(|bytes| is_sealed(bytes))
}

pub(super) fn is_sealed(bytes: &[u8]) -> bool {
    bytes.split_last_chunk().is_some_and(|(value, seal)| Digest::of(value).bytes() == seal)
}
