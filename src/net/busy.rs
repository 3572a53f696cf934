//! Describes a server that is busy: the limit that was met, and how long it asks to wait.

use std::time::Duration;

use jiff::Timestamp;
use jiff::fmt::rfc2822::DateTimeParser;
use reqwest::StatusCode;
use reqwest::blocking::Response;

use super::error_body::ErrorBody;
use super::retry::{AttemptError, MAX_TOTAL_DELAY};
use crate::base::diagnostic::Diagnostic;
use crate::system::host;

pub struct Busy {
    pub status: StatusCode,
    pub reasons: Vec<String>,
    pub retry_after: Option<Duration>,
    pub limit: Option<String>,
}

impl Busy {
    pub fn from_response(response: Response) -> Self {
        let header = |name: &str| response.headers().get(name)?.to_str().ok();
        let retry_after = header("retry-after").and_then(parse_retry_after);
        let limit = header("ratelimit-limit").and_then(describe_limit);
        Self {
            status: response.status(),
            retry_after,
            limit,
            reasons: ErrorBody::read(response).reasons,
        }
    }
}

/// The error is transient, unless a rate limit lasts longer than all attempts would.
impl From<Busy> for AttemptError {
    fn from(Busy { status, reasons, retry_after, limit }: Busy) -> Self {
        // A warning shows only the message, so it holds the limit and the wait.
        let limit = limit.filter(|_| status == StatusCode::TOO_MANY_REQUESTS);
        let limit = limit.map(|limit| format!(" (its limit is {limit})")).unwrap_or_default();
        let wait =
            retry_after.map(|wait| format!(", and asks to wait {}", describe_time(wait.as_secs())));
        let message = format!("the server answered {status}{limit}{}", wait.unwrap_or_default());
        if status != StatusCode::TOO_MANY_REQUESTS {
            let line = [vec![message], reasons].concat().join(": ");
            return Self::Transient { error: anyhow::Error::msg(line), retry_after };
        }
        let error = Diagnostic::failure(message)
            .quote(&reasons.join("\n"))
            .hint("try again later, log in for a higher limit, or name a mirror under `[mirrors]`")
            .into();
        if retry_after > Some(MAX_TOTAL_DELAY) {
            return Self::Fatal(error);
        }
        Self::Transient { error, retry_after }
    }
}

/// The header holds a number of seconds, or a date.
fn parse_retry_after(text: &str) -> Option<Duration> {
    if let Ok(seconds) = text.parse() {
        return Some(Duration::from_secs(seconds));
    }
    let date = DateTimeParser::new().parse_timestamp(text).ok()?;
    date.duration_since(Timestamp::try_from(host::now()).ok()?).try_into().ok()
}

/// Docker Hub writes `100;w=21600` for 100 requests in six hours.
fn describe_limit(header: &str) -> Option<String> {
    let (count, window) = header.split_once(";w=").unwrap_or((header, ""));
    let window = window.parse().map(|seconds| format!(" in {}", describe_time(seconds)));
    Some(format!("{} requests{}", count.parse::<u64>().ok()?, window.unwrap_or_default()))
}

fn describe_time(seconds: u64) -> String {
    match seconds {
        ..120 => format!("{seconds} s"),
        120..7200 => format!("{} minutes", seconds.div_ceil(60)),
        _ => format!("{} hours", seconds.div_ceil(3600)),
    }
}
