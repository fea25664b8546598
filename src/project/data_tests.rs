//! Tests: the forms in which YAML declares them, the names that dbt gives them, and their SQL.

use std::sync::Arc;

use itertools::Itertools;
use md5::{Digest, Md5};
use minijinja::value::ValueKind;
use minijinja::{Value, context};

use super::files::{At, Text};
use super::jinja::{Handle, Scope, literal};
use super::node::Body;
use super::nodes::name_of;
use super::yaml::{Data, Yaml};
use super::yaml_validation::suggest;
use super::{Kind, Node, Project, config_keys};
use crate::model::{Query, Result};

/// One use of a test macro on a source, model or snapshot.
#[derive(Clone)]
pub(super) struct GenericTest {
    /// As written, such as `unique` or `dbt_utils.recency`.
    name: String,
    pub subject: usize,
    arguments: Yaml,
    /// Whether `column_name` is known not to be an expression.
    is_quoted: bool,
}

impl GenericTest {
    pub fn bare_name(&self) -> &str {
        self.name.rsplit('.').next().unwrap_or_default()
    }

    pub fn render(&self, subject: &Handle, at: &At, scope: &Arc<Scope>) -> Result<String> {
        scope.parents.lock().push(subject.node);
        let filter = scope.config.lock().get("where").cloned();
        let model = match filter {
            Some(filter) => {
                let text = filter.scalar().unwrap_or_default().to_owned();
                let condition = scope.render(&Text { at: filter.at, text })?;
                Value::from(format!("(select * from {} where {condition}\n) as dbt_subquery", subject.sql_name()))
            }
            None => Value::from_object(subject.clone()),
        };
        let mut arguments = vec![("model".to_owned(), model)];
        for (key, value) in self.arguments.entries() {
            arguments.push((
                key.to_owned(),
                match (key, scope.argument(value)?) {
                    ("column_name" | "field", name)
                        if self.is_quoted && key != "field" || !is_expression(&name.to_string()) =>
                    {
                        Value::from(subject.dialect.quote(&name.to_string()))
                    }
                    (_, value) => value,
                },
            ));
        }
        let name = format!("{}test_{}", self.name.trim_end_matches(self.bare_name()), self.bare_name());
        if !scope.jinja.has_macro(&name) {
            let error = at.error(format!("there is no test `{}`", self.name));
            let fix = format!("define it, install its package, or pass `--exclude test_name:{}`", self.bare_name());
            return Err(suggest(
                error,
                &self.name,
                scope.jinja.test_names().filter(|_| !self.name.contains('.')),
                &fix,
            ));
        }
        let needed: &[&str] = match self.name.as_str() {
            "unique" | "not_null" => &["column_name"],
            "accepted_values" => &["column_name", "values"],
            "relationships" => &["column_name", "to", "field"],
            _ => &[],
        };
        match needed.iter().find(|key| self.arguments.get(key).is_none()) {
            Some(missing) => Err(at.error(format!("`{}` needs `{missing}`", self.name))),
            None => scope.call(&name, arguments).map_err(|error| error.within(at)),
        }
    }
}

/// A test, ready to run.
pub struct DataTest {
    /// Gives the rows that fail.
    pub query: Query,
    /// The SQL aggregate over those rows that counts the failures.
    pub fail_calc: String,
    /// SQL comparisons that follow the count, such as `> 10`.
    pub warn_if: String,
    /// `None` under `severity: warn`.
    pub error_if: Option<String>,
    pub limit: Option<u64>,
}

impl Project {
    pub fn test(&self, node: &Node) -> Result<DataTest> {
        let query = self.query(node)?;
        let config = &self.compiled(node).config;
        let condition = |key| config.text(key).unwrap_or("!= 0").to_owned();
        Ok(DataTest {
            query,
            fail_calc: config.text("fail_calc").unwrap_or("count(*)").to_owned(),
            warn_if: condition("warn_if"),
            error_if: (config.text("severity") != Some("warn")).then(|| condition("error_if")),
            limit: config.count("limit"),
        })
    }

    /// Adds a node for each test in the YAML entry of `subject`, which is in these folders.
    pub(super) fn add_tests_of(&mut self, subject: usize, folders: &[String]) -> Result<()> {
        let entry = self.nodes[subject].entry.clone();
        let columns = entry.list("columns").iter().map(|column| (column, Some(column)));
        for (holder, column) in columns.chain([(&entry, None)]) {
            for declared in holder.list("data_tests").iter().chain(holder.list("tests")) {
                match self.add_test(subject, column, declared, folders) {
                    Err(error) if !self.jinja.is_strict(&declared.at) => {
                        let name = format!("{}_{}", self.nodes[subject].name, declared.at.line);
                        self.add_broken(Kind::Test, folders, &name, declared.at.clone(), error);
                    }
                    added => added?,
                }
            }
        }
        Ok(())
    }

    fn add_test(&mut self, subject: usize, column: Option<&Yaml>, declared: &Yaml, folders: &[String]) -> Result<()> {
        let (name, mut arguments) = name_and_options(declared)?;
        let own_name = arguments.take("name");
        let description = arguments.take("description");
        let mut config = Yaml::empty(declared.at.clone());
        let tested = &self.nodes[subject];
        let source = if let Body::Table(source) = &tested.body { vec![source, &tested.entry] } else { Vec::new() };
        let tagged = source.into_iter().chain(column).flat_map(|level| [Some(level), level.get("config")]).flatten();
        let tags = tagged.flat_map(|level| level.list("tags")).cloned().collect();
        config.set("tags", Yaml { at: declared.at.clone(), data: Data::List(tags) });
        config.overlay(&take_config(&mut arguments));
        config_keys::TEST_CONFIG.conform(&mut config, &self.jinja)?;
        arguments
            .take("arguments")
            .inspect(|nested| nested.entries().for_each(|(key, value)| arguments.set(key, value.clone())));
        if let Some(column) = column {
            arguments
                .set("column_name", Yaml { at: column.at.clone(), data: Data::Quoted(name_of(column).to_owned()) });
        }

        let is_quoted = column.and_then(|column| column.flag("quote")) == Some(true);
        let test = GenericTest { name, subject, arguments, is_quoted };
        let name = own_name.as_ref().and_then(Yaml::scalar).map_or_else(|| dbt_name(&test, tested), str::to_owned);
        let digest = dbt_hash(&name, &test, tested);
        let node = self.add(Kind::Test, folders, &name, declared.at.clone(), Body::Test(test.into()));
        node.id = format!("{}.{:02x}", node.id, digest[11..].iter().format(""));
        node.entry.set("config", config);
        description.into_iter().for_each(|text| node.entry.set("description", text));
        Ok(())
    }
}

/// A test is a bare name, a map from its name to its options, or its options with a `test_name` among them.
fn name_and_options(declared: &Yaml) -> Result<(String, Yaml)> {
    let mut options = declared.clone();
    let none = Yaml::empty(declared.at.clone());
    let test_name = options.take("test_name");
    match (declared.scalar(), test_name.as_ref().and_then(Yaml::scalar), declared.entries().exactly_one()) {
        (Some(name), ..) => Ok((name.trim().to_owned(), none)),
        (_, Some(name), _) => Ok((name.to_owned(), options)),
        (.., Ok((name, options))) if options.is_null() => Ok((name.to_owned(), none)),
        (.., Ok((name, options))) if options.is_map() => Ok((name.to_owned(), options.clone())),
        _ => Err(declared
            .at
            .error("a test must be a name, or a name with a map of options under it")
            .hint("indent the options further than the test's name")),
    }
}

/// Takes out `config`, and the config keys that older projects write beside it.
fn take_config(options: &mut Yaml) -> Yaml {
    let is_config =
        |key: &&str| config_keys::TEST_CONFIG.shape_of(key).is_some() || config_keys::TEST_CONFIG.ignores(key);
    let beside: Vec<_> = options.entries().map(|(key, _)| key).filter(is_config).map(str::to_owned).collect();
    let mut config = Yaml::default();
    for key in beside {
        options.take(&key).into_iter().for_each(|value| config.set(&key, value));
    }
    options.take("config").inspect(|own| config.overlay(own));
    config
}

/// Tells `id || '-' || region` and `lower(email)` from names such as `Domain name`, `a-b` and `Price (USD)`.
fn is_expression(text: &str) -> bool {
    let is_call = text.match_indices('(').any(|(at, _)| !text[..at].ends_with(' '));
    let has_operator = ["||", "::", " + ", " * ", "['"].iter().any(|operator| text.contains(operator));
    is_call || has_operator || text.starts_with(['"', '`']) || text.to_lowercase().starts_with("case when ")
}

/// Such as `source_accepted_values_shop_orders_status__new__paid`.
fn dbt_name(test: &GenericTest, subject: &Node) -> String {
    let sorted = test.arguments.entries().sorted_by_key(|(key, _)| *key);
    let parts = sorted.flat_map(|(_, value)| match value.is_map() {
        true => value.entries().map(|(_, part)| part).collect_vec(),
        false => value.items().iter().collect(),
    });
    let word = |part: &Yaml| {
        let text = match literal(part) {
            flag if flag.kind() == ValueKind::Bool => if flag.is_true() { "True" } else { "False" }.to_owned(),
            value => value.to_string(),
        };
        let is_kept = |letter: &char| letter.is_ascii_alphanumeric() || *letter == '_';
        let letters = text.chars().map(|letter| Some(letter).filter(is_kept));
        letters.dedup_by(|a, b| a.is_none() && b.is_none()).map(|letter| letter.unwrap_or('_')).collect::<String>()
    };
    let package = test.name.trim_end_matches(test.bare_name()).replace('.', "_");
    let source = if subject.kind == Kind::Source { "source_" } else { "" };
    format!("{package}{source}{}_{}_{}", test.bare_name(), subject.name.replace('.', "_"), parts.map(word).join("__"))
}

/// What dbt ends a test's id with: the hash of its name and of Python's print of its metadata.
fn dbt_hash(name: &str, test: &GenericTest, subject: &Node) -> [u8; 16] {
    let relation = match subject.name.split_once('.').filter(|_| subject.kind == Kind::Source) {
        Some((source, table)) => format!("source('{source}', '{table}')"),
        None => format!("ref('{}')", subject.name),
    };
    let mut arguments = test.arguments.clone();
    let model = format!("{{{{ get_where_subquery({relation}) }}}}");
    arguments.set("model", Yaml { at: subject.at.clone(), data: Data::Quoted(model) });
    let package = test.name.rsplit_once('.').map(|(package, _)| package);
    let metadata = context! { kwargs => literal(&arguments), name => test.bare_name(), namespace => package };
    Md5::digest(format!("{name}{}", python_print(&metadata))).into()
}

/// dbt sorts keys, and makes text of every scalar.
fn python_print(value: &Value) -> String {
    let items = || value.try_iter().into_iter().flatten();
    let text = match value.kind() {
        ValueKind::Seq => return format!("[{}]", items().map(|item| python_print(&item)).join(", ")),
        ValueKind::Map => {
            let pair =
                |key| format!("{}: {}", python_print(&key), python_print(&value.get_item(&key).unwrap_or_default()));
            return format!("{{{}}}", items().sorted().map(pair).join(", "));
        }
        ValueKind::None => "None".to_owned(),
        ValueKind::Bool => if value.is_true() { "True" } else { "False" }.to_owned(),
        _ => value.to_string().replace('\\', "\\\\").replace('\n', "\\n"),
    };
    if text.contains('\'') && !text.contains('"') {
        format!("\"{text}\"")
    } else {
        format!("'{}'", text.replace('\'', "\\'"))
    }
}
