//! Reads and writes the JSON of oci-spec's types, so that equal documents have equal bytes.

use anyhow::{Result, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

/// The config of an artifact that needs none.
pub const EMPTY_JSON: &[u8] = b"{}";
/// This is four times what registries must accept for a manifest.
pub const MAX_JSON_SIZE: u64 = 16 << 20;

pub fn check_json_size(size: u64) -> Result<()> {
    ensure!(size <= MAX_JSON_SIZE, "a manifest or a config is larger than 16 MiB");
    Ok(())
}

/// Writes a manifest or an index. oci-spec keeps annotations in a `HashMap`, whose order changes
/// between runs, so they are sorted here.
pub fn to_json(document: &impl Serialize) -> Result<Vec<u8>> {
    let mut value = serde_json::to_value(document)?;
    sort_annotations(&mut value);
    Ok(serde_json::to_vec(&value)?)
}

/// An object's annotations come last in it, and only if there are any.
fn sort_annotations(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(sort_annotations),
        Value::Object(fields) => {
            let annotations = fields.shift_remove("annotations");
            fields.values_mut().for_each(sort_annotations);
            if let Some(Value::Object(mut annotations)) = annotations
                && !annotations.is_empty()
            {
                annotations.sort_keys();
                fields.insert("annotations".into(), annotations.into());
            }
        }
        _ => {}
    }
}

/// Go's tools write an empty list as `null`, which oci-spec refuses. `list` names the document's list.
pub(super) fn from_json<T: DeserializeOwned>(json: &[u8], list: &str) -> Result<T> {
    let mut document: Value = serde_json::from_slice(json)?;
    if let Some(items @ Value::Null) = document.get_mut(list) {
        *items = Value::Array(Vec::new());
    }
    Ok(serde_json::from_value(document)?)
}
