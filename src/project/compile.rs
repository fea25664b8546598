//! Rendering a node once, to learn its SQL, its config and its parents.

use std::sync::{Arc, LazyLock};

use itertools::Itertools;
use minijinja::{Value, context};
use regex::Regex;

use super::jinja::{Job, Render, Rendered, literal};
use super::node::{Body, Compiled};
use super::nodes::name_of;
use super::yaml::Yaml;
use super::{Kind, Node, Project, config_keys};
use crate::model::{Error, Result};

/// Config keys that hold a map, and so are not folders even when they are written without a `+`.
const MAP_KEYS: [&str; 12] = [
    "meta",
    "docs",
    "grants",
    "persist_docs",
    "quoting",
    "contract",
    "column_types",
    "freshness",
    "pre-hook",
    "post-hook",
    "table_properties",
    "snapshot_meta_column_names",
];

impl Project {
    pub(super) fn compiled<'a>(&self, node: &'a Node) -> &'a Compiled {
        node.compiled.get_or_init(|| {
            let job = Job {
                jinja: self.jinja.clone(),
                this: Some(node.handle.clone()),
                config: self.declared_config(node),
                model: self.about(node),
                render: self.renderer(node),
            };
            let Rendered { sql: rendered, template, mut config, mut parents } = job.run();
            let checked = node.kind.config_keys().conform(&mut config, &self.jinja);
            // Folders give it to all their snapshots, and dbt passes it over.
            if config.text("strategy") == Some("timestamp") && !self.jinja.is_strict(config.at_key("check_cols")) {
                config.take("check_cols");
            }
            if let (Err(_), Body::Sql(template)) = (&rendered, &node.body) {
                parents.extend(self.named_in(&template.text));
            }
            Compiled {
                sql: rendered.clone().unwrap_or_default(),
                template,
                config,
                parents: parents.into_iter().unique().collect(),
                error: node.fault.clone().or(rendered.err()).or(checked.err()),
            }
        })
    }

    /// What dbt tells a template of its node, apart from the config.
    pub(super) fn about(&self, node: &Node) -> Value {
        let columns = node.entry.list("columns").iter().map(|column| (name_of(column), literal(column)));
        context! {
            name => &node.name,
            alias => &node.handle.identifier,
            schema => &node.handle.schema,
            database => node.handle.database.clone(),
            unique_id => &node.id,
            resource_type => node.kind.name(),
            package_name => self.name(),
            original_file_path => node.path(),
            path => node.path().split_once('/').map_or(node.path(), |(_, below)| below),
            fqn => Value::from_iter(&node.fqn),
            description => node.description().unwrap_or_default(),
            columns => Value::from_pairs(columns),
            version => (),
        }
    }

    /// Like [`Self::compiled`], for a node that must be sound.
    pub(super) fn sound<'a>(&self, node: &'a Node) -> Result<&'a Compiled> {
        let compiled = self.compiled(node);
        compiled.error.clone().map_or(Ok(compiled), Err)
    }

    /// Why a node's own Jinja or config is not sound, if it is not.
    pub fn fault<'a>(&self, node: &'a Node) -> Option<&'a Error> {
        self.compiled(node).error.as_ref()
    }

    fn renderer(&self, node: &Node) -> Render {
        match &node.body {
            Body::Sql(template) => template.renderer(),
            Body::Test(test) => {
                let test = test.clone();
                let subject = self.nodes[test.subject].handle.clone();
                let at = node.at.clone();
                Arc::new(move |scope| test.render(&subject, &at, scope))
            }
            Body::Table(_) | Body::Files(_) => Arc::new(|_| Ok(String::new())),
        }
    }

    /// The nodes that a template which cannot be rendered plainly names, so that selecting them still finds it.
    fn named_in(&self, template: &str) -> Vec<usize> {
        static CALL: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(r#"\b(?:ref|source)\(\s*['"]([^'"]+)['"]\s*(?:,\s*['"]([^'"]+)['"]\s*)?\)"#)
                .expect("the pattern is valid")
        });
        let handles = CALL.captures_iter(template).filter_map(|call| match call.get(2) {
            Some(table) => self.jinja.sources.get(&format!("{}.{}", &call[1], table.as_str())),
            None => self.jinja.refs.get(&call[1]),
        });
        handles.map(|handle| handle.node).collect()
    }

    /// A node's config before any `config` call: the defaults of `dbt_project.yml`, under those of its YAML entry.
    fn declared_config(&self, node: &Node) -> Yaml {
        let mut config = self.defaults(node);
        let source = if let Body::Table(source) = &node.body { Some(source) } else { None };
        for entry in source.into_iter().chain([&node.entry]) {
            let mut tags = Yaml::default();
            entry.get("tags").inspect(|value| tags.set("tags", (*value).clone()));
            config.overlay(&tags);
            entry.get("config").inspect(|own| config.overlay(own));
        }
        config
    }

    /// What `dbt_project.yml` sets for the folders that hold a node, the innermost on top.
    pub(super) fn defaults(&self, node: &Node) -> Yaml {
        let mut config = Yaml::empty(node.at.clone());
        let older_name = self.dbt.get("tests").filter(|_| node.kind == Kind::Test);
        let mut level = self.dbt.get(node.kind.plural()).or(older_name);
        let mut folders = node.fqn.iter();
        while let Some(settings) = level {
            let mut own = Yaml::default();
            for (key, value) in settings.entries() {
                if key.starts_with('+') || MAP_KEYS.contains(&key) || !(value.is_map() || value.is_null()) {
                    own.set(key.trim_start_matches('+').trim(), value.clone());
                }
            }
            config.overlay(&own);
            level = folders.next().and_then(|folder| settings.get(folder)).filter(|inner| inner.is_map());
        }
        config
    }

    /// A test of something disabled is disabled too.
    pub(super) fn is_enabled(&self, node: &Node) -> bool {
        let is_on = |node: &Node| self.compiled(node).config.flag("enabled") != Some(false);
        is_on(node) && (node.kind != Kind::Test || self.parents(node).all(is_on))
    }

    pub fn tags(&self, node: &Node) -> Vec<String> {
        self.compiled(node).config.strings("tags").into_iter().unique().collect()
    }

    /// What a node asks for that lakesnap does not do.
    pub fn warnings_of(&self, node: &Node) -> Vec<String> {
        let config = &self.compiled(node).config;
        let hooks = ["pre_hook", "pre-hook", "post_hook", "post-hook"].into_iter();
        let set = hooks.filter(|hook| !config.list(hook).is_empty());
        let hooks =
            set.map(|hook| format!("{}: `{hook}` is not run, since there is no warehouse", config.at_key(hook)));
        let unknown = config_keys::SNAPSHOT_CONFIG.unknown_keys(config).filter(|_| node.kind == Kind::Snapshot);
        let ignored = |error: Error| format!("{}, which is ignored; {}", error.message, error.hint.unwrap_or_default());
        hooks.chain(unknown.map(ignored)).collect()
    }
}
