//! Prints a command's result, for people or as JSON.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};

use anyhow::Result;
use serde::Serialize;

use crate::recipe::lock::Change;

pub struct Output {
    pub json: bool,
}

impl Output {
    pub fn print(&self, result: &(impl Serialize + Display)) -> Result<()> {
        // An image's labels are anyone's text, and must not drive the terminal.
        self.write(result, &result.to_string().replace(|c: char| c.is_control() && c != '\n', " "))
    }

    /// Prints a script, in which the user's own words must stay as they are.
    pub fn print_verbatim(&self, result: &(impl Serialize + Display)) -> Result<()> {
        self.write(result, &result.to_string())
    }

    fn write(&self, result: &impl Serialize, text: &str) -> Result<()> {
        let text = if self.json { &(serde_json::to_string_pretty(result)? + "\n") } else { text };
        match io::stdout().write_all(text.as_bytes()) {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
            result => Ok(result?),
        }
    }
}

/// Rows with their columns lined up, one on each line.
pub fn table<const COLUMNS: usize>(rows: impl IntoIterator<Item = [String; COLUMNS]>) -> String {
    let rows: Vec<_> = rows.into_iter().collect();
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: [usize; COLUMNS] = std::array::from_fn(width);
    let line = |row: &[String; COLUMNS]| {
        let cells: Vec<_> =
            row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        cells.join("  ").trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}

pub fn changes(changes: &[Change]) -> String {
    table(changes.iter().map(|Change { kind, name, from, to }| {
        let (verb, versions) = match (from.join(", "), to.join(", ")) {
            (from, to) if from.is_empty() => ("added", to),
            (from, to) if to.is_empty() => ("removed", from),
            (from, to) => ("changed", format!("{from} -> {to}")),
        };
        [verb.into(), (*kind).into(), name.clone(), versions]
    }))
}

pub fn size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).display().si().to_string()
}

/// `1 step`, `2 steps`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
