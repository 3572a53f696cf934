//! Reads that go on without a file that cannot be read. Each such file is kept, to be reported.

use std::collections::BTreeMap;

use anyhow::{Error, Result};
use bstr::BString;

use super::Files;
use crate::base::byte_range::ByteRange;
use crate::base::event::{Event, Observer};
use crate::format::blob::Damaged;

/// No more than this is read of a package list or a script.
const MAX_TEXT_SIZE: u64 = 64 << 20;

impl Files {
    /// Reads a list or a script. The result is empty if the file is missing or cannot be read.
    pub fn read_or_empty(&self, path: impl AsRef<[u8]>) -> Vec<u8> {
        self.read_or_record(path.as_ref(), |file| file.head(MAX_TEXT_SIZE)).unwrap_or_default()
    }

    pub(super) fn read_or_record<T>(
        &self,
        path: &[u8],
        read: impl Fn(ByteRange<'_>) -> Result<T>,
    ) -> Option<T> {
        self.with_file(path, read).unwrap_or_else(|error| {
            let real_path = self.find_file(path).unwrap_or_else(|| path.into());
            self.unreadable.borrow_mut().insert(real_path, error);
            None
        })
    }

    /// Returns the paths that could not be read since the last call, each with the reason.
    pub fn take_unreadable(&self) -> BTreeMap<BString, Error> {
        self.unreadable.take()
    }

    /// Warns of each file that a command has had to do without. `image` is how the user named the image.
    pub fn report_unreadable(&self, image: &str, observer: &dyn Observer) -> Result<()> {
        for (path, error) in self.take_unreadable() {
            // That is a fault of the store, and not of the image.
            if error.is::<Damaged>() {
                return Err(error);
            }
            let warning =
                format!("`/{path}` in `{image}` cannot be read, and is ignored: {error:#}");
            observer.notify(Event::Warning(&warning));
        }
        Ok(())
    }
}
