//! Shows what is going on: live on a terminal, and as plain lines in a batch job's log.

use std::collections::BTreeMap;
use std::io::{self, IsTerminal, Write};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use console::style;
use indicatif::{MultiProgress, ProgressBar, ProgressDrawTarget, ProgressStyle};

use super::output::{count, size};
use crate::event::{Event, Observer};
use crate::slots::lock;

const TICK: Duration = Duration::from_millis(200);
/// How often a log hears of downloads that go on.
const PLAIN_INTERVAL: Duration = Duration::from_secs(10);

pub struct Progress {
    quiet: bool,
    is_live: bool,
    bars: MultiProgress,
    activities: Mutex<BTreeMap<String, ProgressBar>>,
    downloads: Mutex<Option<Downloads>>,
}

struct Downloads {
    bar: ProgressBar,
    files: usize,
    pending: usize,
    last_told: Instant,
}

impl Progress {
    pub fn new(quiet: bool) -> Self {
        let is_live = !quiet && io::stderr().is_terminal();
        let target =
            if is_live { ProgressDrawTarget::stderr() } else { ProgressDrawTarget::hidden() };
        let (activities, downloads) = Default::default();
        Self {
            quiet,
            is_live,
            bars: MultiProgress::with_draw_target(target),
            activities,
            downloads,
        }
    }

    fn say(&self, line: &str) {
        if !self.quiet {
            // A closed standard error is no reason to stop a build.
            self.bars.suspend(|| writeln!(io::stderr(), "{line}").ok());
        }
    }

    fn bar(&self, template: &str) -> ProgressBar {
        let style = ProgressStyle::with_template(template).expect("the templates are constants");
        let bar = self.bars.add(ProgressBar::new(0).with_style(style.progress_chars("=> ")));
        if self.is_live {
            bar.enable_steady_tick(TICK);
        }
        bar
    }

    fn download(&self, event: Event<'_>) {
        let mut slot = lock(&self.downloads);
        let downloads = slot.get_or_insert_with(|| Downloads {
            bar: self.bar("{spinner} download [{bar:30}] {decimal_bytes} of {decimal_total_bytes}, {decimal_bytes_per_sec}"),
            files: 0,
            pending: 0,
            last_told: Instant::now(),
        });
        let bar = &downloads.bar;
        match event {
            Event::DownloadQueued { files, bytes } => {
                downloads.files += files;
                downloads.pending += 1;
                bar.inc_length(bytes);
            }
            Event::DownloadAdvanced { bytes } => {
                bar.inc(bytes);
                // An index's size is not known ahead.
                bar.set_length(bar.position().max(bar.length().unwrap_or(0)));
                if !self.is_live && downloads.last_told.elapsed() > PLAIN_INTERVAL {
                    downloads.last_told = Instant::now();
                    self.say(&format!(
                        "Downloading: {} of {}",
                        size(bar.position()),
                        size(bar.length().unwrap_or(0))
                    ));
                }
            }
            _ if downloads.pending > 1 => downloads.pending -= 1,
            _ => {
                bar.finish_and_clear();
                if bar.position() > 0 {
                    self.say(&format!(
                        "Downloaded {} for {}",
                        size(bar.position()),
                        count(downloads.files, "file")
                    ));
                }
                *slot = None;
            }
        }
    }
}

impl Observer for Progress {
    fn notify(&self, event: Event<'_>) {
        match event {
            Event::Note(note) => self.say(note),
            Event::DownloadQueued { .. }
            | Event::DownloadAdvanced { .. }
            | Event::DownloadEnded => {
                self.download(event);
            }
            Event::Started { label } if self.is_live => {
                let bar = self.bar("{spinner} {prefix:.bold} {elapsed} {wide_msg:.dim}");
                lock(&self.activities).insert(label.into(), bar.with_prefix(label.to_owned()));
            }
            Event::Started { label } => self.say(&format!("start  {label}")),
            Event::Logged { label, line } => {
                if let Some(bar) = lock(&self.activities).get(label) {
                    bar.set_message(line.to_owned());
                }
            }
            Event::Ended { label, took, ok } => {
                if let Some(bar) = lock(&self.activities).remove(label) {
                    bar.finish_and_clear();
                }
                let verdict = if ok { style("done  ").green() } else { style("failed").red() };
                self.say(&format!(
                    "{} {label} ({:.1} s)",
                    verdict.for_stderr(),
                    took.as_secs_f64()
                ));
            }
        }
    }
}
