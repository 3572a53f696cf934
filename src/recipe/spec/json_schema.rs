//! JSON Schemas of the files that users write. Each key's doc comment is its description.

use std::borrow::Cow;

use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde_json::Value;

use super::{Recipe, Site, Spanned};

pub fn spec_schema() -> Schema {
    generate::<Recipe>("spec")
}

pub fn layer_schema() -> Schema {
    let mut schema = generate::<Recipe>("layer");
    if let Some(Value::Object(keys)) = schema.get_mut("properties") {
        let spec_only = Recipe::default().spec_only_keys().map(|(key, _)| key);
        keys.retain(|key, _| !spec_only.contains(&key.as_str()));
    }
    schema
}

pub fn site_schema() -> Schema {
    generate::<Site>("site")
}

fn generate<T: JsonSchema>(kind: &str) -> Schema {
    // Editors of TOML know this draft best. TOML has no null, which they would offer as a default.
    let without_defaults = RecursiveTransform(|schema: &mut Schema| drop(schema.remove("default")));
    let settings = SchemaSettings::draft07().with_transform(without_defaults);
    let mut schema = settings.into_generator().into_root_schema_for::<T>();
    schema.insert("title".into(), format!("imgbuild {kind}").into());
    schema.remove("description");
    schema
}

impl<T: JsonSchema> JsonSchema for Spanned<T> {
    fn inline_schema() -> bool {
        T::inline_schema()
    }

    fn schema_name() -> Cow<'static, str> {
        T::schema_name()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        T::json_schema(generator)
    }
}
