//! The values of `DBT_ENV_SECRET_*` variables, which are replaced in all that is printed or written, as in dbt.

use std::borrow::Cow;
use std::sync::LazyLock;

use itertools::Itertools;
use serde_json::Value;

const PREFIX: &str = "DBT_ENV_SECRET";

/// Each as it is, and as a SQL or JSON string spells it. The longest go first, since one may hold another.
static SPELLINGS: LazyLock<Vec<String>> = LazyLock::new(|| {
    let variables = std::env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with(PREFIX));
    let values =
        variables.map(|(_, value)| value.to_string_lossy().trim().to_owned()).filter(|value| !value.is_empty());
    let spellings = values.flat_map(|value| {
        let json = Value::from(value.as_str()).to_string();
        [json[1..json.len() - 1].to_owned(), value.replace('\'', "''"), value]
    });
    spellings.unique().sorted_by_key(|spelling| std::cmp::Reverse(spelling.len())).collect()
});

pub fn scrub(text: &str) -> Cow<'_, str> {
    SPELLINGS.iter().fold(text.into(), |text, secret| match text.contains(secret) {
        true => text.replace(secret, "*****").into(),
        false => text,
    })
}

pub fn are_in(text: &str) -> bool {
    matches!(scrub(text), Cow::Owned(_))
}

/// Scrubs only the strings, so that the document stays whole.
pub fn scrub_json(value: Value) -> Value {
    match value {
        Value::String(text) => scrub(&text).into(),
        Value::Array(items) => items.into_iter().map(scrub_json).collect(),
        Value::Object(fields) => fields.into_iter().map(|(name, field)| (name, scrub_json(field))).collect(),
        other => other,
    }
}
