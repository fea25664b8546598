//! Jinja values: relations, and conversions to and from YAML.

use std::fmt;
use std::sync::Arc;

use minijinja::value::{Enumerator, Object, ValueKind};
use minijinja::{Error, ErrorKind, State, Value, context};

use crate::model::Dialect;
use crate::project::files::At;
use crate::project::yaml::{Data, Yaml};

/// What `ref`, `source` and `this` give. It prints as the name by which SQL reads the node.
#[derive(Clone, Debug, Default)]
pub struct Handle {
    pub node: usize,
    /// The two parts of its name in SQL, such as `shop` and `orders`, or `models` and `customers`.
    pub parts: [String; 2],
    pub database: Option<String>,
    pub schema: String,
    pub identifier: String,
    pub dialect: Dialect,
}

impl Handle {
    pub fn sql_name(&self) -> String {
        format!("{}.{}", self.dialect.quote(&self.parts[0]), self.dialect.quote(&self.parts[1]))
    }

    /// Its key among a query's relations.
    pub fn key(&self) -> String {
        self.parts.join(".")
    }
}

impl Object for Handle {
    /// dbt's relations are mappings, by which `dbt_utils` knows one.
    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Str(&["database", "schema", "identifier", "metadata"])
    }

    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        match key.as_str()? {
            "name" | "identifier" | "table" => Some(Value::from(&self.identifier)),
            "schema" => Some(Value::from(&self.schema)),
            "database" => Some(Value::from(self.database.clone())),
            "project" => Some(Value::from(self.database.clone())),
            "dataset" => Some(Value::from(&self.schema)),
            "type" => Some(Value::from("table")),
            "is_table" => Some(Value::from(true)),
            "is_view" | "is_cte" => Some(Value::from(false)),
            "metadata" => Some(context! { type => "Relation", node => self.node }),
            _ => None,
        }
    }

    fn call_method(self: &Arc<Self>, _: &mut State<'_, '_>, method: &str, _: &[Value]) -> Result<Value, Error> {
        match method {
            "render" => Ok(Value::from(self.sql_name())),
            "include" | "quote" => Ok(Value::from_dyn_object(self.clone())),
            _ => Err(ErrorKind::UnknownMethod.into()),
        }
    }

    fn render(self: &Arc<Self>, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.sql_name())
    }
}

/// Converts YAML, passing each piece of text through `render`.
pub fn from_yaml<E>(yaml: &Yaml, render: &impl Fn(&str, &At) -> Result<Value, E>) -> Result<Value, E> {
    Ok(match &yaml.data {
        _ if yaml.is_null() => Value::from(()),
        Data::Quoted(text) => render(text, &yaml.at)?,
        // Only a number that prints as it was written is one, so that `007` and `1.10` lose nothing.
        Data::Plain(text) => match (yaml_rust2::Yaml::from_str(text), text.parse::<f64>()) {
            (yaml_rust2::Yaml::Boolean(flag), _) => Value::from(flag),
            (yaml_rust2::Yaml::Integer(number), _) if number.to_string() == *text => Value::from(number),
            (yaml_rust2::Yaml::Real(_), Ok(number)) if format!("{number:?}") == *text => Value::from(number),
            _ => render(text, &yaml.at)?,
        },
        Data::List(items) => items.iter().map(|item| from_yaml(item, render)).collect::<Result<_, E>>()?,
        Data::Map(map) => {
            let pairs = map.iter().map(|(key, value)| Ok((key, from_yaml(value, render)?)));
            Value::from_pairs(pairs.collect::<Result<Vec<_>, E>>()?)
        }
    })
}

pub fn to_yaml(value: &Value, at: &At) -> Yaml {
    let items = || value.try_iter().into_iter().flatten();
    let data = match value.kind() {
        ValueKind::None | ValueKind::Undefined => Data::Plain(String::new()),
        ValueKind::Bool => Data::Plain(value.is_true().to_string()),
        ValueKind::Number => Data::Plain(value.to_string()),
        ValueKind::Seq | ValueKind::Iterable => Data::List(items().map(|item| to_yaml(&item, at)).collect()),
        ValueKind::Map if value.downcast_object_ref::<Handle>().is_none() => Data::Map(
            items().map(|key| (key.to_string(), to_yaml(&value.get_item(&key).unwrap_or_default(), at))).collect(),
        ),
        _ => Data::Quoted(value.to_string()),
    };
    Yaml { at: at.clone(), data }
}
