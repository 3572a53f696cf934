//! Reads the logins in `~/.netrc`, which curl, git and pip use too.

use anyhow::{Context, Result};
use url::Url;

use crate::base::diagnostic::Diagnostic;
use crate::system::host;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Login {
    pub user: String,
    pub password: String,
}

/// The login for the host of `url`, unless `url` has one of its own.
pub fn login_for(url: &Url) -> Result<Option<Login>> {
    let in_home = || Some(host::path_variable("HOME")?.join(".netrc")).filter(|path| path.exists());
    let path = host::path_variable("NETRC").or_else(in_home);
    let has_login = !url.username().is_empty() || url.password().is_some();
    let (Some(path), Some(machine), false) = (path, url.host_str(), has_login) else {
        return Ok(None);
    };
    let bytes = host::read_if_present(&path).context(
        Diagnostic::bad_input("cannot read the logins for downloads")
            .hint("make the file readable, or name another one in `NETRC`"),
    )?;
    Ok(bytes.and_then(|bytes| find(&String::from_utf8_lossy(&bytes), machine)))
}

/// The `default` entry is never used, since it would send a password to any host that a recipe names.
fn find(text: &str, machine: &str) -> Option<Login> {
    let mut words = words(text).into_iter();
    let mut found: Option<Login> = None;
    while let Some(keyword) = words.next() {
        match (keyword.as_str(), &mut found) {
            ("machine" | "default", Some(_)) => break,
            ("machine", None) => {
                found = words.next()?.eq_ignore_ascii_case(machine).then(Login::default);
            }
            ("login", Some(login)) => login.user = words.next()?,
            ("password", Some(login)) => login.password = words.next()?,
            ("login" | "password" | "account", _) => drop(words.next()),
            _ => {}
        }
    }
    found
}

/// Splits the file into words, without its comments and macros. A word may be in double quotes.
fn words(text: &str) -> Vec<String> {
    let mut words = Vec::new();
    let mut lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
    while let Some(mut rest) = lines.next() {
        if rest.starts_with("macdef") {
            lines.find(|line| line.is_empty());
            continue;
        }
        // A password may start with `#`.
        while !rest.is_empty()
            && (!rest.starts_with('#') || words.last().is_some_and(|last| last == "password"))
        {
            let quoted = rest.strip_prefix('"').and_then(|inside| inside.split_once('"'));
            let (word, after) =
                quoted.or_else(|| rest.split_once(char::is_whitespace)).unwrap_or((rest, ""));
            words.push(word.to_owned());
            rest = after.trim_start();
        }
    }
    words
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_gets_only_its_own_login() {
        let text = "# machine b.test\nmachine a.test login machine password #x\n\
            macdef init\nmachine b.test login no\n\n\
            machine b.test\n  login bob\n  password \"two words\"\ndefault login all password all";
        let login = |user: &str, password: &str| {
            Some(Login { user: user.into(), password: password.into() })
        };
        assert_eq!(find(text, "a.test"), login("machine", "#x"));
        assert_eq!(find(text, "b.test"), login("bob", "two words"));
        assert_eq!(find(text, "c.test"), None);
    }
}
