//! A snapshot's whole definition, and where its table lives.

use std::path::Path;

use minijinja::value::merge_maps;
use minijinja::{Value, context};

use super::jinja::Scope;
use super::node::Body;
use super::nodes::name_of;
use super::yaml::Yaml;
use super::{Kind, Node, Project, files, rules, sources};
use crate::model::{
    ExtractKind, FileFormat, Input, KeyLimit, Location, Relation, Result, Rules, Snapshot, Source, same_name, secrets,
};

impl Project {
    /// Compiles one snapshot, and whatever it reads.
    pub fn snapshot(&self, name: &str) -> Result<Snapshot> {
        let node = self.require(&[Kind::Snapshot], name, "snapshot")?;
        let config = &self.sound(node)?.config;
        let read = self.upstream(node).into_iter().chain([node.index]).map(|index| &self.nodes[index]);
        let mut sources = read.filter(|node| matches!(node.body, Body::Table(_) | Body::Files(_)));
        let is_debezium = |source: Source| source.options.file_format == Some(FileFormat::Debezium);
        let reads_events = sources.any(|node| self.source(node).is_ok_and(is_debezium));
        // What is upstream may be another snapshot's source.
        let is_log = config.choice("extract") == Some(ExtractKind::Changes);
        let mut rules = rules::rules(config, reads_events && is_log)?;
        rules.sql = self.sql_settings().used_by(rules.expressions());
        let table = self.table(node)?;
        let input = self.input(node, &rules)?;
        if matches!(&input, Input::Source(source) if is_debezium(Source::clone(source))) && !is_log {
            let error = config.at_key("extract").error("`file_format: debezium` reads a change log");
            return Err(error.hint("set `extract: changes` in the snapshot's `config`"));
        }
        self.check_table_is_its_own(node, &table)?;
        let table_properties = config.pairs("table_properties");
        if let Some(own) = table_properties.keys().find(|name| name.starts_with("lakesnap.")) {
            return Err(config.at_key("table_properties").error(format!("the property `{own}` is lakesnap's to set")));
        }
        // A secret may happen to be a part of a column's name, so only SQL with a string in it counts.
        let settings =
            rules.expressions().chain(rules.sql.functions.values().map(|function| function.expression.as_str()));
        let strings = settings.flat_map(|sql| sql.split('\'').skip(1).step_by(2));
        if strings.chain(table_properties.values().map(String::as_str)).any(secrets::are_in) {
            let error = node.at.error("a `DBT_ENV_SECRET_` variable cannot be used in a setting that the table stores");
            return Err(error.hint("use it in the snapshot's SQL, or give the column `mask: hmac`"));
        }
        self.keep_history(name)?;
        Ok(Snapshot {
            name: node.name.clone(),
            table,
            masked_columns: self.masked_columns(node, &rules, &input)?,
            input,
            rules,
            max_deletes: rules::key_limit(config, "max_deletes")?.unwrap_or(KeyLimit::DEFAULT_DELETES),
            max_changes: rules::key_limit(config, "max_changes")?,
            on_late_data: config.choice("on_late_data").unwrap_or_default(),
            on_schema_change: config.choice("on_schema_change").unwrap_or_default(),
            deletion_vectors: config.flag("deletion_vectors").unwrap_or(false),
            table_properties,
            listing: self.listing(node)?,
        })
    }

    /// Where a snapshot's table is, or `None` if the project has no snapshot of this name.
    pub fn table_of(&self, name: &str) -> Result<Option<Location>> {
        self.find(&[Kind::Snapshot], name).map(|node| self.table(node)).transpose()
    }

    fn input(&self, node: &Node, rules: &Rules) -> Result<Input> {
        let is_location = matches!(node.body, Body::Files(_));
        if let Some(external) = node.entry.get("external").filter(|_| !is_location) {
            let error = external.at.error("`external` on a snapshot is only for a `relation` that is a location");
            return Err(error.hint("move it to the source table"));
        }
        let is_meta = |name: &str| rules.meta.all().any(|meta| same_name(meta, name));
        let columns = node.entry.list("columns").iter().filter(|column| !is_meta(name_of(column)));
        let relation = if is_location { Relation::Source(self.source(node)?.into()) } else { self.rows_of(node)? };
        Ok(match relation {
            Relation::Source(mut source) => {
                source.columns.retain(|column| !(is_location && is_meta(&column.name)));
                let says_how_to_read =
                    |column: &&Yaml| ["data_type", "aliases", "mask"].iter().any(|key| column.get(key).is_some());
                sources::add_columns(&mut source.columns, columns.filter(|_| !is_location).filter(says_how_to_read));
                Input::Source(source)
            }
            _ => match columns.filter_map(|column| column.get("aliases")).next() {
                Some(aliases) => {
                    let error = aliases.at.error("`aliases` cannot apply to the columns of a SELECT");
                    return Err(error.hint("move them to the source table's `columns`"));
                }
                None => Input::Query(self.query(node)?),
            },
        })
    }

    pub(super) fn table(&self, node: &Node) -> Result<Location> {
        let config = &self.sound(node)?.config;
        let place = |key: &str, holder: &Yaml| match holder.text(key) {
            Some(text) if text.trim().is_empty() => Err(holder.at_key(key).error(format!("`{key}` is empty"))),
            text => Ok(text.map(|text| files::resolve(&self.root, text).trim_end_matches('/').to_owned())),
        };
        let storage_options = self.settings.pairs("storage_options");
        if let Some(url) = place("location", config)? {
            return Ok(Location { url, storage_options });
        }
        let mut url = place("warehouse", &self.settings)?.unwrap_or_else(|| files::resolve(&self.root, "warehouse"));
        for part in ["database", "schema", "alias"] {
            let folder = self.folder(node, config, part)?;
            if folder.contains(['/', '\\']) || folder.starts_with('.') {
                return Err(config
                    .at_key(part)
                    .error(format!("`{folder}` cannot be the name of a folder under the warehouse"))
                    .hint("use a plain name, or set `location` to the table's whole path"));
            }
            url.extend(["/", &folder].into_iter().filter(|_| !folder.is_empty()));
        }
        Ok(Location { url, storage_options })
    }

    /// The `database`, `schema` or `alias` part of a table's path, which is empty if it is left out.
    pub(super) fn folder(&self, node: &Node, config: &Yaml, part: &str) -> Result<String> {
        let custom = config.text(part).map(str::trim);
        let generator = format!("generate_{part}_name");
        let name = match (config.string(&format!("target_{part}")), self.jinja.target.text(part), custom) {
            (Some(literal), ..) => literal,
            _ if self.jinja.has_macro(&generator) => {
                let compiled =
                    context! { tags => Value::from_iter(self.tags(node)), config => super::jinja::literal(config) };
                let about = merge_maps([self.about(node), compiled]);
                Scope::new(&self.jinja, None).call_positional(&generator, &[custom.into(), about])?
            }
            (_, Some(default), Some(custom)) if part == "schema" => format!("{default}_{custom}"),
            (_, default, custom) => custom.or(default).unwrap_or_default().to_owned(),
        };
        Ok(if part == "alias" && name.trim().is_empty() { node.name.clone() } else { name.trim().to_owned() })
    }

    /// Tables that overlap would corrupt one another, and a table among its extracts would be read as one.
    fn check_table_is_its_own(&self, node: &Node, table: &Location) -> Result<()> {
        let tables = self.tables.get_or_init(|| {
            self.all(Kind::Snapshot).filter_map(|node| Some((node.index, self.table(node).ok()?))).collect()
        });
        let overlaps = |other: &Location| is_within(&other.url, &table.url) || is_within(&table.url, &other.url);
        if let Some((other, _)) = tables.iter().find(|(index, other)| *index != node.index && overlaps(other)) {
            let other = &self.nodes[*other];
            let error = node.at.error(format!("its table, {table}, overlaps that of {other} ({})", other.at));
            return Err(error.hint("give one of them another `alias`, `schema` or `location`"));
        }
        let is_data = |name: &std::ffi::OsStr| !name.to_string_lossy().starts_with(['_', '.']);
        let holds_table = |source: &Source| {
            Path::new(&table.url).strip_prefix(&source.location.url).is_ok_and(|between| between.iter().all(is_data))
        };
        let read = self.upstream(node).into_iter().chain([node.index]).map(|index| &self.nodes[index]);
        let with_files = read.filter(|node| matches!(node.body, Body::Table(_) | Body::Files(_)));
        match with_files.filter_map(|node| self.source(node).ok()).find(holds_table) {
            Some(source) => Err(node
                .at
                .error(format!("its table, {table}, is inside the location that it reads, {}", source.location))
                .hint("move `warehouse` out of that folder, or name the extracts with a glob such as `*.csv`")),
            None => Ok(()),
        }
    }
}

fn is_within(url: &str, folder: &str) -> bool {
    url.strip_prefix(folder).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}
