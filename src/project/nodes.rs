//! Turning the entries of YAML files into nodes, and giving every node its names.

use std::collections::HashMap;
use std::sync::Arc;

use super::files::{self, At, Text};
use super::jinja::{Handle, is_call_of};
use super::node::Body;
use super::properties::{Fault, Properties};
use super::yaml::Yaml;
use super::{Kind, Node, Project};
use crate::model::{Error, Result};

impl Project {
    pub(super) fn add(&mut self, kind: Kind, folders: &[String], name: &str, at: At, body: Body) -> &mut Node {
        let index = self.nodes.len();
        let project = self.name().to_owned();
        let handle = Handle {
            node: index,
            parts: [kind.plural().to_owned(), name.to_owned()],
            database: self.jinja.target.string("database"),
            schema: self.jinja.target.text("schema").unwrap_or("main").to_owned(),
            identifier: name.to_owned(),
            dialect: self.jinja.sql.dialect,
        };
        let own_parts = name.splitn(if kind == Kind::Source { 2 } else { 1 }, '.');
        self.nodes.push(Node {
            kind,
            name: name.to_owned(),
            id: format!("{}.{project}.{name}", kind.name()),
            fqn: [project].into_iter().chain(folders.to_vec()).chain(own_parts.map(str::to_owned)).collect(),
            index,
            entry: Yaml::empty(at.clone()),
            at,
            handle,
            body,
            fault: None,
            compiled: Default::default(),
            relation: Default::default(),
        });
        self.by_name.entry((kind, name.to_owned())).or_insert(index);
        &mut self.nodes[index]
    }

    /// Adds a node whose definition cannot be read, so that whatever needs it fails with the cause.
    pub(super) fn add_broken(&mut self, kind: Kind, folders: &[String], name: &str, at: At, error: Error) {
        self.add(kind, folders, name, at, Body::Sql(Text::default())).fault = Some(error);
    }

    /// `files` starts with the project file.
    pub(super) fn add_properties(&mut self, files: &[Properties]) -> Result<()> {
        self.add_sources(files);
        let entries = |kind: Kind| {
            files.iter().flat_map(move |file| file.yaml.list(kind.plural()).iter().map(|entry| (entry, &file.folders)))
        };
        for (entry, folders) in entries(Kind::Snapshot) {
            match entry.get("relation").map(|relation| self.relation(relation)) {
                Some(Ok(body)) => _ = self.add(Kind::Snapshot, folders, name_of(entry), entry.at.clone(), body),
                Some(Err(error)) if self.jinja.is_strict(&entry.at) => return Err(error),
                Some(Err(error)) => self.add_broken(Kind::Snapshot, folders, name_of(entry), entry.at.clone(), error),
                None => {}
            }
        }
        for entry in files[0].yaml.list("models").iter().filter(|entry| entry.get("external").is_some()) {
            self.add_export(entry);
        }
        self.register_names()?;

        let mut described: HashMap<usize, Vec<String>> = HashMap::new();
        for kind in &Kind::ALL[1..] {
            // The project file goes last, so that it can add to what a dbt project says.
            for (entry, folders) in entries(*kind).collect::<Vec<_>>().into_iter().rev() {
                let versions = entry.get("versions").map(|_| self.register_versions(entry));
                for entry in versions.as_deref().unwrap_or(std::slice::from_ref(entry)) {
                    if let Some(index) = self.describe(*kind, entry)? {
                        described.entry(index).or_insert_with(|| folders.clone());
                    }
                }
            }
        }
        for Fault { kind, name, error } in std::mem::take(&mut self.faults) {
            let is_named =
                |node: &Node| node.name == name || node.kind == Kind::Source && node.fqn[node.fqn.len() - 2] == name;
            for node in self.nodes.iter_mut().filter(|node| kind.is_none_or(|kind| kind == node.kind) && is_named(node))
            {
                node.fault.get_or_insert_with(|| error.clone());
            }
        }
        for index in 0..self.nodes.len() {
            let fqn = &self.nodes[index].fqn;
            let own_folders = || fqn.get(1..fqn.len().saturating_sub(2)).unwrap_or_default().to_vec();
            let folders = described.remove(&index).unwrap_or_else(own_folders);
            self.add_tests_of(index, &folders)?;
        }
        Ok(())
    }

    /// Makes a model a table that is read from files. It may be one that has no SQL here, such as a package's.
    fn add_export(&mut self, entry: &Yaml) {
        let name = name_of(entry);
        if self.find(&[Kind::Model], name).is_none() {
            self.add(Kind::Model, &[], name, entry.at.clone(), Body::Sql(Text::default()));
        }
        for node in self.nodes.iter_mut().filter(|node| node.kind == Kind::Model && node.name == name) {
            node.body = Body::Table(Yaml::empty(entry.at.clone()));
            node.fault = None;
        }
        Arc::make_mut(&mut self.jinja.exports).insert(name.to_owned());
    }

    /// Lays an entry over the node that it names, if there is one.
    fn describe(&mut self, kind: Kind, entry: &Yaml) -> Result<Option<usize>> {
        let name = name_of(entry);
        let found = self.find(&[kind], name).map(|node| node.index);
        match found {
            Some(index) => self.nodes[index].entry.overlay(entry),
            None if kind == Kind::Snapshot && self.jinja.is_strict(&entry.at) => {
                return Err(entry
                    .at
                    .error(format!("snapshot `{name}` needs a `relation`"))
                    .hint("set it to `source('SOURCE', 'TABLE')` or a location, or write a `{% snapshot %}` block"));
            }
            None => self.warnings.push(format!("{}: no file defines `{name}`", entry.at)),
        }
        Ok(found)
    }

    /// A source in the project file also adds its keys to the one of the same name in a dbt project's files.
    fn add_sources(&mut self, files: &[Properties]) {
        let own_sources = files[0].yaml.list("sources");
        let mut amended = Vec::new();
        for file in files.iter().skip(1).chain(&files[..1]) {
            let is_project_file = std::ptr::eq(file, &files[0]);
            for declared in file.yaml.list("sources") {
                let own = named(own_sources, name_of(declared)).filter(|_| !is_project_file);
                let mut source = declared.clone();
                own.inspect(|own| source.overlay(own));
                source.take("tables");
                for table in declared.list("tables") {
                    let name = format!("{}.{}", name_of(declared), name_of(table));
                    let mut entry = table.clone();
                    if let Some(more) = own.and_then(|own| named(own.list("tables"), name_of(table))) {
                        entry.overlay(more);
                        amended.push(name.clone());
                    } else if is_project_file && amended.contains(&name) {
                        continue;
                    }
                    self.add_table(&name, &source, entry, &file.folders);
                }
            }
        }
    }

    fn add_table(&mut self, name: &str, source: &Yaml, table: Yaml, folders: &[String]) {
        let node = self.add(Kind::Source, folders, name, table.at.clone(), Body::Table(source.clone()));
        // SQL names other nodes `"models"."orders"` and so on, which a source's name must not shadow.
        let is_taken = Kind::ALL.iter().any(|kind| kind.plural().eq_ignore_ascii_case(name_of(source)));
        let schema = format!("{}{}", name_of(source), if is_taken { "_source" } else { "" });
        node.handle = Handle {
            node: node.index,
            parts: [schema, name_of(&table).to_owned()],
            database: source.string("database"),
            schema: source.text("schema").unwrap_or(name_of(source)).to_owned(),
            identifier: table.text("identifier").unwrap_or(name_of(&table)).to_owned(),
            ..node.handle.clone()
        };
        node.entry = table;
    }

    fn relation(&self, relation: &Yaml) -> Result<Body> {
        let written = relation.scalar().unwrap_or_default().trim();
        let call = written.strip_prefix("{{").and_then(|rest| rest.strip_suffix("}}")).unwrap_or(written).trim();
        if is_call_of(call, &["source", "ref"]) {
            return Ok(Body::Sql(Text { at: relation.at.clone(), text: format!("select * from {{{{ {call} }}}}") }));
        }
        if call.starts_with("source(") || call.starts_with("ref(") {
            return Err(relation
                .at
                .error("`relation` must be one whole `source(...)` or `ref(...)` call")
                .hint("within `{...}`, put double quotes around it; to filter rows, `ref()` a model that does"));
        }
        let mut location = relation.clone();
        self.jinja.render_value(&mut location)?;
        match location.scalar().filter(|text| !text.trim().is_empty()) {
            Some(text) => Ok(Body::Files(files::resolve(&self.root, text))),
            None => Err(relation.at.error("`relation` is empty")),
        }
    }
}

pub(super) fn name_of(entry: &Yaml) -> &str {
    entry.text("name").unwrap_or_default().trim()
}

fn named<'a>(entries: &'a [Yaml], name: &str) -> Option<&'a Yaml> {
    entries.iter().find(|entry| name_of(entry) == name)
}
