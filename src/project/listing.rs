//! A snapshot's name in a catalog, and the descriptions that go with it.

use std::sync::LazyLock;

use itertools::Itertools;
use regex::Regex;

use super::files::{self, Text};
use super::nodes::name_of;
use super::yaml::Yaml;
use super::{Kind, Node, Project};
use crate::model::{Catalog, Descriptions, Listing, Relation, Result, normal_name};

impl Project {
    pub fn listing(&self, node: &Node) -> Result<Listing> {
        let config = &self.sound(node)?.config;
        let mut descriptions = self.descriptions(&node.entry);
        descriptions.table = descriptions.table.or_else(|| self.description(config));
        // A snapshot of a whole source table has that table's columns.
        let upstream = self.upstream(node).into_iter().map(|index| &self.nodes[index]);
        let source = upstream.filter(|parent| parent.kind == Kind::Source).exactly_one().ok();
        if let Some(source) = source.filter(|_| matches!(self.rows_of(node), Ok(Relation::Source(_)))) {
            descriptions = descriptions.or(self.descriptions(&source.entry));
        }
        Ok(Listing {
            schema: Some(self.folder(node, config, "schema")?).filter(|schema| !schema.is_empty()),
            name: self.folder(node, config, "alias")?,
            descriptions,
            catalog: self.settings.get("catalog").map(catalog).transpose()?,
        })
    }

    fn descriptions(&self, entry: &Yaml) -> Descriptions {
        let described = |column| Some((normal_name(name_of(column)), self.description(column)?));
        Descriptions {
            table: self.description(entry),
            columns: entry.list("columns").iter().filter_map(described).collect(),
        }
    }

    /// Of its Jinja, only `doc()` is rendered. One that has any other is left out.
    fn description(&self, entry: &Yaml) -> Option<String> {
        static DOC: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(r#"\{\{-?\s*doc\([^)]*?(\w+)['"]\s*\)\s*-?\}\}"#).expect("the pattern is valid")
        });
        let block = |call: &regex::Captures| self.doc_block(&call[1]).unwrap_or_else(|| call[0].to_owned());
        let text = DOC.replace_all(entry.text("description")?, block).trim().to_owned();
        Some(text).filter(|text| !text.is_empty() && !text.contains("{{") && !text.contains("{%"))
    }

    fn doc_block(&self, name: &str) -> Option<String> {
        let read = || {
            let pattern =
                Regex::new(r"(?s)\{%-?\s*docs\s+(\w+)\s*-?%\}(.*?)\{%-?\s*enddocs").expect("the pattern is valid");
            let keys = [
                ("docs-paths", "docs"),
                ("model-paths", "models"),
                ("snapshot-paths", "snapshots"),
                ("macro-paths", "macros"),
            ];
            let ignored = files::ignored(&self.root);
            let folders = keys.into_iter().flat_map(|(key, default)| self.folders(key, default));
            let found = folders.flat_map(|folder| files::below(&folder, &ignored).unwrap_or_default());
            let pages =
                found.filter(|file| file.extension == "md").filter_map(|file| Text::read(&self.root, &file.path).ok());
            let blocks = |page: Text| {
                pattern
                    .captures_iter(&page.text)
                    .map(|block| (block[1].to_owned(), block[2].trim().to_owned()))
                    .collect_vec()
            };
            pages.flat_map(blocks).collect()
        };
        self.doc_blocks.get_or_init(read).get(name).cloned()
    }
}

fn catalog(settings: &Yaml) -> Result<Catalog> {
    let url = settings.string("url");
    if url.as_ref().is_some_and(|url| !url.starts_with("http://") && !url.starts_with("https://")) {
        return Err(settings.at_key("url").error("the catalog's `url` must start with `https://` or `http://`"));
    }
    match (settings.text("type"), url, settings.string("catalog")) {
        (Some("unity"), Some(url), Some(catalog)) => {
            Ok(Catalog::Unity { url, catalog, token: settings.string("token") })
        }
        (Some("unity"), ..) => Err(settings.at.error("a catalog of the type `unity` needs a `url` and a `catalog`")),
        (_, url, catalog_id) => Ok(Catalog::Glue { url, region: settings.string("region"), catalog_id }),
    }
}
