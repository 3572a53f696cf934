//! Guesses why two builds of one step made different bytes, from the words in which they differ.

use std::collections::BTreeSet;

use anyhow::Result;
use bstr::ByteSlice;
use serde::Serialize;

use super::files::{FileChange, How};
use crate::base::byte_range::{MAX_PIECE, number};
use crate::base::image_path::split;
use crate::format::tree::Kind;
use crate::image::Files;
use crate::storage::sandbox::PROCESS_ID_SHIFT;

/// Of each side, this many differing words are looked at.
const MOST_WORDS: usize = 300;
/// In a binary file, a shorter word is most likely noise.
const SHORTEST_WORD: usize = 6;
/// Around the differing bytes, so that their words are whole.
const MARGIN: usize = 256;
/// 2020-01-01. An earlier time is not a build's.
const EARLIEST: u64 = 1_577_836_800;
const WEEK: u64 = 7 * 86_400;

/// The surest comes first.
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
pub struct Conditions {
    /// In seconds since 1970.
    pub time: u64,
    /// Of jobs, and of cores.
    pub counts: [usize; 2],
}

impl Cause {
    /// What it is, and what to do about it.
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

    /// For `change`, which is one of `changes` between the two builds.
    pub fn of(
        change: &FileChange,
        changes: &[FileChange],
        builds: [&Files; 2],
        second: Conditions,
    ) -> Result<Self> {
        let path = &change.path;
        let nodes = builds.map(|build| Some(&build.tree.get(path)?.kind));
        Ok(match (change.change, nodes) {
            (How::Content, [Some(Kind::Symlink(a)), Some(Kind::Symlink(b))]) => guess(a, b, second),
            (How::Content, _) => {
                let mut cause = Self::Randomness;
                for piece in 0..change.from_size.min(change.to_size).div_ceil(MAX_PIECE) {
                    let [a, b] = builds.map(|build| {
                        build.with_file(path, |file| file.after(piece * MAX_PIECE)?.head(MAX_PIECE))
                    });
                    cause =
                        cause.min(guess(&a?.unwrap_or_default(), &b?.unwrap_or_default(), second));
                }
                cause
            }
            // It may be one file under two names.
            (How::Added | How::Removed, _) => {
                let names = |how| {
                    let beside = |it: &&FileChange| split(&it.path).0 == split(path).0;
                    let changes = changes.iter().filter(beside).filter(|it| it.change == how);
                    bstr::join("\n", changes.map(|it| split(&it.path).1))
                };
                guess(&names(How::Removed), &names(How::Added), second)
            }
            _ => Self::Randomness,
        })
    }
}

fn guess(first: &[u8], second: &[u8], conditions: Conditions) -> Cause {
    let same_start = first.iter().zip(second).take_while(|(a, b)| a == b).count();
    let ends = first[same_start..].iter().rev().zip(second[same_start..].iter().rev());
    let same_end = ends.take_while(|(a, b)| a == b).count();
    let is_text = !first.contains(&0) && first.is_utf8();
    let [first, second] = [first, second].map(|bytes| {
        &bytes[same_start.saturating_sub(MARGIN)..bytes.len() - same_end.saturating_sub(MARGIN)]
    });
    if first != second && is_shuffled(first, second, is_text) {
        return Cause::Order;
    } else if holds_binary_time(first, second, conditions.time) {
        return Cause::Time;
    }
    let shortest = if is_text { 1 } else { SHORTEST_WORD };
    let only_in = |one, other| {
        let others = BTreeSet::from_iter(words(other, shortest));
        Vec::from_iter(words(one, shortest).filter(|it| !others.contains(it)).take(MOST_WORDS))
    };
    let old = only_in(first, second);
    let new = only_in(second, first);
    let pairs = old.iter().flat_map(|a| new.iter().map(move |b| (a, b)));
    pairs.filter_map(|(a, b)| of_words(a, b, conditions)).min().unwrap_or(Cause::Randomness)
}

fn words(bytes: &[u8], shortest: usize) -> impl Iterator<Item = &str> {
    let runs = bytes.split(|byte| !byte.is_ascii_graphic()).filter(move |it| it.len() >= shortest);
    runs.filter_map(|it| it.to_str().ok())
}

fn is_shuffled(first: &[u8], second: &[u8], is_text: bool) -> bool {
    let sorted = |bytes| {
        let mut words = Vec::from_iter(words(bytes, 1));
        words.sort_unstable();
        words
    };
    let counts = |bytes: &[u8]| {
        bytes.iter().fold([0usize; 256], |mut counts, &byte| {
            counts[usize::from(byte)] += 1;
            counts
        })
    };
    // Two times, or two short numbers, can have the same digits.
    let differs_widely = || first.iter().zip(second).filter(|(a, b)| a != b).nth(16).is_some();
    counts(first) == counts(second)
        && (differs_widely() || is_text && sorted(first) == sorted(second))
}

/// Seconds in four bytes, as gzip and Python's bytecode have them, or the time in a zip's header.
fn holds_binary_time(first: &[u8], second: &[u8], now: u64) -> bool {
    let differing = first.iter().zip(second).enumerate().filter(|(_, (a, b))| a != b);
    differing.take(MOST_WORDS).any(|(at, _)| {
        let seconds = |bytes: &[u8]| bytes.get(at..at + 4).map_or(0, number);
        let is_in_zip =
            (10..14).any(|back| at >= back && first[at - back..].starts_with(b"PK\x03\x04"));
        is_in_zip || are_times(seconds(first), seconds(second), now)
    })
}

fn are_times(first: u64, second: u64, now: u64) -> bool {
    (EARLIEST..=second).contains(&first) && second.abs_diff(now) < WEEK
}

/// Two words can stand for each other only if they have the same punctuation.
fn of_words(first: &str, second: &str, conditions: Conditions) -> Option<Cause> {
    let is_mark = |it: char| !it.is_ascii_alphanumeric();
    if first.matches(is_mark).ne(second.matches(is_mark)) {
        return None;
    } else if is_date(first) && is_date(second) {
        return Some(Cause::Time);
    }
    let parts = first.split(is_mark).zip(second.split(is_mark)).filter(|(a, b)| a != b);
    let of_numbers = parts.filter_map(|(a, b)| of_numbers(a, b, conditions));
    let same_start = first.bytes().zip(second.bytes()).take_while(|(a, b)| a == b).count();
    let is_path = same_start > 4 && first[..same_start].contains('/');
    of_numbers.chain(is_path.then_some(Cause::Path)).min()
}

fn is_date(word: &str) -> bool {
    let shape = word.replace(|it: char| it.is_ascii_digit(), "0");
    ["00:00", "0000-00-00"].iter().any(|it| shape.contains(it))
        || word.starts_with("20") && ["00000000", "00000000000000"].contains(&&*shape)
}

fn of_numbers(first: &str, second: &str, conditions: Conditions) -> Option<Cause> {
    let parsed = |radix: u32, most_digits: usize| {
        let parse = |text: &str| {
            let digits = text.trim_matches(|it: char| !it.is_digit(radix));
            u64::from_str_radix(&digits[..digits.len().min(most_digits)], radix).ok()
        };
        parse(first).zip(parse(second))
    };
    // Seconds have ten digits, and more are fractions. tar writes them in octal.
    let mut as_seconds = parsed(10, 10).into_iter().chain(parsed(8, 11));
    let mut as_ids = parsed(10, 8).into_iter().chain(parsed(16, 8));
    if as_seconds.any(|(a, b)| are_times(a, b, conditions.time)) {
        Some(Cause::Time)
    } else if as_ids.any(|(a, b)| b > a && (b - a).abs_diff(PROCESS_ID_SHIFT) < 100) {
        Some(Cause::ProcessId)
    } else {
        let counts = conditions.counts.map(|it| it as u64);
        parsed(10, 8)
            .filter(|&(a, b)| a < 1024 && counts.contains(&b) && second.len() < 6)
            .map(|_| Cause::Cores)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_cause_is_told_from_the_others() {
        let second = Conditions { time: 1_800_000_000, counts: [3, 3] };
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
        for (a, b, cause) in cases {
            assert_eq!(guess(a, b, second), cause, "{}", a.as_bstr());
        }
    }
}
