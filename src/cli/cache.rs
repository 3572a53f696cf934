use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use bytesize::ByteSize;
use clap::{Args, Subcommand};
use jiff::{Span, SpanRelativeTo, Timestamp};
use serde::Serialize;

use super::Terminal;
use super::output::{count, size, table};
use crate::base::event::{Event, Observer, activity};
use crate::storage::scratch::Scratch;
use crate::storage::store::{FOLDERS, Item, Limits, Store};
use crate::system::config::Config;

const USUAL_AGE: Duration = Duration::from_hours(30 * 24);

#[derive(Subcommand)]
pub enum Cache {
    /// Show where the store and the scratch space are, and what they hold
    Info,
    /// Remove what has not been used for long; running builds keep their files
    Gc(Gc),
    /// Read every file of the store, and drop those that are damaged
    Check,
}

#[derive(Args)]
pub struct Gc {
    /// Remove what has not been used for this long, such as `12h` or `2w` [default: 30d, unless `--max-size` is given]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    older_than: Option<Duration>,
    /// Remove what was used longest ago, until the store is no larger than this, such as `50GB`
    #[arg(long, value_name = "SIZE")]
    max_size: Option<ByteSize>,
    /// Only say how much would go
    #[arg(long)]
    dry_run: bool,
}

fn duration(text: &str) -> Result<Duration, &'static str> {
    let parse = || {
        let span = if text == "0" { Span::new() } else { text.parse().ok()? };
        // Whoever writes `6m` may mean months.
        let is_clear = span.get_minutes() == 0 || !text.ends_with(['m', 'M']);
        is_clear
            .then_some(span)?
            .to_duration(SpanRelativeTo::days_are_24_hours())
            .ok()?
            .try_into()
            .ok()
    };
    parse().ok_or("expected hours, days or weeks, such as `12h`, `30d` or `2w`")
}

#[derive(Serialize)]
struct Amount {
    files: usize,
    size: u64,
}

#[derive(Serialize)]
struct Info {
    store: String,
    #[serde(flatten)]
    total: Amount,
    folders: BTreeMap<&'static str, Amount>,
    /// By running commands.
    in_use: Amount,
    oldest_use: Option<Timestamp>,
    scratch: String,
    scratch_size: u64,
}

#[derive(Serialize)]
struct Collected {
    dry_run: bool,
    removed: Amount,
    kept: Amount,
    /// `None` if it may be in use.
    scratch_freed: Option<u64>,
}

#[derive(Serialize)]
struct Checked {
    #[serde(flatten)]
    total: Amount,
    dropped: Vec<Dropped>,
}

#[derive(Serialize)]
struct Dropped {
    path: String,
    fault: &'static str,
}

impl Cache {
    pub fn run(&self, terminal: &Terminal) -> Result<ExitCode> {
        let config = Config::load()?;
        // Not opened for use: that would make all that is looked at look fresh.
        let store = Store::for_reading(&config.store);
        let items = store.items()?;
        match self {
            Self::Info => terminal.output.print(&Info::of(&config, &items)?)?,
            Self::Gc(gc) => terminal.output.print(&gc.run(terminal, &config, &store, items)?)?,
            Self::Check => {
                let damaged =
                    activity(&terminal.progress, "check the store", || store.drop_damaged(&items))?;
                let dropped = damaged
                    .iter()
                    .map(|&(item, fault)| Dropped { path: item.path.display().to_string(), fault });
                terminal
                    .output
                    .print(&Checked { total: Amount::of(&items), dropped: dropped.collect() })?;
                return Ok(if damaged.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE });
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

impl Gc {
    fn run(
        &self,
        terminal: &Terminal,
        config: &Config,
        store: &Store,
        items: Vec<Item>,
    ) -> Result<Collected> {
        let age = self.older_than.or(self.max_size.is_none().then_some(USUAL_AGE));
        let before = Amount::of(&items);
        let limit = self.max_size.map(|it| it.0);
        let excess = Limits { age, size: limit }.excess(items);
        let removed = Amount::of(&if self.dry_run { excess } else { store.remove(excess)? });
        let kept = Amount { files: before.files - removed.files, size: before.size - removed.size };
        if limit.is_some_and(|limit| kept.size > limit) {
            let warning = format!("{} stay, since running commands use them", size(kept.size));
            terminal.progress.notify(Event::Warning(&warning));
        }
        if !self.dry_run {
            crate::ops::build::sweep_memory();
        }
        let scratch = Scratch::unswept(&config.scratch)?;
        let scratch_freed = scratch.prune(age.unwrap_or(USUAL_AGE), self.dry_run)?;
        Ok(Collected { dry_run: self.dry_run, removed, kept, scratch_freed })
    }
}

impl Amount {
    fn of<'a>(items: impl IntoIterator<Item = &'a Item>) -> Self {
        let (files, size) =
            items.into_iter().fold((0, 0), |(files, size), it| (files + 1, size + it.size));
        Self { files, size }
    }
}

impl Info {
    fn of(config: &Config, items: &[Item]) -> Result<Self> {
        let in_folder = |name| (name, Amount::of(items.iter().filter(|it| it.folder == name)));
        Ok(Self {
            store: config.store.display().to_string(),
            total: Amount::of(items),
            folders: FOLDERS.map(in_folder).into(),
            in_use: Amount::of(items.iter().filter(|it| it.is_claimed)),
            oldest_use: items.first().map(|it| it.used.try_into()).transpose()?,
            scratch: config.scratch.display().to_string(),
            scratch_size: Scratch::unswept(&config.scratch)?.size(),
        })
    }
}

impl Display for Amount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} in {}", size(self.size), count(self.files, "file"))
    }
}

impl Display for Info {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut rows = vec![["store".into(), self.total.to_string(), self.store.clone()]];
        let parts =
            self.folders.iter().chain([(&"in use", &self.in_use)]).filter(|it| it.1.size > 0);
        rows.extend(parts.map(|(name, it)| [format!("  {name}"), it.to_string(), String::new()]));
        rows.extend(
            self.oldest_use
                .map(|it| ["  oldest use".into(), it.strftime("%F").to_string(), String::new()]),
        );
        rows.push(["scratch".into(), size(self.scratch_size), self.scratch.clone()]);
        f.write_str(&table(rows))
    }
}

impl Display for Collected {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verb = if self.dry_run { "Would remove" } else { "Removed" };
        writeln!(f, "{verb} {} from the store, which keeps {}", self.removed, self.kept)?;
        match self.scratch_freed {
            Some(freed) => writeln!(f, "{verb} {} from the scratch space", size(freed)),
            None => writeln!(f, "Left the scratch space, which another command may be using"),
        }
    }
}

impl Display for Checked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Dropped { path, fault } in &self.dropped {
            writeln!(f, "Dropped {path}: {fault}")?;
        }
        match self.dropped.len() {
            0 => writeln!(f, "Checked {}: nothing is damaged", self.total),
            _ => writeln!(
                f,
                "Checked {}. Run `make` or `pull` again for the images that you use",
                self.total
            ),
        }
    }
}
