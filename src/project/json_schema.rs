//! The JSON Schema with which editors complete and check the project file.

use itertools::Itertools;
use serde_json::{Value as Json, json};

use super::config_keys::PROJECT_FILE;
use super::yaml_validation::{Keys, Shape};

pub fn json_schema() -> Json {
    let mut definitions = serde_json::Map::new();
    let mut schema = PROJECT_FILE.json_schema(&mut definitions);
    schema["$schema"] = "https://json-schema.org/draft/2020-12/schema".into();
    schema["title"] = "lakesnap project file".into();
    schema["$defs"] = definitions.into();
    schema
}

impl Keys {
    /// This map's schema. Maps below it are added to `definitions`.
    fn json_schema(&self, definitions: &mut serde_json::Map<String, Json>) -> Json {
        let mut properties = serde_json::Map::new();
        for (name, shape, description) in self.all() {
            let mut schema = shape.json_schema(definitions);
            schema["description"] = json!(description);
            properties.insert((*name).to_owned(), schema);
        }
        let ignored = self.ignored.split(' ').filter(|name| !name.is_empty() && *name != "*");
        let passing = format!("^({})$", ignored.chain(["x-.*"]).join("|"));
        json!({
            "type": ["object", "null"],
            "properties": properties,
            "required": self.required,
            "patternProperties": {passing: {"description": "Accepted and ignored."}},
            "additionalProperties": self.ignored == "*",
        })
    }
}

impl Shape {
    fn json_schema(self, definitions: &mut serde_json::Map<String, Json>) -> Json {
        let scalar = json!({"type": ["string", "number", "boolean", "null"]});
        let or_jinja = |schema: Json| json!({"anyOf": [schema, {"type": ["string", "null"], "pattern": r"\{[{%]"}]});
        match self {
            Self::Text | Self::Template => scalar,
            Self::Flag => or_jinja(json!({"type": "boolean"})),
            Self::Count => or_jinja(json!({"type": "integer", "minimum": 0})),
            Self::Choice(choices) => or_jinja(json!({"enum": choices()})),
            Self::Texts => json!({"type": ["string", "number", "array", "null"], "items": scalar}),
            Self::Pairs => json!({"type": ["object", "null"], "additionalProperties": scalar}),
            Self::List(item) => json!({"type": ["array", "null"], "items": item.json_schema(definitions)}),
            Self::Any => json!({}),
            Self::Map(keys) => {
                let name = keys.title.replace(['`', '\''], "").split(' ').skip(1).join("-");
                let schema = keys.json_schema(definitions);
                definitions.insert(name.clone(), schema);
                json!({"$ref": format!("#/$defs/{name}")})
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_published_schema_is_current() {
        let schema = json_schema();
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/snapshots.schema.json");
        if std::env::var_os("UPDATE_SCHEMA").is_some() {
            std::fs::write(path, format!("{schema:#}\n")).unwrap();
        }
        let published: Json = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
        assert!(published == schema, "run `UPDATE_SCHEMA=1 cargo test --lib schema`");
    }

    #[test]
    fn the_manual_names_every_key() {
        fn names(keys: &Keys) -> Vec<&'static str> {
            let below = |shape| match shape {
                Shape::Map(keys) | Shape::List(&Shape::Map(keys)) => names(keys),
                _ => Vec::new(),
            };
            keys.all().flat_map(|key| below(key.1).into_iter().chain([key.0])).collect()
        }
        let manual = concat!(
            include_str!("../../docs/config.md"),
            include_str!("../../docs/dbt.md"),
            include_str!("../../docs/sql.md"),
            include_str!("../../docs/engines.md")
        );
        let missing =
            names(&PROJECT_FILE).into_iter().filter(|name| !manual.contains(&format!("`{name}`"))).collect_vec();
        assert_eq!(missing, [""; 0]);
    }
}
