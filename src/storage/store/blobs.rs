//! Adds image blobs to the store, opens them, and caches their indexes.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Store, checksum};
use crate::base::digest::{Digest, Hashing};
use crate::base::parallel::lock;
use crate::format::blob::{self, BlobStack, Index, IndexedBlob, Storage, Writer};
use crate::format::oci::{Blob, BlobRef, MediaType};

/// An index of another version, or one that fails its checksum, is ignored, and made again.
const INDEX_VERSION: u32 = 3;
const BUFFER_SIZE: usize = 1 << 20;

impl Store {
    /// Stores the blob that `fill` writes.
    pub fn write_blob(
        &self,
        fill: impl FnOnce(&mut Writer<BufWriter<&File>>) -> Result<()>,
    ) -> Result<Blob> {
        self.write_indexed_blob(|file| {
            let mut writer = Writer::new(file);
            fill(&mut writer)?;
            writer.finish()
        })
    }

    /// Stores the blob that `write` writes, and the index that it returns.
    pub fn write_indexed_blob(
        &self,
        write: impl FnOnce(BufWriter<&File>) -> Result<Index>,
    ) -> Result<Blob> {
        let staged = self.create_file()?;
        let index = staged.write_with(|file| write(BufWriter::with_capacity(BUFFER_SIZE, file)))?;
        let descriptor = BlobRef::new(MediaType::ImageLayerGzip, index.blob, index.size);
        let blob = Blob { descriptor, diff_id: index.diff_id };
        self.commit_blob(staged, index.blob)?;
        self.save_index(&blob, index)?;
        Ok(blob)
    }

    /// Copies a blob into the store, unless it is there. A blob that does not match its digest is refused.
    pub fn add_blob<R: Read>(
        &self,
        wanted: &BlobRef,
        open: impl FnOnce() -> Result<R>,
    ) -> Result<()> {
        if self.has_blob(wanted.digest, wanted.size) {
            return Ok(());
        }
        let mut staged = self.create_file()?;
        let mut hashing = Hashing::new(&mut staged);
        let source = open()?.take(wanted.size.saturating_add(1));
        io::copy(&mut BufReader::with_capacity(BUFFER_SIZE, source), &mut hashing)?;
        let (digest, size) = hashing.digest_and_size();
        ensure!(
            (digest, size) == (wanted.digest, wanted.size),
            "the blob {} does not match its digest and size",
            wanted.digest
        );
        self.commit_blob(staged, digest)
    }

    /// Opens a stored blob. The first time, it is indexed, or repacked if another tool wrote it.
    pub fn open_blob(&self, blob: &Blob) -> Result<Arc<IndexedBlob>> {
        self.open_blob_from(blob, || {
            Ok(fs_err::File::open(self.hashed_path(blob.descriptor.digest)?)?)
        })
    }

    /// Opens a blob that may still be downloading. The reader that `open` returns must not end before
    /// the blob is in the store.
    pub fn open_blob_from<R: Read + Seek>(
        &self,
        blob: &Blob,
        open: impl FnOnce() -> Result<R>,
    ) -> Result<Arc<IndexedBlob>> {
        let digest = blob.descriptor.digest;
        if let Some(indexed) = lock(&self.blob_cache).get(&digest) {
            return Ok(indexed.clone());
        }
        match self.read_index(digest, blob.diff_id) {
            Some(index) => Ok(self.cache_blob(digest, index)),
            None => self
                .index_or_repack(blob, open)
                .with_context(|| format!("cannot read the layer {digest}")),
        }
    }

    /// Opens a blob with every file hashed. Only a build compares files, so a pull is spared that.
    pub fn open_hashed_blob(&self, blob: &Blob) -> Result<Arc<IndexedBlob>> {
        let _one_at_a_time = lock(&self.hashing_lock);
        let indexed = self.open_blob(blob)?;
        if indexed.index.entries.iter().any(|entry| entry.kind.is_unhashed()) {
            return self.save_index(blob, indexed.hashed_index()?);
        }
        Ok(indexed)
    }

    pub fn open_blobs<'a>(
        &self,
        blobs: impl IntoIterator<Item = &'a Blob>,
    ) -> Result<Vec<Arc<IndexedBlob>>> {
        blobs.into_iter().map(|blob| self.open_blob(blob)).collect()
    }

    /// Frees the open blobs on another thread, so that a command that is about to end need not wait.
    pub fn close_blobs(&self) {
        let blobs = std::mem::take(&mut *lock(&self.blob_cache));
        let stack = lock(&self.tallest_stack).take();
        std::thread::Builder::new().spawn(move || drop((blobs, stack))).ok();
    }

    pub fn stack<'a>(&self, blobs: impl IntoIterator<Item = &'a Blob>) -> Result<BlobStack> {
        self.build_stack(self.open_blobs(blobs)?)
    }

    pub fn hashed_stack(&self, blobs: &[Blob]) -> Result<BlobStack> {
        self.build_stack(
            blobs.iter().map(|blob| self.open_hashed_blob(blob)).collect::<Result<_>>()?,
        )
    }

    /// Stacks `blobs`. If they start with the tallest stack so far, that one is extended.
    fn build_stack(&self, blobs: Vec<Arc<IndexedBlob>>) -> Result<BlobStack> {
        let mut tallest = lock(&self.tallest_stack);
        let height = tallest.as_ref().map_or(0, |stack| stack.blobs.len());
        if blobs.len() < height {
            drop(tallest);
            return BlobStack::new(blobs);
        }
        let is_prefix =
            |stack: &BlobStack| stack.blobs.iter().zip(&blobs).all(|(a, b)| Arc::ptr_eq(a, b));
        let mut stack = match tallest.take().filter(is_prefix) {
            Some(stack) => stack,
            None => BlobStack::new(Vec::new())?,
        };
        for blob in blobs.into_iter().skip(stack.blobs.len()) {
            stack.push(blob)?;
        }
        Ok(tallest.insert(stack).clone())
    }

    /// Returns what `derive` computes from `blob`, and caches it on disk under a name and a version.
    pub fn cached_for_blob<T: Serialize + DeserializeOwned>(
        &self,
        blob: &IndexedBlob,
        name_and_version: (&str, u32),
        derive: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let path = self.path("indexes", Digest::from_value(&(name_and_version, blob.index.blob)));
        if let Some(bytes) = read_checksummed(&path)
            && let Ok(cached) = postcard::from_bytes(&bytes)
        {
            return Ok(cached);
        }
        let derived = derive()?;
        self.file_with_content(&encode_with_checksum(&derived)?)?.commit(&path)?;
        Ok(derived)
    }

    /// Returns the digest of a blob's tar, if the blob has an index whose checksum is right.
    pub(super) fn indexed_diff_id(&self, digest: Digest) -> Option<Digest> {
        let bytes = read_checksummed(&self.path("indexes", digest))?;
        let (_version, diff_id): (u32, Digest) = postcard::from_bytes(&bytes).ok()?;
        Some(diff_id)
    }

    fn read_index(&self, digest: Digest, diff_id: Digest) -> Option<Index> {
        let bytes = read_checksummed(&self.path("indexes", digest))?;
        let ((version, found), rest) = postcard::take_from_bytes::<(u32, Digest)>(&bytes).ok()?;
        if version != INDEX_VERSION || found != diff_id {
            return None;
        }
        let index: Index = postcard::from_bytes(rest).ok()?;
        self.has_blob(index.blob, index.size).then_some(index)
    }

    fn index_or_repack<R: Read + Seek>(
        &self,
        blob: &Blob,
        open: impl FnOnce() -> Result<R>,
    ) -> Result<Arc<IndexedBlob>> {
        let BlobRef { digest, size, .. } = blob.descriptor;
        // A buffer smaller than a member lets most bytes go straight to their place.
        let mut bytes = BufReader::new(open()?);
        if let Ok(index) = blob::index(&mut bytes, digest, size)
            && index.diff_id == blob.diff_id
        {
            return self.save_index(blob, index);
        }
        let mut bytes = BufReader::with_capacity(BUFFER_SIZE, bytes.into_inner());
        bytes.rewind()?;
        let staged = self.create_file()?;
        let (index, diff_id) = staged.write_with(|file| {
            blob::repack(bytes, size, BufWriter::with_capacity(BUFFER_SIZE, file))
        })?;
        ensure!(
            diff_id == blob.diff_id,
            "its tar is {diff_id}, and its image says {}",
            blob.diff_id
        );
        self.commit_blob(staged, index.blob)?;
        self.save_index(blob, index)
    }

    /// Stores `index` as the index of `blob`. If `blob` was repacked, it describes the repacked copy.
    fn save_index(&self, blob: &Blob, index: Index) -> Result<Arc<IndexedBlob>> {
        let digest = blob.descriptor.digest;
        let bytes = encode_with_checksum(&(INDEX_VERSION, blob.diff_id, &index))?;
        self.file_with_content(&bytes)?.commit(&self.path("indexes", digest))?;
        Ok(self.cache_blob(digest, index))
    }

    fn cache_blob(&self, digest: Digest, index: Index) -> Arc<IndexedBlob> {
        let storage = Storage::File(self.blob_path(index.blob));
        let indexed = Arc::new(IndexedBlob { index, storage });
        lock(&self.blob_cache).insert(digest, indexed.clone());
        indexed
    }
}

/// Encodes `value`, and appends the digest of that encoding.
fn encode_with_checksum(value: &impl Serialize) -> Result<Vec<u8>> {
    Ok(checksum::append(postcard::to_stdvec(value)?))
}

fn read_checksummed(path: &Path) -> Option<Vec<u8>> {
    std::fs::read(path).ok().filter(|bytes| checksum::strip(bytes).is_some())
}
