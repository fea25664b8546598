//! What a YAML value may hold. One description checks files, renders their Jinja and yields the JSON Schema.

use itertools::Itertools;
use serde_json::Value as Json;

use super::config_keys::OWN_KEYS;
use super::jinja::Jinja;
use super::yaml::{Data, Yaml};
use crate::model::{Error, Result, nearest};

#[derive(Clone, Copy)]
pub enum Shape {
    Text,
    /// Text whose Jinja is rendered later, where `ref` and `this` are known.
    Template,
    Flag,
    Count,
    /// One of these words, in any letter case.
    Choice(fn() -> Vec<String>),
    /// Text, or a list of it.
    Texts,
    /// A map of any names to text.
    Pairs,
    List(&'static Shape),
    Map(&'static Keys),
    /// Checked by whatever reads it.
    Any,
}

/// The keys of one kind of map.
pub struct Keys {
    /// What the map is, for messages.
    pub title: &'static str,
    /// Groups of name, shape and description.
    pub known: &'static [&'static [Key]],
    pub required: &'static [&'static str],
    /// Names that dbt has and that mean nothing for files, separated by spaces. `*` lets any name pass.
    pub ignored: &'static str,
}

pub type Key = (&'static str, Shape, &'static str);

/// The names by which serde reads an enum.
pub fn names_of<T: schemars::JsonSchema>() -> Vec<String> {
    let schema = schemars::schema_for!(T);
    let listed = |key| schema.get(key).and_then(Json::as_array).into_iter().flatten();
    // Variants with doc comments are listed one by one.
    let documented =
        listed("oneOf").flat_map(|one| one["enum"].as_array().into_iter().flatten().chain([&one["const"]]));
    listed("enum").chain(documented).filter_map(Json::as_str).map(str::to_owned).collect()
}

/// Adds the name that was most likely meant, or else `otherwise`.
pub fn suggest<'a>(error: Error, name: &str, names: impl IntoIterator<Item = &'a str>, otherwise: &str) -> Error {
    match nearest(name, names) {
        Some(meant) => error.hint(format!("did you mean `{meant}`?")),
        None => error.hint(otherwise),
    }
}

impl Keys {
    pub fn all(&self) -> impl Iterator<Item = &'static Key> {
        self.known.iter().copied().flatten()
    }

    pub fn shape_of(&self, name: &str) -> Option<Shape> {
        self.all().find(|key| key.0 == name).map(|key| key.1)
    }

    pub fn ignores(&self, name: &str) -> bool {
        name.starts_with("x-") || self.ignored.split(' ').any(|key| key == name || key == "*")
    }

    /// Renders the values of known keys and checks their types, so that reading them afterwards cannot fail.
    pub fn conform(&self, yaml: &mut Yaml, jinja: &Jinja) -> Result<()> {
        let Data::Map(map) = &mut yaml.data else {
            return Err(yaml.at.error(format!("{} must be a map of keys to values", self.title)));
        };
        // Only people read these, and dbt takes nearly anything for one.
        map.retain(|name, value| name != "description" || value.scalar().is_some() || jinja.is_strict(&value.at));
        for (name, value) in map {
            match self.shape_of(name) {
                Some(shape) => shape.conform(name, value, jinja)?,
                // Passing it over would store the column in the clear.
                None if name == "mask" && self.ignores(name) => {
                    return Err(value.at.error("`mask` belongs beside a column's `name`"));
                }
                None if self.ignores(name) || !jinja.is_strict(&value.at) && !self.is_near_own_key(name) => {}
                None => return Err(self.unknown(name, value)),
            }
        }
        match self.required.iter().find(|key| yaml.text(key).is_none_or(|text| text.trim().is_empty())) {
            Some(missing) => Err(yaml.at.error(format!("{} needs a `{missing}`", self.title))),
            None => Ok(()),
        }
    }

    fn is_near_own_key(&self, name: &str) -> bool {
        let name = name.to_lowercase();
        let mut own = self.all().map(|key| key.0).filter(|key| OWN_KEYS.split_whitespace().any(|own| own == *key));
        own.any(|key| strsim::damerau_levenshtein(key, &name) <= if key.len() < 9 { 1 } else { 2 })
    }

    /// The error that each key would be in the project file, for those that this kind of map does not have.
    pub fn unknown_keys(&self, yaml: &Yaml) -> impl Iterator<Item = Error> {
        let unknown = yaml.entries().filter(|(name, _)| self.shape_of(name).is_none() && !self.ignores(name));
        unknown.map(|(name, value)| self.unknown(name, value))
    }

    fn unknown(&self, name: &str, value: &Yaml) -> Error {
        // In `{key:value}` the whole pair is one name, and its value may be a secret.
        if let Some((key, _)) = name.split_once(':') {
            return value.at.error(format!("`{key}:` needs a space after the colon"));
        }
        let error = value.at.error(format!("unknown key `{name}` in {}", self.title));
        let parent = self.all().find(|key| matches!(key.1, Shape::Map(inner) if inner.shape_of(name).is_some()));
        if let Some((parent, ..)) = parent {
            return error.hint(format!("it belongs under `{parent}:`"));
        }
        let names = || self.all().map(|key| key.0);
        let listing = format!("the keys are {}", names().map(|name| format!("`{name}`")).join(", "));
        match nearest(name, names()) {
            Some(_) => suggest(error, name, names(), &listing),
            None => suggest(error, name, self.ignored.split(' '), &listing),
        }
    }
}

impl Shape {
    /// No message but a choice's repeats the value, since it may be a secret.
    fn conform(self, key: &str, yaml: &mut Yaml, jinja: &Jinja) -> Result<()> {
        if yaml.is_null() || matches!(self, Self::Any) {
            return Ok(());
        }
        if !matches!(self, Self::Template) {
            jinja.render_value(yaml)?;
        }
        let expected = match (self, &mut yaml.data) {
            (Self::Text | Self::Template | Self::Texts, Data::Plain(_) | Data::Quoted(_)) => return Ok(()),
            (Self::Texts, Data::List(items)) => {
                return items.iter_mut().try_for_each(|item| Self::Text.conform(key, item, jinja));
            }
            (Self::Pairs, Data::Map(map)) => {
                if map.keys().any(|name| name.contains(':')) {
                    return Err(yaml.at.error(format!("a name under `{key}` needs a space after its colon")));
                }
                return map.iter_mut().try_for_each(|(name, value)| Self::Text.conform(name, value, jinja));
            }
            (Self::List(shape), Data::List(items)) => {
                items.retain(|item| !item.is_null());
                return items.iter_mut().try_for_each(|item| shape.conform(key, item, jinja));
            }
            (Self::Map(keys), Data::Map(_)) => return keys.conform(yaml, jinja),
            (Self::Count, Data::Plain(text) | Data::Quoted(text)) if text.trim().parse::<u64>().is_ok() => {
                return Ok(());
            }
            (Self::Choice(choices), Data::Plain(text) | Data::Quoted(text)) => {
                let choices = choices();
                let written = std::mem::replace(text, text.trim().to_lowercase());
                if choices.contains(text) {
                    return Ok(());
                }
                let listing = choices.iter().map(|choice| format!("`{choice}`")).join(", ");
                return Err(yaml
                    .at
                    .error(format!("`{key}` cannot be `{written}`"))
                    .hint(format!("use one of {listing}")));
            }
            (Self::Text | Self::Template | Self::Choice(_), _) => "a single value",
            (Self::Texts, _) => "a value or a list of values",
            (Self::Flag, _) => "`true` or `false`",
            (Self::Count, _) => "a whole number",
            (Self::List(_), _) => "a list, with `-` before each item",
            (Self::Pairs | Self::Map(_) | Self::Any, _) => "a map of keys to values",
        };
        if yaml.is_null() || matches!(self, Self::Flag) && yaml.boolean().is_some() {
            return Ok(());
        }
        Err(yaml.at.error(format!("`{key}` must be {expected}")))
    }
}
