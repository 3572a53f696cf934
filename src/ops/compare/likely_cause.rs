//! Guesses why two builds of one step made different bytes, from the words in which they differ.

use std::collections::BTreeSet;

use anyhow::Result;
use bstr::ByteSlice;
use serde::Serialize;

use super::files::{ChangeKind, FileChange};
use crate::base::byte_range::{MAX_READ_SIZE, read_le};
use crate::base::image_path::split;
use crate::format::tree::Kind;
use crate::image::Files;
use crate::storage::sandbox::PROCESS_ID_SHIFT;

/// No more differing words than this are looked at on each side.
const MAX_WORDS: usize = 300;
/// In a binary file, a shorter word is most likely noise.
const MIN_BINARY_WORD_LENGTH: usize = 6;
/// This many bytes are kept around the differing ones, so that their words are whole.
const MARGIN: usize = 256;
/// A time before 2020-01-01 cannot be the time of a build.
const EARLIEST_BUILD_TIME: u64 = 1_577_836_800;
const WEEK: u64 = 7 * 86_400;

/// Why a file is not reproducible. The cause that can be told most surely comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Cause {
    Order,
    Time,
    ProcessId,
    Path,
    Cores,
    Randomness,
}

/// What is known of the second build.
#[derive(Clone, Copy)]
pub struct BuildConditions {
    /// When it ran, in seconds since 1970.
    pub time: u64,
    /// Its number of jobs and its number of cores.
    pub job_and_core_counts: [usize; 2],
}

impl Cause {
    /// Returns a name for the cause, and what to do about it.
    pub fn advice(self) -> (&'static str, &'static str) {
        match self {
            Self::Order => ("an order", "sort what `find`, a glob or parallel jobs give"),
            Self::Time => (
                "a time",
                "use `$SOURCE_DATE_EPOCH`, as `date -d @…`, `gzip -n` and `tar --mtime` can",
            ),
            Self::ProcessId => (
                "a process id",
                "keep `$$` out of files; with nvcc, compile with `-c` before linking",
            ),
            Self::Path => {
                ("a path", "build in a fixed folder under `/build`, not in one from `mktemp`")
            }
            Self::Cores => {
                ("the number of cores", "keep `$JOBS` and `nproc` out of what is installed")
            }
            Self::Randomness => (
                "randomness",
                "fix the seed, or make the file at run time; a compressed file hides any other cause",
            ),
        }
    }

    /// Guesses the cause of `change`, which is one of the `changes` between the two builds.
    pub fn guess(
        change: &FileChange,
        changes: &[FileChange],
        builds: [&Files; 2],
        conditions: BuildConditions,
    ) -> Result<Self> {
        let path = &change.path;
        let kinds = builds.map(|build| Some(&build.tree.get(path)?.kind));
        Ok(match (change.change, kinds) {
            (ChangeKind::Content, [Some(Kind::Symlink(old)), Some(Kind::Symlink(new))]) => {
                guess_from_bytes(old, new, conditions)
            }
            (ChangeKind::Content, _) => {
                let mut cause = Self::Randomness;
                for piece in 0..change.from_size.min(change.to_size).div_ceil(MAX_READ_SIZE) {
                    let [old, new] = builds.map(|build| {
                        build.with_file(path, |file| {
                            file.skip(piece * MAX_READ_SIZE)?.head(MAX_READ_SIZE)
                        })
                    });
                    let old = old?.unwrap_or_default();
                    let new = new?.unwrap_or_default();
                    cause = cause.min(guess_from_bytes(&old, &new, conditions));
                }
                cause
            }
            // The two builds may have given one file different names.
            (ChangeKind::Added | ChangeKind::Removed, _) => {
                let (folder, _) = split(path);
                let names_in_folder = |kind| {
                    let names = changes.iter().filter_map(|other| {
                        let (other_folder, name) = split(&other.path);
                        (other.change == kind && other_folder == folder).then_some(name)
                    });
                    bstr::join("\n", names)
                };
                let removed = names_in_folder(ChangeKind::Removed);
                let added = names_in_folder(ChangeKind::Added);
                guess_from_bytes(&removed, &added, conditions)
            }
            _ => Self::Randomness,
        })
    }
}

fn guess_from_bytes(first: &[u8], second: &[u8], conditions: BuildConditions) -> Cause {
    let same_start = first.iter().zip(second).take_while(|(a, b)| a == b).count();
    let ends = first[same_start..].iter().rev().zip(second[same_start..].iter().rev());
    let same_end = ends.take_while(|(a, b)| a == b).count();
    let is_text = !first.contains(&0) && first.is_utf8();
    let [first, second] = [first, second].map(|bytes| {
        &bytes[same_start.saturating_sub(MARGIN)..bytes.len() - same_end.saturating_sub(MARGIN)]
    });
    if first != second && is_shuffled(first, second, is_text) {
        return Cause::Order;
    }
    if has_binary_time(first, second, conditions.time) {
        return Cause::Time;
    }
    let min_length = if is_text { 1 } else { MIN_BINARY_WORD_LENGTH };
    let only_in = |one, other| -> Vec<_> {
        let others: BTreeSet<_> = words(other, min_length).collect();
        words(one, min_length).filter(|word| !others.contains(word)).take(MAX_WORDS).collect()
    };
    let old_words = only_in(first, second);
    let new_words = only_in(second, first);
    old_words
        .iter()
        .flat_map(|old| new_words.iter().filter_map(|new| guess_from_words(old, new, conditions)))
        .min()
        .unwrap_or(Cause::Randomness)
}

fn words(bytes: &[u8], min_length: usize) -> impl Iterator<Item = &str> {
    bytes
        .split(|byte| !byte.is_ascii_graphic())
        .filter(move |word| word.len() >= min_length)
        .filter_map(|word| word.to_str().ok())
}

fn is_shuffled(first: &[u8], second: &[u8], is_text: bool) -> bool {
    let sorted_words = |bytes| {
        let mut words: Vec<_> = words(bytes, 1).collect();
        words.sort_unstable();
        words
    };
    if histogram(first) != histogram(second) {
        return false;
    }
    // Two times, or two short numbers, can have the same digits in another order.
    let differs_widely = first.iter().zip(second).filter(|(a, b)| a != b).nth(16).is_some();
    differs_widely || is_text && sorted_words(first) == sorted_words(second)
}

fn histogram(bytes: &[u8]) -> [usize; 256] {
    let mut counts = [0; 256];
    for &byte in bytes {
        counts[usize::from(byte)] += 1;
    }
    counts
}

/// Looks for seconds in four bytes, as gzip and Python's bytecode have them, and for the time in a
/// zip's header.
fn has_binary_time(first: &[u8], second: &[u8], now: u64) -> bool {
    let differing = first.iter().zip(second).enumerate().filter(|(_, (a, b))| a != b);
    differing.take(MAX_WORDS).any(|(offset, _)| {
        let seconds = |bytes: &[u8]| bytes.get(offset..offset + 4).map_or(0, read_le);
        let is_zip_time = (10..14)
            .any(|back| offset >= back && first[offset - back..].starts_with(b"PK\x03\x04"));
        is_zip_time || are_build_times(seconds(first), seconds(second), now)
    })
}

fn are_build_times(first: u64, second: u64, now: u64) -> bool {
    (EARLIEST_BUILD_TIME..=second).contains(&first) && second.abs_diff(now) < WEEK
}

fn guess_from_words(first: &str, second: &str, conditions: BuildConditions) -> Option<Cause> {
    // One word can have replaced the other only if they have the same punctuation.
    let is_punctuation = |c: char| !c.is_ascii_alphanumeric();
    if first.matches(is_punctuation).ne(second.matches(is_punctuation)) {
        return None;
    }
    if is_date(first) && is_date(second) {
        return Some(Cause::Time);
    }
    let same_start = first.bytes().zip(second.bytes()).take_while(|(a, b)| a == b).count();
    let is_path = same_start > 4 && first[..same_start].contains('/');
    first
        .split(is_punctuation)
        .zip(second.split(is_punctuation))
        .filter(|(old, new)| old != new)
        .filter_map(|(old, new)| guess_from_numbers(old, new, conditions))
        .chain(is_path.then_some(Cause::Path))
        .min()
}

fn is_date(word: &str) -> bool {
    let shape = word.replace(|c: char| c.is_ascii_digit(), "0");
    ["00:00", "0000-00-00"].iter().any(|pattern| shape.contains(pattern))
        || word.starts_with("20") && ["00000000", "00000000000000"].contains(&shape.as_str())
}

fn guess_from_numbers(first: &str, second: &str, conditions: BuildConditions) -> Option<Cause> {
    let parse_both = |radix: u32, max_digits: usize| {
        let parse = |text: &str| {
            let digits = text.trim_matches(|c: char| !c.is_digit(radix));
            u64::from_str_radix(&digits[..digits.len().min(max_digits)], radix).ok()
        };
        parse(first).zip(parse(second))
    };
    let are_times = |(old, new)| are_build_times(old, new, conditions.time);
    let are_process_ids =
        |(old, new): (u64, u64)| new > old && (new - old).abs_diff(PROCESS_ID_SHIFT) < 100;
    let are_core_counts = |(old, new): (u64, u64)| {
        old < 1024
            && second.len() < 6
            && conditions.job_and_core_counts.iter().any(|&count| count as u64 == new)
    };
    // Seconds have ten digits, and any more are fractions. tar writes them in octal.
    if parse_both(10, 10).is_some_and(are_times) || parse_both(8, 11).is_some_and(are_times) {
        Some(Cause::Time)
    } else if parse_both(10, 8).is_some_and(are_process_ids)
        || parse_both(16, 8).is_some_and(are_process_ids)
    {
        Some(Cause::ProcessId)
    } else if parse_both(10, 8).is_some_and(are_core_counts) {
        Some(Cause::Cores)
    } else {
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_cause_is_told_from_the_others() {
        let conditions = BuildConditions { time: 1_800_000_000, job_and_core_counts: [3, 3] };
        let gzip = |time: u32| [&b"\x1f\x8b\x08\0"[..], &time.to_le_bytes(), b"\0\x03"].concat();
        let cases: [(&[u8], &[u8], Cause); 11] = [
            (b"at 12:30:01 UTC", b"at 12:30:10 UTC", Cause::Time),
            (b"t=1790000000123", b"t=1800000000456", Cause::Time),
            (b"\x0015254247600\0", b"\x0015322351000\0", Cause::Time),
            (&gzip(1_799_999_990), &gzip(1_800_000_000), Cause::Time),
            (b"pid 7", b"pid 1009", Cause::ProcessId),
            (
                b"\0\x8fA9\0tmpxft_0000001a_0\0",
                b"\0Z\x01\x02\0tmpxft_00000402_0\0",
                Cause::ProcessId,
            ),
            (b"\0/tmp/tmp.xYzQrs/a.c\0", b"\0/tmp/tmp.kLmNoP/a.c\0", Cause::Path),
            (b"make -j4", b"make -j3", Cause::Cores),
            (b"a\nb\n", b"b\na\n", Cause::Order),
            (b"key 9f86d081884c7d65", b"key 60303ae22b998861", Cause::Randomness),
            (b"\0\x014\x02", b"\0\x033\x04", Cause::Randomness),
        ];
        for (first, second, cause) in cases {
            assert_eq!(guess_from_bytes(first, second, conditions), cause, "{}", first.as_bstr());
        }
    }
}
