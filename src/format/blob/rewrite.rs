//! Writes a copy of a blob in which some files are edited. Only the members that change are compressed.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io::{self, Write};
use std::ops::Range;

use anyhow::Result;
use rayon::prelude::*;

use super::gzip_member::{self, Member};
use super::{BLOCK_SIZE, Index, IndexedBlob, Reader};
use crate::base::byte_range::ByteRange;
use crate::base::digest::{Digest, Hashing};
use crate::base::edit::{self, Edit};
use crate::format::tree::Kind;

/// So many members are in memory at once.
const BATCH_SIZE: usize = 128;
const MEMBERS_PER_TASK: usize = 8;

pub struct EditedFile {
    pub edits: Vec<Edit>,
    /// The digest of the content after the edits.
    pub digest: Digest,
}

/// The part of a file that one member holds.
struct Piece {
    entry: usize,
    offset: u64,
    in_member: Range<usize>,
}

struct RewrittenMember {
    content: Vec<u8>,
    bytes: Vec<u8>,
    member: Member,
}

impl IndexedBlob {
    /// Calls `read` with the file that is entry number `entry`.
    pub fn with_file<T>(
        &self,
        entry: usize,
        read: impl FnOnce(ByteRange<'_>) -> Result<T>,
    ) -> Result<T> {
        let reader = RefCell::new(Reader::open(self)?);
        read(ByteRange::new(&Reader::file(&reader, entry), self.index.entries[entry].size()))
    }

    /// `files` has the edits of each file, by the number of its entry.
    pub fn rewrite(&self, files: &BTreeMap<usize, EditedFile>, to: impl Write) -> Result<Index> {
        let mut index = self.index.clone();
        let mut pieces: BTreeMap<usize, Vec<Piece>> = BTreeMap::new();
        for (&entry, file) in files {
            index.entries[entry].kind =
                Kind::File { size: index.entries[entry].size(), digest: file.digest };
            let extent = index.extent(entry);
            let blocks = extent.blocks.map(|member| (member, 0..BLOCK_SIZE));
            let parts = blocks.chain(extent.tail.map(|tail| (tail.member, tail.bytes)));
            for ((member, in_member), offset) in parts.zip((0..).step_by(BLOCK_SIZE)) {
                pieces.entry(member).or_default().push(Piece { entry, offset, in_member });
            }
        }

        let mut blob = Hashing::new(to);
        let mut tar = Hashing::new(io::sink());
        let numbers: Vec<_> = (0..index.members.len()).collect();
        index.members.clear();
        for batch in numbers.chunks(BATCH_SIZE) {
            let tasks = batch
                .par_chunks(MEMBERS_PER_TASK)
                .map(|numbers| self.rewrite_members(numbers, &pieces, files));
            for RewrittenMember { content, bytes, member } in
                tasks.collect::<Result<Vec<_>>>()?.into_iter().flatten()
            {
                index.members.push(Member { start: blob.size() + member.start, ..member });
                tar.write_all(&content)?;
                blob.write_all(&bytes)?;
            }
        }
        blob.flush()?;
        (index.blob, index.size) = blob.digest_and_size();
        (index.diff_id, _) = tar.digest_and_size();
        Ok(index)
    }

    fn rewrite_members(
        &self,
        numbers: &[usize],
        pieces: &BTreeMap<usize, Vec<Piece>>,
        files: &BTreeMap<usize, EditedFile>,
    ) -> Result<Vec<RewrittenMember>> {
        let mut reader = Reader::open(self)?;
        let file_reader = RefCell::new(Reader::open(self)?);
        let rewrite = |&number: &usize| {
            let mut content = reader.inflated(number)?.to_vec();
            for Piece { entry, offset, in_member } in pieces.get(&number).into_iter().flatten() {
                let file = Reader::file(&file_reader, *entry);
                let file = ByteRange::new(&file, self.index.entries[*entry].size());
                edit::apply(&files[entry].edits, file, *offset, &mut content[in_member.clone()])?;
            }
            let (bytes, member) = if content == reader.inflated(number)? {
                gzip_member::wrap(&content, reader.deflated(number)?)
            } else {
                gzip_member::encode(&content)
            };
            Ok(RewrittenMember { content, bytes, member })
        };
        numbers.iter().map(rewrite).collect()
    }
}
