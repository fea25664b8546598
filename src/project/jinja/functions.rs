//! The names that dbt gives to templates.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use minijinja::value::{Kwargs, Object, from_args, merge_maps};
use minijinja::{ErrorKind, State, Value, context};

use super::scope::{Frame, Returned, Scope, raise};
use super::values::{Handle, from_yaml, to_yaml};
use super::{Jinja, introspection, modules};
use crate::model::{Dialect, Error, Question};
use crate::project::INVOCATION_ID;
use crate::project::yaml::Yaml;
use crate::project::yaml_validation::suggest;
use crate::values::mask::KEY_VARIABLE;

const EXPORT_IT: &str = "export it, and give it an `external` location under `models:` in the project file";

pub(super) type Outcome = Result<Value, minijinja::Error>;

pub(super) fn lookup(frame: &Frame, name: &str) -> Option<Value> {
    let scope = &frame.scope;
    let jinja = &frame.scope.jinja;
    Some(match name {
        "ref" => function(frame, reference),
        "source" => function(frame, source),
        "var" => function(frame, var),
        "env_var" => function(frame, env_var),
        "config" => Value::from_object(Config(frame.clone())),
        "this" => Value::from_object(scope.this.clone()?),
        "project_name" => Value::from(&jinja.project),
        "target" => target(jinja),
        "execute" => Value::from(scope.is_executing()),
        "__dialect__" => Value::from(jinja.sql.dialect.to_string()),
        "modules" => modules::modules(frame),
        "run_started_at" => modules::now(frame).map_or_else(Value::from, Value::from),
        // What parsing gives is part of a snapshot's definition, which must not change with every run.
        "invocation_id" if !scope.is_setting() => match scope.ask(Question::Now) {
            Ok(answer) => Value::from(answer.map_or("", |_| INVOCATION_ID.as_str())),
            Err(error) => Value::from(error),
        },
        "invocation_id" => Value::from(INVOCATION_ID.as_str()),
        "builtins" => context! { ref => function(frame, reference), source => function(frame, source) },
        "api" => context! {
            Column => context! { translate_type => function(frame, |_, arguments| Ok(from_args::<(Value,)>(arguments)?.0)) },
        },
        "model" => {
            let config = context! { config => super::literal(&scope.config.lock()) };
            merge_maps([scope.model.lock().clone(), config])
        }
        "return" => function(frame, |_, arguments| Err(raise(Returned(from_args::<(Value,)>(arguments)?.0)))),
        "exceptions" => context! {
            raise_compiler_error => function(frame, |_, arguments| {
                Err(raise(Error::config(from_args::<(Value,)>(arguments)?.0)))
            }),
            warn => function(frame, |_, _| Ok(Value::from(""))),
        },
        "adapter" => context! {
            dispatch => function(frame, dispatch),
            quote => function(frame, |frame, arguments| {
                Ok(frame.scope.jinja.sql.dialect.quote(from_args::<(&str,)>(arguments)?.0).into())
            }),
            type => function(frame, |frame, _| Ok(adapter_type(&frame.scope.jinja).into())),
            get_columns_in_relation => function(frame, introspection::columns_in_relation),
            get_relation => function(frame, introspection::get_relation),
        },
        "run_query" => function(frame, introspection::run_query),
        "statement" => Value::from_object(introspection::Statement(frame.clone())),
        "load_result" => function(frame, introspection::load_result),
        "load_relation" | "load_cached_relation" => function(frame, introspection::load_relation),
        "get_columns_in_relation" => function(frame, introspection::columns_in_relation),
        _ if jinja.find_macro(&frame.package, name).is_some() => macro_named(frame, name.to_owned()),
        _ if jinja.packages.contains_key(name) => Value::from_object(Package(frame.clone(), name.to_owned())),
        _ => return None,
    })
}

/// Adapters have their own names for the database and the schema.
fn target(jinja: &Jinja) -> Value {
    let name = jinja.target.text("name").unwrap_or("prod");
    let schema = jinja.target.text("schema").unwrap_or("main");
    let database = jinja.target.text("database").unwrap_or_default();
    let defaults = context! {
        name,
        schema,
        database,
        target_name => name,
        profile_name => jinja.profile.as_deref().unwrap_or(&jinja.project),
        dataset => schema,
        dbname => database,
        project => database,
        catalog => database,
        threads => 1,
        type => adapter_type(jinja),
    };
    let given =
        jinja.target.entries().filter(|(key, value)| !value.is_null() && !["name", "schema", "database"].contains(key));
    merge_maps([defaults, Value::from_pairs(given.map(|(key, value)| (key, super::literal(value))))])
}

fn adapter_type(jinja: &Jinja) -> String {
    match jinja.sql.dialect {
        Dialect::Datafusion | Dialect::Common => "lakesnap".to_owned(),
        warehouse => warehouse.to_string(),
    }
}

struct Function<F>(Frame, F);

pub(super) fn function(frame: &Frame, body: impl Fn(&Frame, &[Value]) -> Outcome + Send + Sync + 'static) -> Value {
    Value::from_object(Function(frame.clone(), body))
}

impl<F> fmt::Debug for Function<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("function")
    }
}

impl<F: Fn(&Frame, &[Value]) -> Outcome + Send + Sync> Object for Function<F> {
    fn repr(self: &Arc<Self>) -> minijinja::value::ObjectRepr {
        minijinja::value::ObjectRepr::Plain
    }

    fn call(self: &Arc<Self>, _: &mut State<'_, '_>, arguments: &[Value]) -> Outcome {
        (self.1)(&self.0, arguments)
    }
}

fn macro_named(frame: &Frame, name: String) -> Value {
    function(frame, move |frame, arguments| frame.scope.call_macro(&frame.package, &name, arguments).map_err(raise))
}

/// The macros of one package, as in `dbt_utils.generate_surrogate_key`.
#[derive(Debug)]
struct Package(Frame, String);

impl Object for Package {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        let name = format!("{}.{key}", self.1);
        self.0.scope.jinja.find_macro(&self.1, &name).is_some().then(|| macro_named(&self.0, name))
    }
}

fn dispatch(frame: &Frame, arguments: &[Value]) -> Outcome {
    let (name, package, named): (&str, Option<&str>, Kwargs) = from_args(arguments)?;
    let package = package.or(named.get("macro_namespace")?).unwrap_or(&frame.package);
    let jinja = &frame.scope.jinja;
    let packages = [&jinja.project, package];
    let adapter = adapter_type(jinja);
    let parent = match jinja.sql.dialect {
        Dialect::Redshift => "postgres",
        Dialect::Databricks => "spark",
        _ => "default",
    };
    let prefixes = ["lakesnap", &adapter, parent, "default"];
    let mut candidates = packages.iter().flat_map(|package| prefixes.map(|to| format!("{package}.{to}__{name}")));
    let found = candidates.find(|candidate| jinja.has_macro(candidate));
    Ok(macro_named(
        frame,
        found.unwrap_or_else(|| match package {
            super::BUILT_IN => format!("{package}.{name}"),
            _ => format!("default__{name}"),
        }),
    ))
}

fn reference(frame: &Frame, arguments: &[Value]) -> Outcome {
    let (first, second, version): (&str, Option<&str>, Kwargs) = from_args(arguments)?;
    let jinja = &frame.scope.jinja;
    let mut name = second.unwrap_or(first).to_owned();
    if second.is_some() && first != &*jinja.project && !jinja.exports.contains(&name) {
        let error = Error::config(format!("`{name}` is a model of package `{first}`, and those are not read"));
        return Err(raise(error.hint(EXPORT_IT)));
    }
    if let Some(version) = version.get::<Option<Value>>("v")?.or(version.get("version")?) {
        name = format!("{name}_v{version}");
    }
    let fix = format!("a model is a `.sql` file under `models/`; for a package's or one in Python, {EXPORT_IT}");
    parent(&frame.scope, &jinja.refs, &name, "model or snapshot", &fix)
}

fn source(frame: &Frame, arguments: &[Value]) -> Outcome {
    let (source, table): (&str, &str) = from_args(arguments)?;
    let name = format!("{source}.{table}");
    parent(&frame.scope, &frame.scope.jinja.sources, &name, "source table", "declare it under `sources:`")
}

fn parent(scope: &Scope, names: &BTreeMap<String, Handle>, name: &str, noun: &str, fix: &str) -> Outcome {
    let Some(handle) = names.get(name) else {
        let error = Error::config(format!("there is no {noun} `{name}`"));
        return Err(raise(suggest(error, name, names.keys().map(String::as_str), fix)));
    };
    scope.parents.lock().push(handle.node);
    Ok(Value::from_object(handle.clone()))
}

/// A name and an optional default, which may be `none`.
fn name_and_default(arguments: &[Value]) -> Result<(&str, Option<Value>), minijinja::Error> {
    let (name, _, named): (&str, Option<Value>, Kwargs) = from_args(arguments)?;
    let positional = arguments.get(1).filter(|value| !value.is_kwargs()).cloned();
    Ok((name, if named.has("default") { Some(named.get("default")?) } else { positional }))
}

fn var(frame: &Frame, arguments: &[Value]) -> Outcome {
    let (name, default) = name_and_default(arguments)?;
    match frame.scope.jinja.vars.entry(name) {
        Some(value) => from_yaml(value, &|text, at| frame.scope.evaluate(text, at)).map_err(raise),
        None => default.ok_or_else(|| {
            let fix = format!("pass `--vars '{{{name}: VALUE}}'`, set it under `vars:`, or give `var` a default");
            raise(Error::config(format!("var `{name}` is not set")).hint(fix))
        }),
    }
}

fn env_var(_: &Frame, arguments: &[Value]) -> Outcome {
    let (name, default) = name_and_default(arguments)?;
    if name == KEY_VARIABLE || name == crate::model::CLUSTER_TOKEN_VARIABLE {
        let error = Error::config(format!("`{name}` cannot be used in a template, which is written to files"));
        return Err(raise(
            error.hint("use a variable whose name starts with `DBT_ENV_SECRET_`, or to hash a column, `mask: hmac`"),
        ));
    }
    std::env::var(name).ok().map(Value::from).or(default).ok_or_else(|| {
        let error = Error::config(format!("the environment variable `{name}` is not set"));
        raise(error.hint(format!("set it, or give a default: `env_var('{name}', 'default')`")))
    })
}

/// `config(key=value)` sets, and `config.get('key')` reads.
#[derive(Debug)]
struct Config(Frame);

impl Object for Config {
    fn call(self: &Arc<Self>, _: &mut State<'_, '_>, arguments: &[Value]) -> Outcome {
        let template = self.0.scope.template.lock();
        let mut set = Yaml::default();
        for map in arguments {
            for key in map.try_iter()? {
                let name = key.to_string();
                let is_key = |(offset, _): &(usize, &str)| {
                    let before = &template.text[..*offset];
                    let after = &template.text[offset + name.len()..];
                    !before.ends_with('_') && after.trim_start_matches([' ', '\'', '"']).starts_with(['=', ':'])
                };
                let offset = template.text.match_indices(&name).find(is_key).map_or(0, |(offset, _)| offset);
                set.set(&name, to_yaml(&map.get_item(&key)?, &template.at_offset(offset)));
            }
        }
        self.0.scope.config.lock().overlay(&set);
        Ok(Value::from(""))
    }

    fn call_method(self: &Arc<Self>, _: &mut State<'_, '_>, method: &str, arguments: &[Value]) -> Outcome {
        if method != "get" {
            return Err(ErrorKind::UnknownMethod.into());
        }
        let (name, default) = name_and_default(arguments)?;
        Ok(self.0.scope.config.lock().get(name).map(super::literal).or(default).into())
    }
}
