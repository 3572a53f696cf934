//! Reads the reasons that a registry gives in the body of a failed response.

use std::io::Read;

use serde_json::Value;

const MAX_SIZE: u64 = 64 << 10;

pub struct ErrorBody {
    pub codes: Vec<String>,
    /// One line for each error.
    pub reasons: Vec<String>,
}

impl ErrorBody {
    /// A body of another form lists no errors. This is more lenient than oci-client's `OciEnvelope`,
    /// because some registries give no error code.
    pub fn read(body: impl Read) -> Self {
        let body: Value = serde_json::from_reader(body.take(MAX_SIZE)).unwrap_or_default();
        let errors = || body["errors"].as_array().into_iter().flatten();
        let message =
            |error: &Value| reason(error["message"].as_str().unwrap_or_default(), &error["detail"]);
        Self {
            codes: errors().filter_map(|error| Some(error["code"].as_str()?.into())).collect(),
            reasons: errors().map(message).collect(),
        }
    }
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
