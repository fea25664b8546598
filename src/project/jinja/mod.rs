//! dbt's Jinja, on minijinja.
//!
//! [`Jinja`] holds what a whole project shares: vars, macros and the names of nodes. A [`Scope`] renders the
//! templates of one node, and records the `ref`, `source` and `config` calls that they make.

mod blocks;
mod bounds;
mod changeable;
mod functions;
mod introspection;
mod modules;
mod phases;
mod scope;
mod values;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::{Arc, LazyLock};

use itertools::Itertools;
use minijinja::value::{Rest, ValueOrKwargs};
use minijinja::{AutoEscape, Environment, UndefinedBehavior, Value, context};

pub use blocks::blocks;
pub use phases::{Job, Render, Rendered};
pub use scope::Scope;
pub use values::Handle;

use super::DBT_VERSION;
use super::files::{At, Text};
use super::yaml::Yaml;
use crate::model::{Result, SqlSettings};

/// The package of the macros that dbt itself provides.
const BUILT_IN: &str = "dbt";
/// Stops a loop that would never end. No real template comes near it.
const MAX_INSTRUCTIONS: u64 = 20_000_000;

/// For dbt's files, whose macros rely on an undefined name printing as nothing.
static ENVIRONMENT: LazyLock<Environment<'static>> = LazyLock::new(|| environment(UndefinedBehavior::Lenient));
/// For the project file, where a misspelt name would leave a silent gap in a location.
static STRICT_ENVIRONMENT: LazyLock<Environment<'static>> =
    LazyLock::new(|| environment(UndefinedBehavior::SemiStrict));

fn environment(undefined: UndefinedBehavior) -> Environment<'static> {
    let mut environment = Environment::new();
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_undefined_behavior(undefined);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.set_fuel(Some(MAX_INSTRUCTIONS));
    environment.set_debug(true);
    // A value gets its type from its key, which leaves these with nothing to do.
    for filter in ["as_bool", "as_number", "as_text", "as_native"] {
        environment.add_filter(filter, |value: Value| value);
    }
    environment.add_function("__changeable__", changeable::wrap);
    environment.add_function("__bounded__", bounds::bounded);
    environment.add_function("log", |_: Rest<ValueOrKwargs>| "");
    environment.add_function("print", |_: Rest<ValueOrKwargs>| "");
    environment.add_filter("__shifted__", modules::shifted);
    environment.add_global("dbt_version", DBT_VERSION);
    environment.add_global(
        "flags",
        context! { FULL_REFRESH => false, STORE_FAILURES => false, EMPTY => false, WHICH => "snapshot" },
    );
    environment.add_function("tojson", |value: Value, _: Rest<ValueOrKwargs>| serde_json::to_string(&value).ok());
    environment.add_function("local_md5", |text: &str| hex::encode(<md5::Md5 as md5::Digest>::digest(text)));
    environment
        .add_function("set", |items: Value| Ok::<_, minijinja::Error>(Value::from_iter(items.try_iter()?.unique())));
    environment.add_function("zip", |lists: Rest<Value>| {
        let length = lists.iter().filter_map(Value::len).min().unwrap_or(0);
        let items = |position| Value::from_iter(lists.iter().filter_map(|list| list.get_item_by_index(position).ok()));
        Value::from_iter((0..length).map(items))
    });
    environment.add_function("fromjson", |text: &str, default: Option<Value>| {
        let parsed = serde_json::from_str::<serde_json::Value>(text);
        parsed.map_or(default.unwrap_or(Value::from(())), |parsed| Value::from(minijinja::value::Serde(parsed)))
    });
    environment
}

/// Macros by name. Each text runs from the end of the macro's name to its closing tag.
type Macros = HashMap<String, Text>;

/// Cheap to clone.
#[derive(Clone, Default)]
pub struct Jinja {
    pub project: Arc<str>,
    /// The name of the project file, as messages give it.
    pub project_file: Arc<str>,
    pub vars: Arc<Yaml>,
    pub target: Arc<Yaml>,
    /// The `profile` of `dbt_project.yml`.
    pub profile: Option<Arc<str>>,
    pub sql: Arc<SqlSettings>,
    packages: Arc<BTreeMap<String, Macros>>,
    /// The models that are read from an export.
    pub exports: Arc<HashSet<String>>,
    /// What `ref` finds.
    pub refs: Arc<BTreeMap<String, Handle>>,
    /// What `source` finds, by `source.table`.
    pub sources: Arc<BTreeMap<String, Handle>>,
}

impl Jinja {
    /// Whether a line is lakesnap's own, and not that of a dbt file, which is read as leniently as dbt reads it.
    pub fn is_strict(&self, at: &At) -> bool {
        at.file == self.project_file
    }

    pub fn add_built_in_macros(&mut self) -> Result<()> {
        let at = At { file: "built-in macro".into(), line: 1 };
        self.add_macros(BUILT_IN, &Text { at, text: include_str!("dbt.sql").to_owned() })
    }

    /// Takes in a file's macros and generic tests. They are compiled only when called.
    pub fn add_macros(&mut self, package: &str, file: &Text) -> Result<()> {
        let macros = Arc::make_mut(&mut self.packages).entry(package.to_owned()).or_default();
        for block in blocks(file)?.into_iter().filter(|block| block.kind != "snapshot") {
            let name = if block.kind == "test" { format!("test_{}", block.name) } else { block.name };
            let at = block.rest.at.clone();
            if let Some(first) = macros.get(&name) {
                return Err(at.error(format!("macro `{name}` is already defined at {}", first.at)));
            }
            macros.insert(name, block.rest);
        }
        Ok(())
    }

    /// Finds a macro by the name that code in `package` would use: `name` or `other_package.name`.
    fn find_macro(&self, package: &str, name: &str) -> Option<(&str, &Text)> {
        let within = |package: &str, name: &str| {
            let (package, macros) = self.packages.get_key_value(package)?;
            Some((package.as_str(), macros.get(name)?))
        };
        match name.split_once('.') {
            Some((package, name)) => within(package, name),
            None => [package, &self.project, BUILT_IN].into_iter().find_map(|package| within(package, name)),
        }
    }

    pub fn has_macro(&self, name: &str) -> bool {
        self.find_macro(&self.project, name).is_some()
    }

    /// The generic tests that need no package's name.
    pub fn test_names(&self) -> impl Iterator<Item = &str> {
        let macros = [&self.project, BUILT_IN].into_iter().filter_map(|package| self.packages.get(package));
        macros.flat_map(Macros::keys).filter_map(|name| name.strip_prefix("test_"))
    }

    /// Renders a scalar's Jinja in place. One that is a single `{{ expression }}` may become a list or a map.
    pub fn render_value(&self, yaml: &mut Yaml) -> Result<()> {
        if let Some(text) = yaml.scalar().filter(|text| has_jinja(text)) {
            *yaml = values::to_yaml(&Scope::new(self, None).evaluate(text, &yaml.at)?, &yaml.at);
        }
        Ok(())
    }
}

fn has_jinja(text: &str) -> bool {
    ["{{", "{%", "{#"].iter().any(|opening| text.contains(opening))
}

/// Whether text is a bare call such as `ref('orders')`, which dbt's YAML allows without braces.
pub fn is_call_of(text: &str, functions: &[&str]) -> bool {
    let text = text.trim();
    text.ends_with(')') && text.split_once('(').is_some_and(|(name, _)| functions.contains(&name.trim_end()))
}

/// YAML as a Jinja value, with its text left as it is.
pub fn literal(yaml: &Yaml) -> Value {
    let Ok(value) = values::from_yaml(yaml, &|text, _| Ok::<_, std::convert::Infallible>(Value::from(text)));
    value
}
