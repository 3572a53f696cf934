//! Gives Unix line ends to a script that was saved with CRLF, which neither a shell nor the kernel
//! can run.

use std::io::{self, Read};
use std::path::Path;

use bstr::ByteSlice;

/// How much of a file is searched for the end of its first line.
const HEAD_SIZE: u64 = 256;

/// Returns the converted content of `file`, or `None` if it is no such script.
pub fn converted_script(file: &Path, is_executable: bool) -> io::Result<Option<Vec<u8>>> {
    let extension = file.extension();
    let has_shell_extension = extension.is_some_and(|name| name == "sh" || name == "bash");
    if extension.is_some() && !has_shell_extension && !is_executable {
        return Ok(None);
    }
    let mut reader = fs_err::File::open(file)?;
    let mut content = Vec::new();
    reader.by_ref().take(HEAD_SIZE).read_to_end(&mut content)?;
    let first_line = content.lines_with_terminator().next().unwrap_or_default();
    let is_script = has_shell_extension || first_line.starts_with(b"#!");
    if !is_script || !first_line.ends_with(b"\r\n") {
        return Ok(None);
    }
    reader.read_to_end(&mut content)?;
    // An installer may have an archive after its script.
    Ok((!content.contains(&0)).then(|| content.replace("\r\n", "\n")))
}
