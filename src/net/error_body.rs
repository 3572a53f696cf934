//! Reads the reasons that a registry gives in the body of a failed response.

use std::io::Read;

use serde_json::Value;

const MAX_SIZE: u64 = 64 << 10;

/// Returns one line for each error, and none for a body of another form. This is more lenient than
/// oci-client's `OciEnvelope`, because some registries give no error code.
pub fn reasons(body: impl Read) -> Vec<String> {
    let body: Value = serde_json::from_reader(body.take(MAX_SIZE)).unwrap_or_default();
    let errors = body["errors"].as_array().into_iter().flatten();
    errors
        .map(|error| reason(error["message"].as_str().unwrap_or_default(), &error["detail"]))
        .collect()
}

/// GitLab's message is a general one, and its `detail` says what is wrong.
pub fn reason(message: &str, detail: &Value) -> String {
    let line = match detail {
        Value::String(text) if !text.is_empty() => format!("{message}: {text}"),
        Value::Array(list) if !list.is_empty() => format!("{message}: {detail}"),
        Value::Object(map) if !map.is_empty() => format!("{message}: {detail}"),
        _ => message.into(),
    };
    line.replace(char::is_control, " ")
}
